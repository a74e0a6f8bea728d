// The state update. A head's state stays in the L1 cache for all of a sequence's tokens. Its rows are taken a
// vector's worth at a time, so that their dot products are finished together by one tree of shuffles.
#include "ops/recurrence/recurrence.h"

// What follows is compiled for one instruction set.
#include "device/cpu/vectors.h"

namespace halfbyte::cpu {
namespace {

/// Lane i is the sum of the lanes of vectors[i].
HALFBYTE_INLINE Floats sums_of_vectors(Floats (&vectors)[kLanes]) {
  HALFBYTE_UNROLL
  for (int count = kLanes / 2; count > 0; count /= 2) {
    HALFBYTE_UNROLL
    for (int i = 0; i < count; ++i) {
      vectors[i] = shuffle<alternate_lane<0>>(vectors[2 * i], vectors[2 * i + 1]) +
                   shuffle<alternate_lane<1>>(vectors[2 * i], vectors[2 * i + 1]);
    }
  }
  return vectors[0];
}

/// One token of one head, in the names of `StateUpdateCall`.
struct HeadToken {
  static constexpr int kVectors = rwkv::kHeadSize / kLanes;
  Floats r[kVectors];
  Floats w[kVectors];
  Floats k[kVectors];
  Floats n[kVectors];
  Floats minus_na[kVectors];
  float v[rwkv::kHeadSize];
  float bonus;
};

inline void read_token(const rwkv::StateUpdateCall& call, std::int64_t row, std::int64_t first,
                       HeadToken& token) {
  Floats squares{};
  Floats bonus{};
  for (int j = 0; j < HeadToken::kVectors; ++j) {
    const std::int64_t channel = first + j * kLanes;
    const auto input = [&](const TensorView& tensor) {
      return load_floats(tensor.data, tensor.dtype, row * tensor.strides[0] + channel);
    };
    const auto parameter = [&](const TensorView& tensor) {
      return load_floats(tensor.data, DType::float32, channel);
    };
    const Floats key = input(call.key);
    const Floats a = sigmoid(parameter(call.a0) + input(call.rate));
    token.r[j] = input(call.receptance);
    token.w[j] = exponential(-rwkv::kDecayLimit * sigmoid(parameter(call.w0) + input(call.decay)));
    token.k[j] = key * multiply_add(a - 1.0F, parameter(call.k_a), broadcast(1));
    token.n[j] = key * parameter(call.k_k);
    token.minus_na[j] = -a;
    store(token.v + j * kLanes, input(call.value));
    squares = multiply_add(token.n[j], token.n[j], squares);
    bonus = multiply_add(token.r[j] * token.k[j], parameter(call.r_k), bonus);
  }
  const float factor = 1 / std::max(std::sqrt(sum_of_lanes(squares)), rwkv::kLeastKeyNorm);
  for (int j = 0; j < HeadToken::kVectors; ++j) {
    token.n[j] *= factor;
    token.minus_na[j] *= token.n[j];
  }
  token.bonus = sum_of_lanes(bonus);
}

/// Updates kLanes rows of the state, whose values are `v`, and returns their products with r.
HALFBYTE_INLINE Floats update_rows(const HeadToken& token, const float* v, float* rows) {
  Floats dots[kLanes] = {};
  for (int j = 0; j < HeadToken::kVectors; ++j) {
    HALFBYTE_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      dots[i] = multiply_add(load<Floats>(rows + i * rwkv::kHeadSize + j * kLanes), token.n[j], dots[i]);
    }
  }
  float removed[kLanes];
  store(removed, sums_of_vectors(dots));
  Floats y[kLanes] = {};
  for (int j = 0; j < HeadToken::kVectors; ++j) {
    const Floats w = token.w[j];
    const Floats k = token.k[j];
    const Floats minus_na = token.minus_na[j];
    const Floats r = token.r[j];
    HALFBYTE_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      float* at = rows + i * rwkv::kHeadSize + j * kLanes;
      const Floats s =
          multiply_add(load<Floats>(at), w, multiply_add(broadcast(removed[i]), minus_na, v[i] * k));
      store(at, s);
      y[i] = multiply_add(s, r, y[i]);
    }
  }
  return sums_of_vectors(y);
}

inline void update_head(const rwkv::StateUpdateCall& call, int sequence, std::int64_t head) {
  constexpr int kSize = rwkv::kHeadStateSize;
  const rwkv::Sequences sequences(call.batch, call.key.shape[0]);
  const std::int64_t offset = sequences.slot(sequence) * call.state.strides[0] + head * kSize;
  const bool in_place = call.state.dtype == DType::float32;
  alignas(kLineBytes) float copy[kSize];
  float* state = in_place ? static_cast<float*>(call.state.data) + offset : copy;
  const bool fresh = sequences.fresh(sequence);
  for (int i = 0; (fresh || !in_place) && i < kSize; i += kLanes) {
    store(state + i, !fresh ? load_floats(call.state.data, call.state.dtype, offset + i)
                     : call.initial_state
                         ? load_floats(call.initial_state.data, DType::float32, head * kSize + i)
                         : Floats{});
  }

  const std::int64_t first = head * rwkv::kHeadSize;
  for (std::int64_t row = sequences.first_row(sequence); row < sequences.end_row(sequence); ++row) {
    HeadToken token;
    read_token(call, row, first, token);
    float y[rwkv::kHeadSize];
    for (int i = 0; i < rwkv::kHeadSize; i += kLanes) {
      store(y + i, update_rows(token, token.v + i, state + i * rwkv::kHeadSize));
    }
    layer_normalize(y, rwkv::kHeadSize, call.norm_weight, call.norm_bias, first, call.epsilon);
    for (int i = 0; i < rwkv::kHeadSize; i += kLanes) {
      const Floats gate =
          load_floats(call.gate.data, call.gate.dtype, row * call.gate.strides[0] + first + i);
      const Floats sum = multiply_add(broadcast(token.bonus), load<Floats>(token.v + i), load<Floats>(y + i));
      store_floats(call.out.data, call.out.dtype, row * call.out.strides[0] + first + i, sum * gate);
    }
  }
  for (int i = 0; !in_place && i < kSize; i += kLanes) {
    store_floats(call.state.data, call.state.dtype, offset + i, load<Floats>(state + i));
  }
}

}  // namespace

void HALFBYTE_ISA::update_state(const rwkv::StateUpdateCall& call) {
  const int sequences = call.batch.sequences;
  const std::int64_t cycles = 2000 * (call.key.shape[0] / sequences + 1);
  // Neighbouring items are of different sequences, so that a long one is spread over the threads.
  parallel_for(sequences * call.state.shape[1], cycles, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) {
      update_head(call, static_cast<int>(i % sequences), i / sequences);
    }
  });
}

std::size_t HALFBYTE_ISA::state_update_workspace_bytes(Device /*device*/, std::int64_t /*rows*/,
                                                       std::int64_t /*channels*/) {
  return 0;
}

}  // namespace halfbyte::cpu

HALFBYTE_END_SIMD
