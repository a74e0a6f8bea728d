// Streams a run of cache pages through shared memory: keys, values, keys, values.
#pragma once

#include "cuda/attention/arguments.h"
#include "cuda/common/numeric.cuh"
#include "cuda/ptx/cp_async.cuh"

namespace halfbyte::cuda {

inline constexpr int kAttentionWarps = 4;
inline constexpr int kAttentionThreads = kAttentionWarps * kWarpThreads;

/// One head in shared memory, padded so that ldmatrix meets no bank conflicts.
template <class T, int kHeadSize>
struct alignas(16) SharedHead {
  T values[kHeadSize + 8];
};

struct PageRun {
  int sequence;
  int kv_head;
  int first_page;
  int end_page;
  int stored_tokens;  ///< Slots from here on read as zeros, since they may hold anything.
};

/// The whole block constructs it and calls `next`.
template <class T, int kHeadSize, int kSlots>
class PageStream {
 public:
  using Page = SharedHead<T, kHeadSize>[kPageTokens];

  __device__ PageStream(const AttentionArguments& arguments, PageRun run, Page* slots)
      : arguments_(arguments), run_(run), slots_(slots) {
#pragma unroll
    for (int i = 0; i < kSlots - 1; ++i) request(i);
  }

  /// The page stays valid until the next call.
  __device__ Page& next() {
    ptx::cp_async_wait_group<kSlots - 2>();
    __syncthreads();
    request(delivered_ + kSlots - 1);
    return slots_[delivered_++ % kSlots];
  }

 private:
  __device__ void request(unsigned index) const {
    const int page = run_.first_page + index / 2;
    if (page < run_.end_page) {
      const T* from = static_cast<const T*>(index % 2 == 0 ? arguments_.key_pages : arguments_.value_pages) +
                      arguments_.cache_offset(run_.sequence, run_.kv_head, page * kPageTokens) * kHeadSize;
      const int rows = run_.stored_tokens - page * kPageTokens;
#pragma unroll
      for (int first = 0; first < kPageTokens * kHeadSize; first += kAttentionThreads * 8) {
        const unsigned element = first + threadIdx.x % kAttentionThreads * 8;
        const int row = element / kHeadSize;
        ptx::cp_async(&slots_[index % kSlots][row].values[element % kHeadSize], from + element,
                      row < rows ? 16 : 0);
      }
    }
    ptx::cp_async_commit_group();
  }

  const AttentionArguments& arguments_;
  PageRun run_;
  Page* slots_;
  unsigned delivered_ = 0;
};

}  // namespace halfbyte::cuda
