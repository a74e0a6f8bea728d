// The parts of the state update that are independent for each token: what comes before the recurrence, and
// what comes after it. Eight neighbouring lanes take one head of one token, eight channels each.
//
// Products that feed a sum are spelled as fmaf or __fmul_rn. The compiler then has no choice of what to fuse,
// and all kernels that use this give the same bits.
#pragma once

#include "device/cuda/float_rows.cuh"
#include "device/cuda/launch.h"
#include "ops/recurrence/cuda/kernels.h"
#include "ops/sequences.cuh"

namespace halfbyte::cuda {

inline constexpr int kTokenLanes = 8;

struct Octet {
  float at[8];
};

__device__ inline Octet join(const Vec4& a, const Vec4& b) {
  return {{a.at[0], a.at[1], a.at[2], a.at[3], b.at[0], b.at[1], b.at[2], b.at[3]}};
}

__device__ inline Vec4 half_of(const Octet& o, int half) {
  return {{o.at[4 * half], o.at[4 * half + 1], o.at[4 * half + 2], o.at[4 * half + 3]}};
}

/// From 16-byte aligned floats. The second four lie `gap` after the first.
__device__ inline Octet load_octet(const float* from, int gap = 4) {
  return join(as_vec4(*reinterpret_cast<const float4*>(from)),
              as_vec4(*reinterpret_cast<const float4*>(from + gap)));
}

__device__ inline void store_octet(float* to, const Octet& values) {
  *reinterpret_cast<float4*>(to) = as_float4(half_of(values, 0));
  *reinterpret_cast<float4*>(to + 4) = as_float4(half_of(values, 1));
}

__device__ inline Octet to_octet(uint4 bits, DType dtype) {
  const DType known = dtype == DType::float16 ? DType::float16 : DType::bfloat16;
  return join(to_vec4(bits, known), to_vec4(make_uint4(bits.z, bits.w, 0, 0), known));
}

enum HeadInput { kReceptance, kDecay, kKey, kValue, kRate, kGate, kHeadInputs };
enum HeadParameter { kW0, kA0, kKK, kKA, kRK, kNormWeight, kNormBias, kHeadParameters };

/// One token's vectors, in the names of `StateUpdateCall`.
struct alignas(16) HeadToken {
  float r[rwkv::kHeadSize];
  float w[rwkv::kHeadSize];
  float k[rwkv::kHeadSize];
  float n[rwkv::kHeadSize];
  float minus_na[rwkv::kHeadSize];
  float v[rwkv::kHeadSize];
};

struct MixedKeys {
  Octet k, n, minus_na;
  float bonus;  ///< Of the whole head.
};

/// From the inputs `receptance`, `key` and `rate`.
template <class Parameter>
__device__ MixedKeys mix_keys(const Octet& r, Octet k, Octet a, Parameter parameter) {
  const Octet a0 = parameter(kA0);
  const Octet k_a = parameter(kKA);
  const Octet r_k = parameter(kRK);
  Octet n = parameter(kKK);
  float squares = 0;
  float bonus = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    a.at[i] = sigmoid(a0.at[i] + a.at[i]);
    n.at[i] *= k.at[i];
    k.at[i] *= fmaf(a.at[i], k_a.at[i], 1 - k_a.at[i]);
    squares = fmaf(n.at[i], n.at[i], squares);
    bonus = fmaf(r.at[i] * k.at[i], r_k.at[i], bonus);
  }
  const float factor =
      rsqrtf(fmaxf(warp_sum<kTokenLanes>(squares), rwkv::kLeastKeyNorm * rwkv::kLeastKeyNorm));
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    n.at[i] *= factor;
    a.at[i] *= -n.at[i];
  }
  return {k, n, a, warp_sum<kTokenLanes>(bonus)};
}

/// Returns the head's bonus. If it `writes`, the lane's channels go into `token`, from `first`.
/// `parameter(which)` gives those of a `HeadParameter`.
template <class Parameter>
__device__ float prepare_token(const uint4 (&inputs)[kHeadInputs], DType dtype, Parameter parameter,
                               int first, HeadToken& token, bool writes = true) {
  const auto input = [&](HeadInput which) { return to_octet(inputs[which], dtype); };
  const auto write = [&](float* vector, const Octet& values) {
    if (writes) store_octet(vector + first, values);
  };
  write(token.v, input(kValue));

  Octet w = input(kDecay);
  const Octet w0 = parameter(kW0);
#pragma unroll
  for (int i = 0; i < 8; ++i) w.at[i] = __expf(__fmul_rn(-rwkv::kDecayLimit, sigmoid(w0.at[i] + w.at[i])));
  write(token.w, w);

  const Octet r = input(kReceptance);
  write(token.r, r);
  const MixedKeys keys = mix_keys(r, input(kKey), input(kRate), parameter);
  write(token.k, keys.k);
  write(token.n, keys.n);
  write(token.minus_na, keys.minus_na);
  return keys.bonus;
}

/// The lane's channels of `out`, in a 16-bit type.
__device__ inline uint4 finish_token(Octet y, const Octet& value, const Octet& gate, float bonus,
                                     const Octet& weight, const Octet& bias, float epsilon, DType dtype) {
  constexpr float kShare = 1.0F / rwkv::kHeadSize;
  float sum = 0;
#pragma unroll
  for (const float part : y.at) sum += part;
  const float mean = __fmul_rn(warp_sum<kTokenLanes>(sum), kShare);
  float squares = 0;
#pragma unroll
  for (float& part : y.at) {
    part -= mean;
    squares = fmaf(part, part, squares);
  }
  const float factor = rsqrtf(fmaf(warp_sum<kTokenLanes>(squares), kShare, epsilon));
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    y.at[i] = fmaf(bonus, value.at[i], fmaf(y.at[i] * factor, weight.at[i], bias.at[i])) * gate.at[i];
  }
  const uint4 low = to_bits(half_of(y, 0), dtype);
  const uint4 high = to_bits(half_of(y, 1), dtype);
  return make_uint4(low.x, low.y, high.x, high.y);
}

}  // namespace halfbyte::cuda
