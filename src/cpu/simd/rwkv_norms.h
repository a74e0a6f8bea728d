// Layer norm and token shift, on rows that are first converted to floats.
#pragma once

#include "cpu/simd/vectors.h"

namespace halfbyte::cpu {
namespace {

[[gnu::noinline]] inline Floats load_tail(const void* data, DType dtype, std::int64_t index,
                                          std::int64_t count) {
  float values[kLanes];
  read_row(data, dtype, index, count, values, kLanes);
  return load<Floats>(values);
}

/// The vector at `index`, of whose elements only `count` may exist. The others are 0.
HALFBYTE_INLINE Floats load_some(const TensorView& tensor, std::int64_t index, std::int64_t count) {
  return count >= kLanes ? load_floats(tensor.data, tensor.dtype, index)
                         : load_tail(tensor.data, tensor.dtype, index, count);
}

HALFBYTE_INLINE Floats sigmoid(Floats x) { return 1.0F / (1.0F + exponential(-x)); }

/// Layer norm in place, with the parameters from element `first`. `values` is padded with zeros.
inline void normalize(float* values, std::int64_t count, const TensorView& weight, const TensorView& bias,
                      std::int64_t first, float epsilon) {
  Floats sums{};
  for (std::int64_t i = 0; i < count; i += kLanes) sums += load<Floats>(values + i);
  const float mean = sum_of_lanes(sums) / static_cast<float>(count);
  for (std::int64_t i = count; i % kLanes != 0; ++i) values[i] = mean;
  Floats squares{};
  for (std::int64_t i = 0; i < count; i += kLanes) {
    const Floats centred = load<Floats>(values + i) - mean;
    squares = multiply_add(centred, centred, squares);
  }
  const float factor = 1 / std::sqrt(sum_of_lanes(squares) / static_cast<float>(count) + epsilon);
  for (std::int64_t i = 0; i < count; i += kLanes) {
    store(values + i,
          multiply_add((load<Floats>(values + i) - mean) * factor, load_some(weight, first + i, count - i),
                       load_some(bias, first + i, count - i)));
  }
}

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
  normalize(to, width, norm.weight, norm.bias, 0, norm.epsilon);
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

}  // namespace
}  // namespace halfbyte::cpu
