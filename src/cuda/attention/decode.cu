// Attention for one new token in each sequence, with the rotation and the append folded in.
//
// The query heads that share a key head are the tensor core's rows. Each warp of a block takes a quarter of
// every page. If that makes too few blocks, the pages are split between several, and a second kernel merges
// their results in a fixed order.
#include <algorithm>

#include "cuda/attention/page_stream.cuh"
#include "cuda/attention/page_writer.cuh"
#include "cuda/attention/running_attention.cuh"
#include "cuda/attention/splits.h"
#include "cuda/ptx/griddepcontrol.cuh"

namespace halfbyte::cuda {
namespace {

constexpr int kWarpKeys = kPageTokens / kAttentionWarps;

struct DecodeArguments : AttentionArguments {
  int splits;
  float* split_outputs;  ///< [sequences, query_heads, splits, head size]
  float*
      split_weights;  ///< [sequences, query_heads, splits]: the base-2 logarithm of each one's total weight.
};

/// The grid is (splits, key heads * blocks of 16 query heads, sequences).
template <class T, int kHeadSize>
class DecodeBlock {
 public:
  static constexpr int kBufferedPages = kHeadSize > 128 ? 1 : 2;
  using Stream = PageStream<kHeadSize, kBufferedPages>;
  using Queries = QueryRows<T, kHeadSize>;

  /// The queries, then the pages, whose place the warps' results take at the end.
  static constexpr int shared_bytes(const AttentionArguments& arguments) {
    const int results = std::min(arguments.group(), kQueryRows) * kAttentionWarps * sizeof(WarpResult);
    return Queries::bytes(arguments) + std::max(Stream::bytes(arguments), results);
  }

  __device__ DecodeBlock(const DecodeArguments& arguments, std::byte* shared)
      : arguments_(arguments),
        queries_(arguments, shared),
        buffers_(shared + Queries::bytes(arguments)),
        warp_(warp_index()),
        sequence_(blockIdx.z),
        kv_head_(blockIdx.y % arguments.kv_heads) {
    const int first_in_group = blockIdx.y / arguments.kv_heads * kQueryRows;
    first_head_ = kv_head_ * arguments.group() + first_in_group;
    rows_ = min(arguments.group() - first_in_group, kQueryRows);
    for (int row = rows_ + warp_; row < kQueryRows; row += kAttentionWarps) queries_.clear(row);
  }

  __device__ void run() {
    // Requested before the length is known, so that the latencies overlap.
    const Rotary<kHeadSize> rotary(arguments_.rope_frequencies);
    Slice query = load_query(min(warp_, rows_ - 1));

    const int length = arguments_.lengths[sequence_];
    const int pages = ceil_div(length, kPageTokens);
    const PageRun run{sequence_, kv_head_, split_start(pages, arguments_.splits, blockIdx.x),
                      split_start(pages, arguments_.splits, blockIdx.x + 1), length};
    Stream stream(arguments_, run, buffers_);

    // The new token is appended to the cache and read back with its page. The copies of a long run start
    // first.
    const bool appends = arguments_.keys.data != nullptr && run.end_page == pages;
    const bool starts_early = !appends || run.end_page - run.first_page > kBufferedPages;
    for (int turn = 0; turn < 2; ++turn) {
      if (starts_early == (turn == 0)) stream.start();
      if (appends && turn == 0) append(rotary, length - 1);
    }
#pragma unroll 1
    for (int row = warp_; row < rows_; row += kAttentionWarps) {
      if (row > warp_) query = load_query(row);
      queries_.set(arguments_, row, query, rotary, length - 1);
    }

    RunningAttention<T, kHeadSize, kWarpKeys> attention(arguments_, queries_, warp_ * kWarpKeys);
    for (int page = run.first_page; page < run.end_page; ++page) {
      attention.add_keys(stream.keys(page), page, {length, length});
      attention.add_values(stream.values(page));
    }
    publish(attention);
    merge_warps();
  }

 private:
  using Slice = HeadSlice<kHeadSize>;

  /// One warp's part of one row.
  struct alignas(8) WarpResult {
    float outputs[kHeadSize];
    float maximum;
    float total;
  };

  __device__ WarpResult& result(int row, int warp) const {
    return reinterpret_cast<WarpResult*>(buffers_)[row * kAttentionWarps + warp];
  }

  __device__ Slice load_query(int row) const {
    return Slice::load(arguments_.queries.at<T, kHeadSize>(sequence_, first_head_ + row));
  }

  /// With more than 16 query heads to a key head, several blocks store the same bytes.
  __device__ void append(const Rotary<kHeadSize>& rotary, int position) const {
    const PageWriter<T, kHeadSize> writer(arguments_, rotary,
                                          {sequence_, sequence_, kv_head_, position, position});
    if (warp_ == 0) writer.write_key();
    if (warp_ == 1) writer.write_value();
    __syncthreads();
  }

  __device__ void publish(const RunningAttention<T, kHeadSize, kWarpKeys>& attention) const {
    __syncthreads();  // The outputs take the pages' place.
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float total = attention.total_weight(i);
      const int row = lane_index() / 4 + 8 * i;
      if (row >= rows_) continue;
      if (lane_index() % 4 == 0) {
        result(row, warp_).maximum = attention.maximum(i);
        result(row, warp_).total = total;
      }
      attention.for_each_pair(i, [&](int channel, float2 pair) {
        *reinterpret_cast<float2*>(&result(row, warp_).outputs[channel]) = pair;
      });
    }
    __syncthreads();
  }

  __device__ void merge_warps() const {
    for (int row = warp_; row < rows_; row += kAttentionWarps) {
      float maximum = kNoScore;
#pragma unroll
      for (int warp = 0; warp < kAttentionWarps; ++warp) maximum = fmaxf(maximum, result(row, warp).maximum);
      float shares[kAttentionWarps];
      float total = 0;
#pragma unroll
      for (int warp = 0; warp < kAttentionWarps; ++warp) {
        shares[warp] = ptx::ex2(result(row, warp).maximum - maximum);
        total += shares[warp] * result(row, warp).total;
      }
      const float inverse = total == 0 ? 0 : 1 / total;  // A split may have no pages.

      const std::int64_t slot =
          (std::int64_t{sequence_} * arguments_.query_heads + first_head_ + row) * arguments_.splits +
          blockIdx.x;
#pragma unroll
      for (int channel = lane_index(); channel < kHeadSize; channel += kWarpThreads) {
        float sum = 0;
#pragma unroll
        for (int warp = 0; warp < kAttentionWarps; ++warp)
          sum += shares[warp] * result(row, warp).outputs[channel];
        if (arguments_.splits == 1) {
          static_cast<T*>(arguments_.out)[slot * kHeadSize + channel] = T(sum * inverse);
        } else {
          arguments_.split_outputs[slot * kHeadSize + channel] = sum * inverse;
        }
      }
      if (arguments_.splits > 1 && lane_index() == 0)
        arguments_.split_weights[slot] = maximum + __log2f(total);
    }
  }

  const DecodeArguments& arguments_;
  Queries queries_;
  std::byte* buffers_;
  int warp_;
  int sequence_;
  int kv_head_;
  int first_head_;
  int rows_;
};

template <class T, int kHeadSize>
__global__ void __launch_bounds__(kAttentionThreads, kHeadSize <= 128 ? 4 : 2)
    decode_kernel(const __grid_constant__ DecodeArguments arguments) {
  extern __shared__ __align__(16) std::byte shared[];
  ptx::griddepcontrol_launch_dependents();
  DecodeBlock<T, kHeadSize> block(arguments, ptx::computed_once(shared));
  ptx::griddepcontrol_wait();
  block.run();
}

/// One block takes one head of one sequence, and one thread one channel.
template <class T>
__global__ void merge_splits_kernel(const __grid_constant__ DecodeArguments arguments) {
  ptx::griddepcontrol_launch_dependents();
  ptx::griddepcontrol_wait();
  const std::int64_t first_slot = std::int64_t{blockIdx.x} * arguments.splits;
  const float* first_output = arguments.split_outputs + first_slot * blockDim.x + threadIdx.x;
  float outputs[kMaxSplits];
#pragma unroll
  for (int split = 0; split < kMaxSplits; ++split)
    outputs[split] = split < arguments.splits ? first_output[split * blockDim.x] : 0;

  float weights[kMaxSplits / kWarpThreads];
  float largest = -INFINITY;
#pragma unroll
  for (int i = 0; i < kMaxSplits / kWarpThreads; ++i) {
    const int split = i * kWarpThreads + lane_index();
    weights[i] = split < arguments.splits ? arguments.split_weights[first_slot + split] : -INFINITY;
    largest = fmaxf(largest, weights[i]);
  }
  largest = warp_max(largest);
  float total = 0;
#pragma unroll
  for (float& weight : weights) total += weight = ptx::ex2(weight - largest);
  float sum = 0;
#pragma unroll
  for (int split = 0; split < kMaxSplits; ++split) {
    sum += __shfl_sync(kAllLanes, weights[split / kWarpThreads], split % kWarpThreads) * outputs[split];
  }
  static_cast<T*>(arguments.out)[std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x] =
      T(sum / warp_sum(total));
}

}  // namespace

std::size_t attention_workspace_bytes(Device device, int query_heads, int head_size, int sequences) {
  return most_split_results(sequences, gpu_info(device).multiprocessors) * query_heads * (head_size + 1) *
         sizeof(float);
}

void decode_attention(const AttentionLaunch& call, Workspace workspace) {
  const AttentionArguments& common = call.arguments;
  const int head_blocks = common.kv_heads * ceil_div(common.group(), kQueryRows);
  const bool compact = common.key_pages.bits < 16 && common.value_pages.bits < 16 && call.head_size <= 128;
  const int splits = choose_splits(common.sequences * head_blocks, common.page_table_width, compact,
                                   gpu_info(call.queue.device).multiprocessors);

  auto* split_outputs = static_cast<float*>(workspace.data);
  const std::int64_t heads = std::int64_t{common.sequences} * common.query_heads;
  const DecodeArguments arguments{common, splits, split_outputs,
                                  split_outputs + (splits > 1 ? heads * splits * call.head_size : 0)};
  with_type(call.dtype, [&]<class T>() {
    with_head_size(call.head_size, [&]<int kHeadSize>() {
      const Grid grid{dim3(splits, head_blocks, common.sequences), kAttentionThreads,
                      DecodeBlock<T, kHeadSize>::shared_bytes(common)};
      launch<decode_kernel<T, kHeadSize>>(call.queue, grid, arguments);
    });
    if (splits > 1) launch<merge_splits_kernel<T>>(call.queue, {dim3(heads), call.head_size}, arguments);
  });
}

}  // namespace halfbyte::cuda
