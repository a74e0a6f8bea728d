// Attention for one new token in each sequence, with the rotation and the append folded in.
//
// The query heads that share a key head are the tensor core's rows. Each warp of a block takes a quarter of
// every page. If that makes too few blocks, the pages are split between several, and a second kernel merges
// their results in a fixed order.
#include <algorithm>

#include "cuda/attention/rotary.cuh"
#include "cuda/attention/running_attention.cuh"
#include "cuda/ptx/griddepcontrol.cuh"

namespace halfbyte::cuda {
namespace {

constexpr int kMaxSplits = kWarpThreads;
constexpr int kWarpKeys = kPageTokens / kAttentionWarps;

struct DecodeArguments : AttentionArguments {
  int splits;
  float* split_outputs;  ///< [sequences, query_heads, splits, head size]
  float*
      split_weights;  ///< [sequences, query_heads, splits]: the base-2 logarithm of each one's total weight.
};

template <class T, int kHeadSize>
struct DecodeShared {
  static constexpr int kSlots = kHeadSize > 128 ? 2 : 4;
  using Stream = PageStream<T, kHeadSize, kSlots>;

  union {
    typename Stream::Page pages[kSlots];
    float warp_outputs[kAttentionWarps][kQueryRows][kHeadSize + 8];
  };
  SharedHead<T, kHeadSize> queries[kQueryRows];
  float warp_maxima[kAttentionWarps][kQueryRows];
  float warp_totals[kAttentionWarps][kQueryRows];
};

/// The grid is (splits, key heads * blocks of 16 query heads, sequences).
template <class T, int kHeadSize>
class DecodeBlock {
 public:
  using Shared = DecodeShared<T, kHeadSize>;

  __device__ DecodeBlock(const DecodeArguments& arguments, Shared& shared)
      : arguments_(arguments),
        shared_(shared),
        warp_(warp_index()),
        sequence_(blockIdx.z),
        kv_head_(blockIdx.y % arguments.kv_heads) {
    const int first_in_group = blockIdx.y / arguments.kv_heads * kQueryRows;
    first_head_ = kv_head_ * arguments.group() + first_in_group;
    rows_ = min(arguments.group() - first_in_group, kQueryRows);
  }

  __device__ void run() {
    // Requested before the length is known, so that the latencies overlap.
    Slice queries[kQueryRows / kAttentionWarps];
#pragma unroll
    for (int i = 0; i < kQueryRows / kAttentionWarps; ++i) {
      if (query_row(i) < rows_) queries[i].load(new_head(first_head_ + query_row(i)));
    }
    Slice key;
    Slice value;
    key.load(new_head(arguments_.query_heads + kv_head_));
    value.load(new_head(arguments_.query_heads + arguments_.kv_heads + kv_head_));

    const int position = arguments_.lengths[sequence_] - 1;
    const int pages = position / kPageTokens + 1;
    const PageRun run{sequence_, kv_head_, split_start(pages, blockIdx.x), split_start(pages, blockIdx.x + 1),
                      position};
    typename Shared::Stream stream(arguments_, run, shared_.pages);

    const Rotation<T, kHeadSize> rotation(arguments_.rope_frequencies, position);
#pragma unroll
    for (int i = 0; i < kQueryRows / kAttentionWarps; ++i) {
      if (query_row(i) < rows_)
        rotation.apply(queries[i], arguments_.query_norm_weight, arguments_.norm_epsilon);
      queries[i].store(shared_.queries[query_row(i)].values);
    }
    // The warp that reads the new token's slot writes it: to the cache, and over the zeros that the stream
    // gives.
    const bool appends = run.end_page == pages && position % kPageTokens / kWarpKeys == warp_;
    if (appends) append(rotation, key, value, position);

    RunningAttention<T, kHeadSize, kWarpKeys> attention;
    for (int page = run.first_page; page < run.end_page; ++page) {
      const auto own_rows = [&](Slice& fresh) {
        auto& rows = stream.next();
        if (appends && page == pages - 1) fresh.store(rows[position % kPageTokens].values);
        __syncwarp();
        return rows + warp_ * kWarpKeys;
      };
      const int visible = position + 1 - page * kPageTokens - warp_ * kWarpKeys;
      attention.add_keys(shared_.queries, own_rows(key), {visible, visible}, arguments_.log2_scale);
      attention.add_values(own_rows(value));
    }
    publish(attention);
    merge_warps();
  }

 private:
  using Slice = HeadSlice<T, kHeadSize>;

  __device__ int query_row(int i) const { return i * kAttentionWarps + warp_; }
  __device__ int split_start(int pages, int split) const { return split * pages / arguments_.splits; }
  __device__ const T* new_head(int head) const {
    return static_cast<const T*>(arguments_.qkv) + arguments_.qkv_offset(sequence_, head) * kHeadSize;
  }

  __device__ void append(const Rotation<T, kHeadSize>& rotation, Slice& key, Slice& value,
                         int position) const {
    rotation.apply(key, arguments_.key_norm_weight, arguments_.norm_epsilon);
    if (blockIdx.y >= arguments_.kv_heads) return;
    const std::int64_t slot = arguments_.cache_offset(sequence_, kv_head_, position) * kHeadSize;
    key.store(static_cast<T*>(arguments_.key_pages) + slot);
    value.store(static_cast<T*>(arguments_.value_pages) + slot);
  }

  __device__ void publish(const RunningAttention<T, kHeadSize, kWarpKeys>& attention) const {
    __syncthreads();  // The outputs take the pages' place.
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float total = attention.total_weight(i);
      const int row = lane_index() / 4 + 8 * i;
      if (row >= rows_) continue;
      if (lane_index() % 4 == 0) {
        shared_.warp_maxima[warp_][row] = attention.maximum(i);
        shared_.warp_totals[warp_][row] = total;
      }
      attention.for_each_pair(i, [&](int channel, float2 pair) {
        *reinterpret_cast<float2*>(&shared_.warp_outputs[warp_][row][channel]) = pair;
      });
    }
    __syncthreads();
  }

  __device__ void merge_warps() const {
    for (int row = warp_; row < rows_; row += kAttentionWarps) {
      float maximum = kNoScore;
#pragma unroll
      for (const auto& maxima : shared_.warp_maxima) maximum = fmaxf(maximum, maxima[row]);
      float shares[kAttentionWarps];
      float total = 0;
#pragma unroll
      for (int warp = 0; warp < kAttentionWarps; ++warp) {
        shares[warp] = ptx::ex2(shared_.warp_maxima[warp][row] - maximum);
        total += shares[warp] * shared_.warp_totals[warp][row];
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
          sum += shares[warp] * shared_.warp_outputs[warp][row][channel];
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
  Shared& shared_;
  int warp_;
  int sequence_;
  int kv_head_;
  int first_head_;
  int rows_;
};

template <class T, int kHeadSize>
__global__ void __launch_bounds__(kAttentionThreads)
    decode_kernel(const __grid_constant__ DecodeArguments arguments) {
  extern __shared__ uint4 memory[];
  ptx::griddepcontrol_launch_dependents();
  DecodeBlock<T, kHeadSize> block(arguments, *reinterpret_cast<DecodeShared<T, kHeadSize>*>(memory));
  ptx::griddepcontrol_wait();
  block.run();
}

/// One block takes one head of one sequence, and one thread one channel.
template <class T>
__global__ void merge_splits_kernel(const __grid_constant__ DecodeArguments arguments) {
  ptx::griddepcontrol_launch_dependents();
  ptx::griddepcontrol_wait();
  const std::int64_t first_slot = std::int64_t{blockIdx.x} * arguments.splits;
  float outputs[kMaxSplits];
#pragma unroll
  for (int split = 0; split < kMaxSplits; ++split) {
    outputs[split] = split < arguments.splits
                         ? arguments.split_outputs[(first_slot + split) * blockDim.x + threadIdx.x]
                         : 0;
  }
  const float log_weight =
      lane_index() < arguments.splits ? arguments.split_weights[first_slot + lane_index()] : -INFINITY;
  const float weight = ptx::ex2(log_weight - warp_max(log_weight));
  float sum = 0;
#pragma unroll
  for (int split = 0; split < kMaxSplits; ++split)
    sum += __shfl_sync(kAllLanes, weight, split) * outputs[split];
  static_cast<T*>(arguments.out)[std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x] =
      T(sum / warp_sum(weight));
}

/// Splitting stops at this many blocks.
int most_blocks(Device device) { return 2 * gpu_info(device).multiprocessors; }

}  // namespace

std::size_t attention_workspace_bytes(Device device, int query_heads, int head_size, int sequences) {
  const std::size_t slots = std::min(std::int64_t{kMaxSplits} * sequences, std::int64_t{most_blocks(device)});
  return slots * query_heads * (head_size + 1) * sizeof(float);
}

void decode_attention(const AttentionCall& call) {
  const AttentionArguments shared_arguments(call);
  const Queue queue{call.qkv.device, call.stream};
  const int sequences = shared_arguments.sequences;
  const int head_blocks = call.kv_heads * ceil_div(shared_arguments.group(), kQueryRows);
  // A small batch takes one block of each multiprocessor, so that the next layer can fetch weights beside it.
  const int spread = most_blocks(queue.device) / (sequences * head_blocks);
  const int splits = std::clamp(spread >= 8 ? spread / 2 : spread, 1,
                                std::min(kMaxSplits, shared_arguments.page_table_width));

  auto* split_outputs = static_cast<float*>(call.workspace.data);
  const std::int64_t slots = splits > 1 ? std::int64_t{sequences} * call.query_heads * splits : 0;
  const DecodeArguments arguments{shared_arguments, splits, split_outputs,
                                  split_outputs + slots * call.head_size};
  with_type(call.qkv.dtype, [&]<class T>() {
    with_head_size(call.head_size, [&]<int kHeadSize>() {
      launch<decode_kernel<T, kHeadSize>>(
          queue,
          {dim3(splits, head_blocks, sequences), kAttentionThreads, sizeof(DecodeShared<T, kHeadSize>)},
          arguments);
    });
    if (splits > 1)
      launch<merge_splits_kernel<T>>(queue, {dim3(sequences * call.query_heads), call.head_size}, arguments);
  });
}

}  // namespace halfbyte::cuda
