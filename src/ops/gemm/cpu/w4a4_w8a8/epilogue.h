// The epilogue, on whole rows of z.
#pragma once

#include "ops/act_quant/cpu/numbers.h"

namespace halfbyte::cpu {
namespace {

inline void apply_elementwise(const GemmCall& call, std::int64_t row, float* z, std::int64_t width) {
  const Nonlinearity nonlinearity = call.epilogue.nonlinearity;
  if (is_gated(nonlinearity)) {
    for (std::int64_t n = 0; n < width / 2; n += kLanes) {
      const Pairs pairs(z + 2 * n);
      store(z + n, nonlinearity == Nonlinearity::swiglu ? gated(call.epilogue.gating, pairs.even, pairs.odd)
                                                        : pairs.even * gelu(pairs.odd));
    }
  } else if (nonlinearity != Nonlinearity::none) {
    for (std::int64_t n = 0; n < width; n += kLanes) {
      store(z + n,
            nonlinearity == Nonlinearity::gelu ? gelu(load<Floats>(z + n)) : silu(load<Floats>(z + n)));
    }
  } else if (const TensorView& operand = epilogue_operand(call.epilogue)) {
    if (const TensorView& gate = call.epilogue.residual_gate) {
      const std::int64_t item = row / (call.rows() / gate.shape[0]) * gate.strides[0];
      for (std::int64_t n = 0; n < width; n += kLanes)
        store(z + n, load<Floats>(z + n) * load_within(gate.data, gate.dtype, item + n, item + width, 0));
    }
    const std::int64_t first = row * operand.strides[0];
    for (std::int64_t n = 0; n < width; n += kLanes) {
      const Floats other = load_within(operand.data, operand.dtype, first + n, first + width, 0);
      store(z + n, call.epilogue.residual ? other + load<Floats>(z + n)
                                          : gated(call.epilogue.gating, other, load<Floats>(z + n)));
    }
  }
}

template <int kParity>
constexpr int pair_lane(int lane) {
  return lane / 2 * 2 + kParity;
}

inline void rotate_heads(const RotatedHeads& stage, std::int64_t row, float* z, std::int64_t width) {
  constexpr int kSize = RotatedHeads::kHeadSize;
  const float* table = static_cast<const float*>(stage.rotary.data) + row % stage.rotary.shape[0] * kSize;
  const Floats signs = as_floats((lane_numbers() & 1) * 2 - 1);
  for (std::int64_t first = 0; first < width / 3 * 2; first += kSize) {
    const TensorView& weight = first < width / 3 ? stage.query_norm_weight : stage.key_norm_weight;
    rms_norm(z + first, kSize, static_cast<const float*>(weight.data), stage.epsilon);
    for (int d = 0; d < kSize; d += kLanes) {
      const auto turns = load<Floats>(table + d);
      const auto values = load<Floats>(z + first + d);
      const Floats across =
          shuffle<swapped_lane<1>>(values, values) * signs * shuffle<pair_lane<0>>(turns, turns);
      store(z + first + d, multiply_add(values, shuffle<pair_lane<1>>(turns, turns), across));
    }
  }
}

/// Applies to a row of z, in place, all that concerns no other row, and writes it to y unless attention
/// follows. Before a requantization it also rounds the row.
inline void finish(const GemmCall& call, std::int64_t row, float* z, std::int64_t width) {
  apply_elementwise(call, row, z, width);
  const auto& stage = call.epilogue.stage;
  if (const auto* rotation = std::get_if<RotatedHeads>(&stage)) rotate_heads(*rotation, row, z, width);
  if (call.y && !std::holds_alternative<LinearAttention>(stage))
    write_row(call.y, row * call.y.strides[0], call.y.shape[1], z);
  if (const auto* requantization = std::get_if<Requantization>(&stage)) {
    for (std::int64_t n = 0; n < width; n += kLanes)
      store(z + n, rounded_to(requantization->quantizer.dtype, load<Floats>(z + n)));
  }
}

inline constexpr int kLinearHead = LinearAttention::kHeadSize;

/// Keeps a NaN.
HALFBYTE_INLINE Floats relu(const float* values) { return larger(load<Floats>(values), Floats{}); }

/// For one token and one head of `LinearAttention`. `sums` is [33, 32], and the value follows the key.
inline void add_token(const float* key, float* sums) {
  for (int i = 0; i < kLinearHead; i += kLanes) {
    const Floats keys = relu(key + i);
    for (int j = 0; j <= kLinearHead; ++j) {
      float* sum = sums + j * kLinearHead + i;
      store(sum,
            multiply_add(keys, broadcast(j < kLinearHead ? key[kLinearHead + j] : 1), load<Floats>(sum)));
    }
  }
}

inline void attend(const float* query, const float* sums, float epsilon, const TensorView& y,
                   std::int64_t index) {
  float out[kLinearHead + 1];
  for (int j = 0; j <= kLinearHead; ++j) {
    Floats dots{};
    HALFBYTE_UNROLL
    for (int i = 0; i < kLinearHead; i += kLanes)
      dots = multiply_add(relu(query + i), load<Floats>(sums + j * kLinearHead + i), dots);
    out[j] = sum_of_lanes(dots);
  }
  for (int j = 0; j < kLinearHead; j += kLanes)
    store_floats(y.data, y.dtype, index + j, load<Floats>(out + j) / (out[kLinearHead] + epsilon));
}

}  // namespace
}  // namespace halfbyte::cpu
