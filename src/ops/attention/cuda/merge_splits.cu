// Adds up the splits of a decode step's attention by their weights, in a fixed order.
//
// It is bound by latency, so every thread has few splits and asks for all of them at once.
#include "device/cuda/numeric.cuh"
#include "device/cuda/ptx/approximate.cuh"
#include "device/cuda/ptx/griddepcontrol.cuh"
#include "ops/attention/cuda/scores.cuh"
#include "ops/attention/cuda/splits.h"

namespace halfbyte::cuda {
namespace {

constexpr int kThreadSplits = 8;
constexpr int kMaxGroups = kMaxSplits / kThreadSplits;
constexpr int kVec4s = kWarpThreads;  ///< Of channels, in a block.

struct Arguments {
  SplitResults results;
  const AttentionTask* tasks;
  void* out;
  NewHeads gates;
  int query_heads;
  int head_size;
};

/// The grid is (heads of all merged sequences, runs of 128 channels). A lane takes four channels, a warp
/// eight splits.
template <class T>
__global__ void __launch_bounds__(kMaxGroups* kWarpThreads, 1)
    merge_splits_kernel(const __grid_constant__ Arguments arguments) {
  static_assert(kMaxSplits == 2 * kWarpThreads);
  __shared__ float4 group_sums[kMaxGroups][kVec4s];
  const SplitResults& results = arguments.results;
  const int group = warp_index();
  const int channel = (blockIdx.y * kVec4s + lane_index()) * 4;
  const bool inside = channel < arguments.head_size;
  ptx::griddepcontrol_launch_dependents();
  const int index = blockIdx.x / arguments.query_heads;
  const int head = blockIdx.x % arguments.query_heads;
  const AttentionTask task = arguments.tasks != nullptr
                                 ? arguments.tasks[index]
                                 : AttentionTask{index, 0, results.splits, index * results.splits};
  const std::int64_t first_slot = task.first_result * arguments.query_heads + head * task.parts;
  ptx::griddepcontrol_wait();
  if (task.parts == 1) return;  // It pads a graph's list.

  float4 parts[kThreadSplits] = {};
#pragma unroll
  for (int i = 0; i < kThreadSplits; ++i) {
    const int split = group * kThreadSplits + i;
    if (inside && split < task.parts)
      parts[i] = *reinterpret_cast<const float4*>(results.outputs +
                                                  (first_slot + split) * arguments.head_size + channel);
  }
  const auto log_weight = [&](int split) {
    return split < task.parts ? results.log_weights[first_slot + split] : -INFINITY;
  };
  const float2 logs{log_weight(lane_index()), log_weight(lane_index() + kWarpThreads)};
  const float largest = warp_max(fmaxf(logs.x, logs.y));
  const float2 weights{ptx::ex2(logs.x - largest), ptx::ex2(logs.y - largest)};
  const float inverse = __frcp_rn(warp_sum(weights.x + weights.y));
  const float shares = (group * kThreadSplits < kWarpThreads ? weights.x : weights.y) * inverse;

  float4 sum{};
  const auto add = [&](float4 part, float share) {
    sum = {fmaf(part.x, share, sum.x), fmaf(part.y, share, sum.y), fmaf(part.z, share, sum.z),
           fmaf(part.w, share, sum.w)};
  };
#pragma unroll
  for (int i = 0; i < kThreadSplits; ++i)
    add(parts[i], __shfl_sync(kAllLanes, shares, (group * kThreadSplits + i) % kWarpThreads));
  group_sums[group][lane_index()] = sum;
  __syncthreads();
  if (group > 0 || !inside) return;
  for (int other = 1; other * kThreadSplits < task.parts; ++other) add(group_sums[other][lane_index()], 1);
  T* out = static_cast<T*>(arguments.out) +
           (std::int64_t{task.sequence} * arguments.query_heads + head) * arguments.head_size;
  store_gated(out + channel, sum, arguments.gates, task.sequence, head, channel);
}

}  // namespace

void merge_splits(const AttentionLaunch& call, const SplitResults& results, TaskList merges) {
  const Grid grid{dim3(merges.count * call.arguments.query_heads, ceil_div(call.head_size, 4 * kVec4s)),
                  ceil_div(results.splits, kThreadSplits) * kWarpThreads};
  with_type(call.dtype, [&]<class T>() {
    launch<merge_splits_kernel<T>>(call.queue, grid,
                                   Arguments{results, merges.tasks, call.arguments.out, call.arguments.gates,
                                             call.arguments.query_heads, call.head_size});
  });
}

}  // namespace halfbyte::cuda
