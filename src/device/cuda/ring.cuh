// The pipeline of the warp-specialized kernels: a ring of shared-memory stages that producers fill and
// consumers drain. The ring only hands out stage numbers; what a stage holds is the kernel's business.
#pragma once

#include "device/cuda/numeric.cuh"
#include "device/cuda/ptx/barrier.cuh"
#include "device/cuda/ptx/cluster.cuh"

namespace halfbyte::cuda {

template <int kMaxStages>
struct RingBarriers {
  ptx::Mbarrier full[kMaxStages];
  ptx::Mbarrier empty[kMaxStages];

  /// Called by a whole warp, before a block-wide barrier.
  __device__ void init(int producer_arrivals, int consumer_arrivals) {
    static_assert(kMaxStages <= kWarpThreads);
    if (lane_index() < kMaxStages) {
      ptx::mbarrier_init(&full[lane_index()], producer_arrivals);
      ptx::mbarrier_init(&empty[lane_index()], consumer_arrivals);
    }
    ptx::fence_mbarrier_init();
  }
};

/// One role's position in a ring. A copy remembers a stage, so that it can be released later.
class RingCursor {
 public:
  template <int kMaxStages>
  __device__ RingCursor(RingBarriers<kMaxStages>& barriers, int stages)
      : full_(barriers.full), empty_(barriers.empty), stages_(stages) {}

  __device__ int stage() const { return stage_; }
  __device__ ptx::Mbarrier* full_barrier() const { return full_ + stage_; }

  __device__ void advance() {
    if (++stage_ == stages_) {
      stage_ = 0;
      lap_parity_ ^= 1;
    }
  }

  // For producers.
  __device__ void wait_until_empty() const { ptx::mbarrier_wait(empty_ + stage_, lap_parity_ ^ 1); }

  // For consumers.
  __device__ void wait_until_full() const { ptx::mbarrier_wait(full_barrier(), lap_parity_); }

  // For stages that TMA fills: one thread announces each, and each consumer warp releases it.
  __device__ void expect_bytes(int bytes) const { ptx::mbarrier_arrive_expect_tx(full_barrier(), bytes); }
  __device__ void release() const { release_if(true); }
  __device__ void release_if(bool condition) const {
    __syncwarp();
    if (condition && lane_index() == 0) ptx::mbarrier_arrive(empty_ + stage_);
  }

  // For a cluster of two, whose producers copy into both blocks.
  __device__ void release_in_pair_if(bool condition) const {
    __syncwarp();
    if (condition && lane_index() < 2) ptx::mbarrier_arrive_remote(ptx::mapa(empty_ + stage_, lane_index()));
  }

  /// A block must not exit while the other one can still arrive on its barriers.
  __device__ void wait_until_all_empty() {
#pragma unroll 1
    for (int i = 0; i < stages_; ++i, advance()) wait_until_empty();
  }

  // For stages that threads write: every thread arrives for itself, which lets racecheck follow the order.
  __device__ void publish_as_thread() const { ptx::mbarrier_arrive(full_barrier()); }
  __device__ void release_as_thread() const { ptx::mbarrier_arrive(empty_ + stage_); }

 private:
  ptx::Mbarrier* full_;
  ptx::Mbarrier* empty_;
  int stages_;
  int stage_ = 0;
  std::uint32_t lap_parity_ = 0;
};

}  // namespace halfbyte::cuda
