// Streams a run of cache pages through shared memory: keys, values, keys, values. Asking L2 for later pages
// as well makes it slower.
#pragma once

#include "device/cuda/numeric.cuh"
#include "device/cuda/ptx/cp_async.cuh"
#include "device/cuda/with_bits.h"
#include "ops/attention/cuda/arguments.h"
#include "ops/attention/cuda/shared_page.h"

namespace halfbyte::cuda {

inline constexpr int kAttentionWarps = 4;
inline constexpr int kAttentionThreads = kAttentionWarps * kWarpThreads;

struct PageRun {
  int sequence;
  int kv_head;
  int first_page;
  int end_page;
  int length;  ///< Slots from here on read as zeros, since they may hold anything.
};

/// The block's warps form teams, which take the run's pages in turn. Each has buffers for `kPages` pages of
/// keys and as many of values. The whole block calls each method, also a team whose page is past the run's
/// end.
template <int kHeadSize, int kPages, int kTeamWarps = kAttentionWarps>
class PageStream {
 public:
  static constexpr int kTeams = kAttentionWarps / kTeamWarps;

  static HALFBYTE_HOST_DEVICE constexpr int key_bytes(const AttentionArguments& arguments) {
    return PageLayout{kHeadSize, arguments.key_pages.bits, true}.bytes();
  }
  static HALFBYTE_HOST_DEVICE constexpr int page_bytes(const AttentionArguments& arguments) {
    return key_bytes(arguments) + PageLayout{kHeadSize, arguments.value_pages.bits}.bytes();
  }
  static HALFBYTE_HOST_DEVICE constexpr int bytes(const AttentionArguments& arguments) {
    return kTeams * kPages * page_bytes(arguments);
  }

  __device__ PageStream(const AttentionArguments& arguments, PageRun run, std::byte* buffers, int team = 0)
      : arguments_(arguments),
        run_(run),
        buffers_(buffers),
        table_(arguments.pages_of(run.sequence)),
        requested_(run.first_page + team) {
    place_ = look_up(requested_);
    next_place_ = look_up(requested_ + kTeams);
  }

  /// Fills all buffers.
  __device__ void start() {
#pragma unroll 1
    for (int i = 0; i < kPages; ++i) {
      request_keys();
      request_values();
    }
  }

  /// Where `start` puts a page of any team, or null if that comes later.
  __device__ std::byte* early_buffer(int page) const {
    return page < run_.first_page + kTeams * kPages ? buffer(page) : nullptr;
  }

  // These alternate, for each of the team's pages. What one returns stays valid until the other is called.
  __device__ const std::byte* keys(int page) {
    wait();
    if (page >= run_.first_page + kTeams) request_values();
    return buffer(page);
  }
  __device__ const std::byte* values(int page) {
    wait();
    request_keys();
    return buffer(page) + key_bytes(arguments_);
  }

 private:
  static constexpr int kTeamThreads = kTeamWarps * kWarpThreads;

  __device__ void wait() const {
    ptx::cp_async_wait_group<2 * kPages - 2>();
    kTeamWarps == 1 ? __syncwarp() : __syncthreads();
  }

  __device__ int look_up(int page) const { return page < run_.end_page ? table_[page] : -1; }
  __device__ std::byte* buffer(unsigned page) const {
    return buffers_ + page % (kTeams * kPages) * page_bytes(arguments_);
  }

  __device__ void request_keys() const { request<true>(arguments_.key_pages, buffer(requested_)); }

  /// The table is read a turn ahead, so that its latency is not in the way of the copies.
  __device__ void request_values() {
    request<false>(arguments_.value_pages, buffer(requested_) + key_bytes(arguments_));
    requested_ += kTeams;
    place_ = next_place_;
    next_place_ = look_up(requested_ + kTeams);
  }

  template <bool kKeys>
  __device__ void request(const PagedHeads& pages, std::byte* to) const {
    if (requested_ < run_.end_page) {
      const std::byte* from = pages.at(place_, run_.kv_head);
      const int rows = run_.length - requested_ * kPageTokens;
      branch_on_bits(pages.bits, [&]<int kBits>() { copy<kBits, kKeys>(to, from, rows); });
    }
    ptx::cp_async_commit_group();
  }

  template <int kBits, bool kKeys>
  static __device__ void copy(std::byte* to, const std::byte* from, int rows) {
    constexpr PageLayout kLayout{kHeadSize, kBits, kKeys};
    const unsigned own = threadIdx.x % kTeamThreads * 16;
#pragma unroll
    for (unsigned first = 0; first < kLayout.scales_byte(); first += kTeamThreads * 16) {
      const unsigned byte = first + own;
      if (byte >= kLayout.scales_byte()) break;
      const int row = byte / kLayout.row_bytes();
      // Whole periods of the swizzle are set apart, which leaves few addresses to compute.
      constexpr unsigned kPeriod = 8 * (kLayout.row_bytes() % 128 == 0 ? kLayout.row_bytes() : 128);
      const unsigned rest = first % kPeriod + own;
      std::byte* place = to + swizzled_byte(kLayout, rest / kLayout.row_bytes(), rest % kLayout.row_bytes()) +
                         first / kPeriod * kPeriod;
      if constexpr (kLayout.quantized()) {
        ptx::cp_async(place, from + own + first);  // Any code is harmless under a scale of zero.
      } else {
        ptx::cp_async(place, from + own + first, row < rows ? 16 : 0);
      }
    }
    if constexpr (kLayout.quantized()) {
      static_assert(kLayout.bytes() - kLayout.scales_byte() <= kTeamThreads * 16);
      if (own >= kLayout.bytes() - kLayout.scales_byte()) return;
      const int valid_bytes = own < kPageTokens * 4 ? max(min(4 * rows - static_cast<int>(own), 16), 0) : 16;
      ptx::cp_async(to + kLayout.scales_byte() + own, from + kLayout.scales_byte() + own, valid_bytes);
    }
  }

  const AttentionArguments& arguments_;
  PageRun run_;
  std::byte* buffers_;
  const std::int32_t* table_;
  int requested_;  ///< The page of the run whose copies come next.
  int place_;      ///< Its place in the cache, and that of the team's next page.
  int next_place_;
};

}  // namespace halfbyte::cuda
