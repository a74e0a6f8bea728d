// The pipeline of the warp-specialized kernels: a ring of shared-memory stages that producers fill and
// consumers drain. The ring only hands out stage numbers; what a stage holds is the kernel's business.
#pragma once

#include "cuda/common/numeric.cuh"
#include "cuda/ptx/barrier.cuh"

namespace halfbyte::cuda {

template <int kMaxStages>
struct RingBarriers {
  ptx::Mbarrier full[kMaxStages];
  ptx::Mbarrier empty[kMaxStages];

  /// Called by a whole warp, before a block-wide barrier.
  __device__ void init(int producer_arrivals, int consumer_warps) {
    static_assert(kMaxStages <= kWarpThreads);
    if (lane_index() < kMaxStages) {
      ptx::mbarrier_init(&full[lane_index()], producer_arrivals);
      ptx::mbarrier_init(&empty[lane_index()], consumer_warps);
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

  // For producers. One thread announces a stage that copies will fill; a warp publishes one that it wrote.
  __device__ void wait_until_empty() const { ptx::mbarrier_wait(empty_ + stage_, lap_parity_ ^ 1); }
  __device__ void expect_bytes(int bytes) const { ptx::mbarrier_arrive_expect_tx(full_barrier(), bytes); }
  __device__ void publish() const { arrive_as_warp(full_barrier(), true); }

  // For consumer warps.
  __device__ void wait_until_full() const { ptx::mbarrier_wait(full_barrier(), lap_parity_); }
  __device__ void release() const { release_if(true); }
  __device__ void release_if(bool condition) const { arrive_as_warp(empty_ + stage_, condition); }

 private:
  static __device__ void arrive_as_warp(ptx::Mbarrier* barrier, bool condition) {
    __syncwarp();
    if (condition && lane_index() == 0) ptx::mbarrier_arrive(barrier);
  }

  ptx::Mbarrier* full_;
  ptx::Mbarrier* empty_;
  int stages_;
  int stage_ = 0;
  std::uint32_t lap_parity_ = 0;
};

}  // namespace halfbyte::cuda
