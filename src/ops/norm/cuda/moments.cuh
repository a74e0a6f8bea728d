// The mean and variance of a row, found by a block in one pass. Every norm kernel uses these steps, so a
// row's bits do not depend on the kernel.
#pragma once

#include "device/cuda/float_rows.cuh"
#include "device/cuda/launch.h"
#include "ops/norm/cuda/kernels.h"
#include "ops/sequences.cuh"

namespace halfbyte::cuda {

inline constexpr int kNormThreads = 256;
inline constexpr int kNormWarps = kNormThreads / kWarpThreads;

/// Of some of a row's values.
struct Moments {
  float count;
  float mean;
  float squares;  ///< Of the distances from that mean.
};

/// Over each run of `kLanes` lanes.
template <int kLanes>
__device__ Moments merge(const Moments& own) {
  const float count = warp_sum<kLanes>(own.count);
  const float mean = warp_sum<kLanes>(__fmul_rn(own.count, own.mean)) / fmaxf(count, 1);
  const float offset = own.mean - mean;
  return {count, mean, warp_sum<kLanes>(fmaf(__fmul_rn(own.count, offset), offset, own.squares))};
}

/// Of this warp's share. A thread sums distances from its own first value, which cancels any large mean.
/// `fetch(column)` starts to read a vec4, and `convert(bits, column)` gives its values.
template <bool kWhole, class Fetch, class Convert>
__device__ Moments warp_moments(int width, Fetch fetch, Convert convert) {
  constexpr int kBatch = kWhole ? 4 : 1;
  constexpr int kPassColumns = 4 * kNormThreads;
  float count = 0;
  float pivot = 0;
  float sum = 0;
  float squares = 0;
#pragma unroll 1
  for (int first = 4 * threadIdx.x; first < width; first += kBatch * kPassColumns) {
    const auto column_of = [&](int b) { return first + b * kPassColumns; };
    const auto nearest = [&](int b) { return column_of(b) < width ? column_of(b) : first; };
    uint4 bits[kBatch];
#pragma unroll
    for (int b = 0; b < kBatch; ++b) bits[b] = fetch(nearest(b));
      // Without branches, as the compiler would move the loads behind them.
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      const Vec4 values = convert(bits[b], nearest(b));
      if (count == 0) pivot = values.at[0];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const bool inside = column_of(b) + (kWhole ? 0 : i) < width;
        const float distance = inside ? values.at[i] - pivot : 0;
        count += inside ? 1 : 0;
        sum += distance;
        squares = fmaf(distance, distance, squares);
      }
    }
  }
  const float offset = sum / fmaxf(count, 1);
  return merge<kWarpThreads>({count, pivot + offset, fmaf(-offset, sum, squares)});
}

struct Scaling {
  float mean;
  float factor;

  /// Called by whole warps, in which each run of `kNormWarps` lanes has a row's parts.
  static __device__ Scaling of(const Moments& part, float epsilon) {
    const Moments all = merge<kNormWarps>(part);
    return {all.mean, rsqrtf(all.squares / all.count + epsilon)};
  }

  __device__ Vec4 normalize(Vec4 values, const Vec4& weight, const Vec4& bias) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) values.at[i] = fmaf((values.at[i] - mean) * factor, weight.at[i], bias.at[i]);
    return values;
  }
};

/// The token shift.
__device__ inline Vec4 mix_tokens(Vec4 mix, const Vec4& previous, const Vec4& own) {
#pragma unroll
  for (int i = 0; i < 4; ++i) mix.at[i] = fmaf(previous.at[i] - own.at[i], mix.at[i], own.at[i]);
  return mix;
}

}  // namespace halfbyte::cuda
