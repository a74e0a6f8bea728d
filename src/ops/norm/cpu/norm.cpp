// Layer norm and token shift, on rows that are first converted to floats.
#include "ops/norm/norm.h"

// What follows is compiled for one instruction set.
#include "device/cpu/vectors.h"

namespace halfbyte::cpu {
namespace {

inline constexpr std::int64_t kNoRow = -1;

/// Normalizes row `row` into `to`, and writes its sum to row `sum_row`.
inline void normalize_row(const rwkv::Norm& norm, std::int64_t row, std::int64_t sum_row, float* to) {
  const std::int64_t width = norm.x.shape[1];
  for (std::int64_t i = 0; i < width; i += kLanes) {
    Floats sum = load_some(norm.x, row * norm.x.strides[0] + i, width - i);
    if (norm.residual) sum += load_some(norm.residual, row * norm.residual.strides[0] + i, width - i);
    store(to + i, sum);
  }
  if (norm.sum && sum_row != kNoRow) write_row(norm.sum, sum_row * norm.sum.strides[0], width, to);
  layer_normalize(to, width, norm.weight, norm.bias, 0, norm.epsilon);
}

inline void layer_norm_rows(const rwkv::LayerNormCall& call, std::int64_t begin, std::int64_t end,
                            float* scratch) {
  const auto* indices = static_cast<const std::int32_t*>(call.indices.data);
  for (std::int64_t row = begin; row < end; ++row) {
    normalize_row(call.norm, call.indices ? indices[row] : row, row, scratch);
    write_row(call.out, row * call.out.strides[0], call.out.shape[1], scratch);
  }
}

/// Whoever has a sequence's first row reads its slot and also writes it, so no two threads meet there.
inline void token_shift_rows(const rwkv::TokenShiftCall& call, std::int64_t begin, std::int64_t end,
                             float* scratch) {
  const std::int64_t width = call.norm.x.shape[1];
  const std::int64_t padded = round_up(width, kRowPadding);
  const rwkv::Sequences sequences(call.batch, call.norm.x.shape[0]);
  float* current = scratch;
  float* previous = scratch + padded;
  float* spare = scratch + 2 * padded;
  const auto normalize_and_round = [&](std::int64_t row, std::int64_t sum_row, float* to) {
    normalize_row(call.norm, row, sum_row, to);
    if (call.shift.dtype == DType::float32) return;
    float* rounded = scratch + 3 * padded;
    write_row(rounded, call.shift.dtype, 0, width, to);
    read_row(rounded, call.shift.dtype, 0, width, to, width);
  };
  for (std::int64_t row = begin; row < end; ++row) {
    const int sequence = sequences.owner(static_cast<int>(row));
    normalize_and_round(row, row, current);
    if (row == sequences.first_row(sequence)) {
      const std::int64_t slot = sequences.slot(sequence) * call.shift.strides[0];
      read_row(call.shift, slot, sequences.fresh(sequence) ? 0 : width, previous, padded);
      const std::int64_t last = sequences.end_row(sequence) - 1;
      if (last != row) normalize_and_round(last, kNoRow, spare);
      write_row(call.shift, slot, width, last == row ? current : spare);
    } else if (row == begin) {
      normalize_and_round(row - 1, kNoRow, previous);
    }
    for (int mix = 0; mix < call.count; ++mix) {
      for (std::int64_t i = 0; i < width; i += kLanes) {
        const auto u = load<Floats>(current + i);
        store(spare + i,
              multiply_add(load<Floats>(previous + i) - u, load_some(call.mixes[mix], i, width - i), u));
      }
      write_row(call.outs[mix], row * call.outs[mix].strides[0], width, spare);
    }
    std::swap(current, previous);
  }
}

template <class Call, class Kernel>
void for_norm_rows(const Call& call, std::int64_t rows, int cycles_per_channel, Kernel kernel) {
  const std::int64_t width = call.norm.x.shape[1];
  parallel_for(rows, width * cycles_per_channel, [&](std::int64_t begin, std::int64_t end) {
    thread_local Scratch memory;
    kernel(call, begin, end, memory.get<float>(4 * round_up(width, kRowPadding)));
  });
}

}  // namespace

void HALFBYTE_ISA::layer_norm(const rwkv::LayerNormCall& call) {
  for_norm_rows(call, call.out.shape[0], 1, layer_norm_rows);
}

void HALFBYTE_ISA::token_shift(const rwkv::TokenShiftCall& call) {
  for_norm_rows(call, call.norm.x.shape[0], 1 + call.count / 2, token_shift_rows);
}

}  // namespace halfbyte::cpu

HALFBYTE_END_SIMD
