// The per-head norm and the rotary embedding, one head to a warp.
#pragma once

#include <numbers>

#include "core/arithmetic.h"
#include "cuda/common/numeric.cuh"

namespace halfbyte::cuda {

/// A lane's share of one head: two neighbouring channels of each half, every 64 channels.
template <class T, int kHeadSize>
struct HeadSlice {
  static constexpr int kParts = ceil_div(kHeadSize / 2, 2 * kWarpThreads);

  std::uint32_t words[kParts][2] = {};

  static __device__ int channel(int part, int half) {
    return part * 2 * kWarpThreads + 2 * lane_index() + half * (kHeadSize / 2);
  }
  static __device__ bool exists(int part) { return channel(part, 0) < kHeadSize / 2; }

  /// Calls `function(word, first channel)`.
  template <class Function>
  __device__ void for_each_word(Function function) {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      if (!exists(part)) continue;
      function(words[part][0], channel(part, 0));
      function(words[part][1], channel(part, 1));
    }
  }

  __device__ void load(const T* head) {
    for_each_word(
        [&](std::uint32_t& word, int at) { word = *reinterpret_cast<const std::uint32_t*>(head + at); });
  }
  __device__ void store(T* head) {
    for_each_word([&](std::uint32_t word, int at) { *reinterpret_cast<std::uint32_t*>(head + at) = word; });
  }
};

/// The turn of one position, for all the heads that a warp handles.
template <class T, int kHeadSize>
class Rotation {
 public:
  using Slice = HeadSlice<T, kHeadSize>;

  __device__ Rotation(const float* frequencies, int position) {
#pragma unroll
    for (int part = 0; part < Slice::kParts; ++part) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float angle =
            Slice::exists(part) ? static_cast<float>(position) * frequencies[Slice::channel(part, 0) + i] : 0;
        // Taking out whole turns in double keeps the fast sine accurate at any position.
        const double turns = angle * (0.5 * std::numbers::inv_pi);
        __sincosf(static_cast<float>((turns - rint(turns)) * (2 * std::numbers::pi)), &sines_[part][i],
                  &cosines_[part][i]);
      }
    }
  }

  /// `norm_weight` may be null.
  __device__ void apply(Slice& head, const float* norm_weight, float epsilon) const {
    float factor = 1;
    if (norm_weight != nullptr) {
      float squares = 0;
      head.for_each_word([&](std::uint32_t word, int) {
        const float2 values = unpack_pair<T>(word);
        squares = fmaf(values.x, values.x, fmaf(values.y, values.y, squares));
      });
      factor = rsqrtf(warp_sum(squares) / kHeadSize + epsilon);
    }
#pragma unroll
    for (int part = 0; part < Slice::kParts; ++part) {
      if (!Slice::exists(part)) continue;
      const auto read = [&](int half) {
        const float2 values = unpack_pair<T>(head.words[part][half]);
        if (norm_weight == nullptr) return values;
        const float* weights = norm_weight + Slice::channel(part, half);
        return make_float2(values.x * factor * weights[0], values.y * factor * weights[1]);
      };
      const float2 low = read(0);
      const float2 high = read(1);
      const auto& cosines = cosines_[part];
      const auto& sines = sines_[part];
      head.words[part][0] =
          pack_pair<T>(low.x * cosines[0] - high.x * sines[0], low.y * cosines[1] - high.y * sines[1]);
      head.words[part][1] =
          pack_pair<T>(high.x * cosines[0] + low.x * sines[0], high.y * cosines[1] + low.y * sines[1]);
    }
  }

 private:
  float sines_[Slice::kParts][2];
  float cosines_[Slice::kParts][2];
};

}  // namespace halfbyte::cuda
