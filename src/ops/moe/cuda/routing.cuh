// One warp chooses one token's experts.
#pragma once

#include <cmath>

#include "device/cuda/float_rows.cuh"
#include "device/cuda/ptx/max.cuh"
#include "device/cuda/sort_key.cuh"
#include "ops/moe/kernels.h"

namespace halfbyte::cuda {

static_assert(ExpertsConfig::kMaxTopK <= kWarpThreads, "A lane holds one pair");

/// The pair of a lane's slot. Lanes without a slot, and pairs without an expert, have the place -1.
struct RoutedPair {
  int place;
  float weight;
};

class Router {
 public:
  explicit Router(const DispatchCall& call)
      : config(call.config),
        logits_(static_cast<const float*>(call.logits.data)),
        numbers_(call.routing.experts.data),
        number_stride_(call.routing.experts.strides[0]),
        number_dtype_(call.routing.experts.dtype),
        weights_(call.routing.weights),
        places_(static_cast<const std::int32_t*>(call.places.data)),
        scales_(static_cast<const float*>(call.expert_scales.data)) {}

  /// Called by a whole warp.
  __device__ RoutedPair route(int token) const {
    const int lane_logits = ceil_div(config.experts, kWarpThreads);
    RoutedPair pair = logits_ == nullptr ? read(token)
                      : lane_logits <= 4 ? choose<4>(token)
                      : lane_logits <= 8 ? choose<8>(token)
                                         : choose<ExpertsConfig::kMaxExperts / kWarpThreads>(token);
    if (places_ != nullptr && pair.place >= 0) pair.place = places_[pair.place];
    return pair;
  }

  ExpertsConfig config;

 private:
  __device__ RoutedPair read(int token) const {
    const int slot = lane_index();
    if (slot >= config.top_k) return {-1, 0};
    const std::int64_t number = expert_number(numbers_, number_dtype_, token * number_stride_ + slot);
    const std::byte* address = weights_.address(token, slot);
    const std::uint32_t bits = weights_.wide() ? *reinterpret_cast<const std::uint32_t*>(address)
                                               : *reinterpret_cast<const std::uint16_t*>(address);
    return {number >= 0 && number < config.experts ? static_cast<int>(number) : -1,
            to_vec4(make_uint4(bits, 0, 0, 0), weights_.dtype).at[0]};
  }

  /// Each lane holds a run of `kHeld` logits, so of equal ones the first lane has the lowest number. NaN and
  /// -infinity become the lowest finite float, and -infinity marks what is taken or is no expert. So every
  /// round finds a valid expert, whatever the logits are.
  template <int kHeld>
  __device__ RoutedPair choose(int token) const {
    constexpr float kLowest = -3.402823466e38F;
    const float* logits = logits_ + std::int64_t{token} * config.experts;
    const int first = lane_index() * kHeld;
    float keys[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i) keys[i] = logits[min(first + i, config.experts - 1)];
#pragma unroll
    for (int i = 0; i < kHeld; ++i)
      keys[i] = first + i < config.experts ? fmaxf(keys[i], kLowest) : -INFINITY;

    RoutedPair pair{-1, -INFINITY};
    for (int slot = 0; slot < config.top_k; ++slot) {
      float best = keys[0];
      int index = 0;
#pragma unroll
      for (int i = 1; i < kHeld; ++i) {
        index = keys[i] > best ? i : index;
        best = fmaxf(best, keys[i]);
      }
      const float largest = from_sort_key(ptx::redux_max(sort_key(best)));
      const int winner = __ffs(__ballot_sync(kAllLanes, best == largest)) - 1;
      const int expert = __shfl_sync(kAllLanes, first + index, winner);
#pragma unroll
      for (int i = 0; i < kHeld; ++i) keys[i] = lane_index() == winner && i == index ? -INFINITY : keys[i];
      if (lane_index() == slot) pair = {expert, largest};
    }

    const float top = __shfl_sync(kAllLanes, pair.weight, 0);
    pair.weight = expf(pair.weight - top);
    float total = pair.weight;
    if (!config.normalize) {
#pragma unroll
      for (int i = 0; i < kHeld; ++i) total += expf(keys[i] - top);
    }
    pair.weight /= warp_sum(total);
    if (scales_ != nullptr && pair.place >= 0) pair.weight *= scales_[pair.place];
    return pair;
  }

  const float* logits_;
  const void* numbers_;
  std::int64_t number_stride_;
  DType number_dtype_;
  FloatRows weights_;
  const std::int32_t* places_;
  const float* scales_;
};

}  // namespace halfbyte::cuda
