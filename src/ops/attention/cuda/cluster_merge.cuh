// Merges the splits of a decode step's attention within a cluster, which saves a kernel.
//
// Row r belongs to block r % splits. Every block pushes its result for that row into the owner's shared
// memory, and the owner adds them by their weights, in a fixed order.
#pragma once

#include "core/arithmetic.h"
#include "device/cuda/numeric.cuh"
#include "device/cuda/ptx/approximate.cuh"
#include "device/cuda/ptx/cluster.cuh"

namespace halfbyte::cuda {

/// One row of outputs, spread over a warp: a lane has four channels of every 128.
template <int kHeadSize>
struct OutputRow {
  static constexpr int kVectors = ceil_div(kHeadSize, 4 * kWarpThreads);

  float4 vectors[kVectors] = {};
  float log_weight = 0;  ///< The base-2 logarithm of the total weight that it was divided by.

  /// Calls `function(first channel, vector)`.
  template <class Function>
  __device__ void for_each(Function function) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const int channel = 4 * (i * kWarpThreads + lane_index());
      if (channel < kHeadSize) function(channel, vectors[i]);
    }
  }

  __device__ void add(const float* outputs, float share) {
    for_each([&](int channel, float4& sum) {
      const float4 part = *reinterpret_cast<const float4*>(outputs + channel);
      sum = {fmaf(part.x, share, sum.x), fmaf(part.y, share, sum.y), fmaf(part.z, share, sum.z),
             fmaf(part.w, share, sum.w)};
    });
  }
};

template <int kHeadSize>
class ClusterMerge {
 public:
  using Row = OutputRow<kHeadSize>;

  static HALFBYTE_HOST_DEVICE constexpr int bytes(int rows, int splits) {
    return sizeof(float4) + ceil_div(rows, splits) * splits * sizeof(Message);
  }

  __device__ ClusterMerge(std::byte* memory, int split, int splits)
      : delivered_(reinterpret_cast<ptx::Mbarrier*>(memory)),
        inbox_(reinterpret_cast<Message*>(memory + sizeof(float4))),
        split_(split),
        splits_(splits) {}

  /// Called by the whole cluster.
  __device__ void open(int rows) const {
    if (threadIdx.x == 0) {
      ptx::mbarrier_init(delivered_, 1);
      ptx::mbarrier_arrive_expect_tx(delivered_,
                                     ceil_div(rows - split_, splits_) * splits_ * sizeof(Message));
      ptx::fence_mbarrier_init();
    }
    __syncthreads();
    ptx::barrier_cluster_relaxed();
  }

  // A whole warp calls these. It must send all of its rows before it receives one.

  __device__ void send(int row, Row result) const {
    Message& message = inbox_[row / splits_ * splits_ + split_];
    const std::uint32_t barrier = ptx::mapa(delivered_, row % splits_);
    result.for_each([&](int channel, const float4& vector) {
      const float values[] = {vector.x, vector.y, vector.z, vector.w};
      ptx::st_async(ptx::mapa(message.outputs + channel, row % splits_), values, barrier);
    });
    const float padded[4] = {result.log_weight};
    if (lane_index() == 0) ptx::st_async(ptx::mapa(message.log_weight, row % splits_), padded, barrier);
  }

  __device__ Row receive(int row) const {
    const Message* messages = inbox_ + row / splits_ * splits_;
    ptx::mbarrier_wait(delivered_, 0);
    const float log_weight = lane_index() < splits_ ? messages[lane_index()].log_weight[0] : -INFINITY;
    const float weight = ptx::ex2(log_weight - warp_max(log_weight));
    const float share = weight * __frcp_rn(warp_sum(weight));
    Row sum;
#pragma unroll 4
    for (int split = 0; split < splits_; ++split)
      sum.add(messages[split].outputs, __shfl_sync(kAllLanes, share, split));
    return sum;
  }

 private:
  struct alignas(16) Message {
    float outputs[kHeadSize];
    float log_weight[4];
  };

  ptx::Mbarrier* delivered_;
  Message* inbox_;
  int split_;
  int splits_;
};

}  // namespace halfbyte::cuda
