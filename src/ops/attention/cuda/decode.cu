// Attention for one new token in each sequence, with the rotation and the append folded in.
//
// The query heads that share a key head are the tensor core's rows. Each warp of a block takes a quarter of
// every page. If that makes too few blocks, the pages are split between several, and a second kernel merges
// their results in a fixed order.
#include <algorithm>

#include "device/cuda/ptx/griddepcontrol.cuh"
#include "device/cuda/ptx/ld.cuh"
#include "ops/attention/cuda/page_stream.cuh"
#include "ops/attention/cuda/page_writer.cuh"
#include "ops/attention/cuda/running_attention.cuh"
#include "ops/attention/cuda/splits.h"

namespace halfbyte::cuda {
namespace {

struct DecodeArguments : AttentionArguments {
  SplitResults results;
  const AttentionTask* tasks;

  /// The grid is (1, head blocks, tasks), or without a list (splits, head blocks, sequences).
  __device__ AttentionTask task() const {
    const auto z = static_cast<int>(blockIdx.z);
    if (tasks != nullptr) return tasks[z];
    return {z, static_cast<int>(blockIdx.x), results.splits, z * results.splits};
  }
};

/// `kBits` is the width of both keys and values, or 0 if they differ.
template <class T, int kHeadSize, int kBits>
class DecodeBlock {
 public:
  static constexpr int kBufferedPages = kHeadSize > 128 ? 1 : kBits == 4 ? 3 : 2;
  static constexpr int kKeyParts = kAttentionWarps / channel_parts(kHeadSize);
  static constexpr int kWarpKeys = kPageTokens / kKeyParts;
  using Stream = PageStream<kHeadSize, kBufferedPages>;
  using Queries = QueryRows<T, kHeadSize>;

  /// The queries, then the pages, whose place the warps' results take at the end.
  static constexpr int shared_bytes(const AttentionArguments& arguments) {
    const int results = std::min(arguments.group(), kQueryRows) * kKeyParts * sizeof(WarpResult);
    return Queries::bytes(arguments) + std::max(Stream::bytes(arguments), results);
  }

  __device__ DecodeBlock(const DecodeArguments& arguments, std::byte* shared)
      : arguments_(arguments),
        queries_(arguments, shared),
        buffers_(shared + Queries::bytes(arguments)),
        warp_(warp_index()),
        task_(arguments.task()),
        kv_head_(blockIdx.y % arguments.kv_heads) {
    const int first_in_group = blockIdx.y / arguments.kv_heads * kQueryRows;
    first_head_ = kv_head_ * arguments.group() + first_in_group;
    rows_ = min(arguments.group() - first_in_group, kQueryRows);
    for (int row = rows_ + warp_; row < kQueryRows; row += kAttentionWarps) queries_.clear(row);
  }

  /// Asks L2 for the block's first pages, before the wait for the previous kernel. What it reads may be out
  /// of date then, so it is only kept within bounds: a wrong guess costs time, nothing more.
  __device__ void prefetch() const {
    constexpr int kBytes = 32 * 1024;
    const PageLayout keys{kHeadSize, arguments_.key_pages.bits, true};
    const PageLayout values{kHeadSize, arguments_.value_pages.bits};
    const auto length = static_cast<unsigned>(ptx::ld_relaxed(arguments_.lengths + task_.sequence) - 1);
    const PageRun run = run_of(min(length, arguments_.page_table_width * kPageTokens - 1U) + 1);
    const auto ask = [&](int page) {
      const auto place =
          min(static_cast<unsigned>(ptx::ld_relaxed(arguments_.pages_of(task_.sequence) + page)),
              arguments_.cache_pages - 1U);
      for (int byte = lane_index() * 128; byte < keys.bytes(); byte += kWarpThreads * 128)
        ptx::prefetch_l2(arguments_.key_pages.at(place, kv_head_) + byte);
      for (int byte = lane_index() * 128; byte < values.bytes(); byte += kWarpThreads * 128)
        ptx::prefetch_l2(arguments_.value_pages.at(place, kv_head_) + byte);
    };
    if (run.first_page + warp_ < run.end_page && warp_ * (keys.bytes() + values.bytes()) < kBytes)
      ask(run.first_page + warp_);

    // A layer's own constants have left L2 since the last step.
    const float* weights = warp_ == 0 ? arguments_.queries.norm_weight : arguments_.keys.norm_weight;
    if (warp_ < 2 && weights != nullptr && lane_index() * 16 < kHeadSize)
      ptx::prefetch_l2(weights + lane_index() * 16);
    if (warp_ == 2 && arguments_.sinks != nullptr) ptx::prefetch_l2(arguments_.sinks + first_head_);
    if (warp_ == 3 && lane_index() * 8 < arguments_.keys.turned_pairs)
      ptx::prefetch_l2(arguments_.rope_frequencies + lane_index() * 8);
  }

  __device__ void run() {
    // Requested before the length is known, so that the latencies overlap.
    const Rotary<kHeadSize> rotary(arguments_, task_.sequence);
    Fragment query = load_query(min(warp_, rows_ - 1));
    const bool has_new_token = arguments_.keys.data != nullptr;
    const NewHeads own_part = warp_ == 0 ? NewHeads(arguments_.keys) : NewHeads(arguments_.values);
    const Fragment new_part = has_new_token && warp_ < 2
                                  ? Fragment::template load<T>(own_part, task_.sequence, kv_head_)
                                  : Fragment{};

    const int length = arguments_.lengths[task_.sequence];
    const PageRun run = run_of(length);
    Stream stream(arguments_, run, buffers_);

    // The new token is stored, then read back with its page. The copies of a long run start before that.
    const bool appends = has_new_token && task_.part + 1 == task_.parts;
    const bool starts_early = !appends || run.end_page - run.first_page > kBufferedPages;
    for (int turn = 0; turn < 2; ++turn) {
      if (starts_early == (turn == 0)) stream.start();
      if (appends && turn == 0) append(new_part, rotary, length - 1);
    }
#pragma unroll 1
    for (int row = warp_; row < rows_; row += kAttentionWarps) {
      if (row > warp_) query = load_query(row);
      query.normalize(arguments_.queries, arguments_.norm_epsilon);
      query.turn(rotary.query_turns(arguments_, length - 1));
      queries_.set(arguments_, row, query);
    }

    RunningAttention<T, kHeadSize, kWarpKeys> attention(arguments_, queries_, warp_ % kKeyParts * kWarpKeys,
                                                        warp_ / kKeyParts);
    for (int page = run.first_page; page < run.end_page; ++page) {
      attention.add_keys(stream.keys(page), page, {length, length});
      attention.add_values(stream.values(page));
    }
    ptx::griddepcontrol_launch_dependents();
    publish(attention);
    merge_warps();
  }

 private:
  using Fragment = HeadFragment<kHeadSize>;

  /// What one part of each page's keys gives one row.
  struct alignas(8) WarpResult {
    float outputs[kHeadSize];
    float maximum;
    float total;
  };

  __device__ WarpResult& result(int row, unsigned warp) const {
    return reinterpret_cast<WarpResult*>(buffers_)[row * kKeyParts + warp % kKeyParts];
  }

  __device__ PageRun run_of(int length) const {
    const int first = first_seen_page(length - 1, arguments_.window);
    const int pages = ceil_div(length, kPageTokens) - first;
    return {task_.sequence,
            kv_head_,
            first + split_start(pages, task_.parts, task_.part),
            first + split_start(pages, task_.parts, task_.part + 1),
            length,
            task_.parts == 1};
  }

  __device__ Fragment load_query(int row) const {
    return Fragment::template load<T>(arguments_.queries, task_.sequence, first_head_ + row);
  }

  /// With more than 16 query heads to a key head, several blocks store the same bytes.
  __device__ void append(const Fragment& part, const Rotary<kHeadSize>& rotary, int position) const {
    const PageWriter<T, kHeadSize> writer(arguments_, rotary,
                                          {task_.sequence, task_.sequence, kv_head_, position, position});
    if (warp_ == 0) writer.write_key(part);
    if (warp_ == 1) writer.write_value(part);
    __syncthreads();
  }

  __device__ void publish(const RunningAttention<T, kHeadSize, kWarpKeys>& attention) const {
    __syncthreads();  // The outputs take the pages' place.
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float total = attention.total_weight(i);
      const int row = lane_index() / 4 + 8 * i;
      if (row >= rows_) continue;
      if (lane_index() % 4 == 0 && warp_ < kKeyParts) {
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
      const int head = first_head_ + row;
      const float sink = task_.part == 0 ? sink_of(arguments_, head) : -INFINITY;
      float maximum = fmaxf(kNoScore, sink);
#pragma unroll
      for (int warp = 0; warp < kKeyParts; ++warp) maximum = fmaxf(maximum, result(row, warp).maximum);
      float shares[kKeyParts];
      float total = ptx::ex2(sink - maximum);
#pragma unroll
      for (int warp = 0; warp < kKeyParts; ++warp) {
        shares[warp] = ptx::ex2(result(row, warp).maximum - maximum);
        total += shares[warp] * result(row, warp).total;
      }
      const float inverse = total == 0 ? 0 : 1 / total;  // A split may have no pages.

      const std::int64_t slot =
          task_.parts == 1 ? std::int64_t{task_.sequence} * arguments_.query_heads + head
                           : task_.first_result * arguments_.query_heads + head * task_.parts + task_.part;
#pragma unroll
      for (int channel = 2 * lane_index(); channel < kHeadSize; channel += 2 * kWarpThreads) {
        float2 sum{};
#pragma unroll
        for (int warp = 0; warp < kKeyParts; ++warp) {
          const float2 part = *reinterpret_cast<const float2*>(&result(row, warp).outputs[channel]);
          sum = make_float2(sum.x + shares[warp] * part.x, sum.y + shares[warp] * part.y);
        }
        sum = make_float2(sum.x * inverse, sum.y * inverse);
        if (task_.parts == 1) {
          *reinterpret_cast<std::uint32_t*>(static_cast<T*>(arguments_.out) + slot * kHeadSize + channel) =
              gated_pair<T>(sum, arguments_.gates, task_.sequence, head, channel);
        } else {
          *reinterpret_cast<float2*>(arguments_.results.outputs + slot * kHeadSize + channel) = sum;
        }
      }
      if (task_.parts > 1 && lane_index() == 0)
        arguments_.results.log_weights[slot] = maximum + __log2f(total);
    }
  }

  const DecodeArguments& arguments_;
  Queries queries_;
  std::byte* buffers_;
  int warp_;
  AttentionTask task_;
  int kv_head_;
  int first_head_;
  int rows_;
};

template <class T, int kHeadSize, int kBits>
__global__ void __launch_bounds__(kAttentionThreads, kHeadSize <= 128 ? kCompactBlocksPerSm : 2)
    decode_kernel(DecodeArguments arguments) {
  extern __shared__ __align__(16) std::byte shared[];
  // The same values, but known to the compiler, which then drops the other widths' code.
  if constexpr (kBits != 0) arguments.key_pages.bits = arguments.value_pages.bits = kBits;
  // A merge is tiny and can wait beside this kernel. Any other successor would take its blocks' room.
  if (arguments.results.splits > 1) ptx::griddepcontrol_launch_dependents();
  DecodeBlock<T, kHeadSize, kBits> block(arguments, ptx::computed_once(shared));
  block.prefetch();
  ptx::griddepcontrol_wait();
  block.run();
}

template <class T, int kHeadSize, int kBits>
void launch_decode(const Queue& queue, dim3 blocks, const DecodeArguments& arguments) {
  launch<decode_kernel<T, kHeadSize, kBits>>(
      queue, {blocks, kAttentionThreads, DecodeBlock<T, kHeadSize, kBits>::shared_bytes(arguments)},
      arguments);
}

}  // namespace

std::size_t attention_workspace_bytes(Device device, int query_heads, int head_size, int sequences) {
  return most_split_results(sequences, gpu_info(device).multiprocessors) * query_heads * (head_size + 1) *
         sizeof(float);
}

void decode_attention(const AttentionLaunch& call, Workspace workspace) {
  const AttentionArguments& common = call.arguments;
  const int multiprocessors = gpu_info(call.queue.device).multiprocessors;
  const int head_blocks = decode_head_blocks(common.query_heads, common.kv_heads);
  const AttentionPlan& plan = call.plan;
  int splits = std::min(plan.decode_tasks - plan.decode_sequences + 1, kMaxSplits);
  dim3 blocks(1, head_blocks, plan.decode_tasks);
  TaskList merges{call.tasks + plan.decode_tasks, plan.merge_tasks};
  if (call.tasks == nullptr) {
    const int bits = occupancy_bits(call.head_size, std::max(common.key_pages.bits, common.value_pages.bits));
    splits = choose_splits(common.sequences * head_blocks,
                           most_seen_pages(common.page_table_width, common.window), bits, multiprocessors);
    blocks = dim3(splits, head_blocks, common.sequences);
    merges = {nullptr, common.sequences};
  }

  auto* outputs = static_cast<float*>(workspace.data);
  const std::int64_t results = most_split_results(common.sequences, multiprocessors) * common.query_heads;
  const DecodeArguments arguments{common, {splits, outputs, outputs + results * call.head_size}, call.tasks};
  with_type(call.dtype, [&]<class T>() {
    with_head_size(call.head_size, [&]<int kHeadSize>() {
      // The largest heads are rare, and not worth a kernel for each width.
      if constexpr (kHeadSize <= 256) {
        if (common.key_pages.bits == common.value_pages.bits) {
          return with_bits(common.key_pages.bits, [&]<int kBits>() {
            launch_decode<T, kHeadSize, kBits>(call.queue, blocks, arguments);
          });
        }
      }
      launch_decode<T, kHeadSize, 0>(call.queue, blocks, arguments);
    });
  });
  if (splits > 1) merge_splits(call, arguments.results, merges);
}

}  // namespace halfbyte::cuda
