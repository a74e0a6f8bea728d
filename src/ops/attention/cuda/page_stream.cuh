// Streams a run of cache pages through shared memory: keys, values, keys, values.
#pragma once

#include "device/cuda/numeric.cuh"
#include "device/cuda/ptx/cp_async.cuh"
#include "device/cuda/ptx/cp_async_bulk_prefetch.cuh"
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

  /// Asks L2 for each page whole, one turn before its copies. It pays in long runs that few blocks read.
  bool looks_ahead = false;
};

/// The whole block calls each method. There are buffers for `kPages` pages of keys and as many of values.
template <int kHeadSize, int kPages>
class PageStream {
 public:
  static HALFBYTE_HOST_DEVICE constexpr int key_bytes(const AttentionArguments& arguments) {
    return SharedPage{{kHeadSize, arguments.key_pages.bits, true}}.bytes();
  }
  static HALFBYTE_HOST_DEVICE constexpr int page_bytes(const AttentionArguments& arguments) {
    return key_bytes(arguments) + SharedPage{{kHeadSize, arguments.value_pages.bits}}.bytes();
  }
  static HALFBYTE_HOST_DEVICE constexpr int bytes(const AttentionArguments& arguments) {
    return kPages * page_bytes(arguments);
  }

  __device__ PageStream(const AttentionArguments& arguments, PageRun run, std::byte* buffers)
      : arguments_(arguments),
        run_(run),
        buffers_(buffers),
        table_(arguments.pages_of(run.sequence)),
        requested_(run.first_page) {
    page_ = look_up(requested_);
    next_page_ = look_up(requested_ + 1);
  }

  /// Fills all buffers but one.
  __device__ void start() {
#pragma unroll 1
    for (int i = 0; i < kPages; ++i) {
      if (i > 0) request_values();
      request_keys();
    }
  }

  // These alternate, for each page of the run. What one returns stays valid until the other is called.
  __device__ const std::byte* keys(int page) {
    wait();
    request_values();
    return buffer(page);
  }
  __device__ const std::byte* values(int page) {
    wait();
    request_keys();
    return buffer(page) + key_bytes(arguments_);
  }

 private:
  static __device__ void wait() {
    ptx::cp_async_wait_group<2 * kPages - 2>();
    __syncthreads();
  }

  __device__ int look_up(int page) const { return page < run_.end_page ? table_[page] : 0; }
  __device__ std::byte* buffer(unsigned page) const {
    return buffers_ + page % kPages * page_bytes(arguments_);
  }

  __device__ void request_keys() const {
    if (run_.looks_ahead && requested_ + 1 < run_.end_page) prefetch_next_page();
    request<true>(arguments_.key_pages, buffer(requested_));
  }

  __device__ void prefetch_next_page() const {
    if (threadIdx.x < 2) {
      const bool keys = threadIdx.x == 0;
      const PagedHeads pages = keys ? PagedHeads(arguments_.key_pages) : PagedHeads(arguments_.value_pages);
      ptx::cp_async_bulk_prefetch_l2(pages.at(next_page_, run_.kv_head),
                                     PageLayout{kHeadSize, pages.bits, keys}.bytes());
    }
    __syncwarp();
  }

  /// The table is read a page ahead, so that its latency is not in the way of the copies.
  __device__ void request_values() {
    request<false>(arguments_.value_pages, buffer(requested_) + key_bytes(arguments_));
    page_ = next_page_;
    next_page_ = look_up(++requested_ + 1);
  }

  template <bool kKeys>
  __device__ void request(const PagedHeads& pages, std::byte* to) const {
    if (requested_ < run_.end_page) {
      const std::byte* from = pages.at(page_, run_.kv_head);
      const int rows = run_.length - requested_ * kPageTokens;
      branch_on_bits(pages.bits, [&]<int kBits>() { copy<kBits, kKeys>(to, from, rows); });
    }
    ptx::cp_async_commit_group();
  }

  template <int kBits, bool kKeys>
  static __device__ void copy(std::byte* to, const std::byte* from, int rows) {
    constexpr PageLayout kLayout{kHeadSize, kBits, kKeys};
    constexpr SharedPage kShared{kLayout};
    const unsigned own = threadIdx.x % kAttentionThreads * 16;
#pragma unroll
    for (unsigned first = 0; first < kLayout.scales_byte(); first += kAttentionThreads * 16) {
      const unsigned byte = first + own;
      if (byte >= kLayout.scales_byte()) break;
      const int row = byte / kLayout.row_bytes();
      std::byte* place = to + byte + row * (kShared.row_pitch() - kLayout.row_bytes());
      if constexpr (kLayout.quantized()) {
        ptx::cp_async(place, from + byte);  // Any code is harmless under a scale of zero.
      } else {
        ptx::cp_async(place, from + byte, row < rows ? 16 : 0);
      }
    }
    if constexpr (kLayout.quantized()) {
      if (own >= kLayout.bytes() - kLayout.scales_byte()) return;
      const int valid_bytes = own < kPageTokens * 4 ? max(min(4 * rows - static_cast<int>(own), 16), 0) : 16;
      ptx::cp_async(to + kShared.scales_byte() + own, from + kLayout.scales_byte() + own, valid_bytes);
    }
  }

  const AttentionArguments& arguments_;
  PageRun run_;
  std::byte* buffers_;
  const std::int32_t* table_;
  int requested_;  ///< The page of the run whose copies come next.
  int page_;       ///< Its place in the cache, and that of the one after it.
  int next_page_;
};

}  // namespace halfbyte::cuda
