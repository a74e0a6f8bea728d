// What the attention kernels do alike to a warp's scores, which are accumulators of 16 queries by some keys.
// Rows 0 and 1 are a lane's two, lane / 4 and lane / 4 + 8.
#pragma once

#include <numbers>

#include "device/cuda/float_rows.cuh"
#include "device/cuda/ptx/approximate.cuh"
#include "ops/attention/cuda/head_fragment.cuh"

namespace halfbyte::cuda {

/// The running maximum before any key. It is finite, so that a row with nothing visible makes no NaN.
inline constexpr float kNoScore = -1e30F;

/// An offset at a position, as the B operand of a tensor core step whose k runs over four offsets' pairs.
/// They are far larger than the differences between scores, so each is split into two 16-bit parts.
template <class T>
__device__ uint2 turned_offset(const KeyOffset& entry, int position) {
  const float2 offset = turned(make_float2(entry.low, entry.high), rotation_at(position, entry.frequency));
  const std::uint32_t head = pack_pair<T>(offset.x, offset.y);
  const float2 rounded = unpack_pair<T>(head);
  return make_uint2(head, pack_pair<T>(offset.x - rounded.x, offset.y - rounded.y));
}

/// Applies the soft cap, and hides the keys that are not among the window's positions below `visible[row]`.
template <int kKeys>
__device__ __forceinline__ void cap_and_mask(float* scores, const AttentionArguments& arguments,
                                             int first_position, const int (&visible)[2]) {
  if (arguments.soft_cap != 0) {
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i)
      scores[i] = arguments.soft_cap -
                  2 * arguments.soft_cap * ptx::rcp(1 + ptx::ex2(scores[i] * arguments.cap_exponent));
  }
  if (!__any_sync(kAllLanes,
                  visible[0] < first_position + kKeys || visible[1] - first_position > arguments.window))
    return;
#pragma unroll
  for (int i = 0; i < kKeys / 2; ++i) {
    const int age = visible[i % 4 / 2] - first_position - lane_index() % 4 * 2 - (i / 4 * 8 + i % 2 + 1);
    if (static_cast<unsigned>(age) >= static_cast<unsigned>(arguments.window)) scores[i] = -INFINITY;
  }
}

/// A head's sink as an exponent of 2.
__device__ inline float sink_of(const AttentionArguments& arguments, int head) {
  return arguments.sinks != nullptr ? arguments.sinks[head] * std::numbers::log2e_v<float> : -INFINITY;
}

/// Two neighbouring channels of an output, times their gates if there are any.
template <class T>
__device__ std::uint32_t gated_pair(float2 pair, const NewHeads& gates, int token, int head, int channel) {
  if (gates.data == nullptr) return pack_pair<T>(pair.x, pair.y);
  const float2 gate =
      unpack_pair<T>(*reinterpret_cast<const std::uint32_t*>(gates.at<T>(token, head) + channel));
  return pack_pair<T>(pair.x * sigmoid(gate.x), pair.y * sigmoid(gate.y));
}

/// The same for four channels, which it stores.
template <class T>
__device__ void store_gated(T* to, float4 four, const NewHeads& gates, int token, int head, int channel) {
  auto* pairs = reinterpret_cast<std::uint32_t*>(to);
  const std::uint32_t low = gated_pair<T>(make_float2(four.x, four.y), gates, token, head, channel);
  pairs[1] = gated_pair<T>(make_float2(four.z, four.w), gates, token, head, channel + 2);
  pairs[0] = low;
}

}  // namespace halfbyte::cuda
