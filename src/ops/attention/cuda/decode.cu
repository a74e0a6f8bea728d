// Attention for one new token in each sequence, with the rotation and the append folded in.
//
// The query heads that share a key head are the tensor core's rows. A warp takes 4 KiB of keys at a time,
// which is a quarter of a 16-bit page or a whole 4-bit one. If that makes too few blocks, a sequence's pages
// are split between several. A cluster of them merges their results in a fixed order, or else a second kernel
// does.
#include <algorithm>

#include "device/cuda/occupancy.h"
#include "device/cuda/ptx/cp_async_bulk_prefetch.cuh"
#include "device/cuda/ptx/griddepcontrol.cuh"
#include "device/cuda/ptx/ld.cuh"
#include "ops/attention/cuda/cluster_merge.cuh"
#include "ops/attention/cuda/page_stream.cuh"
#include "ops/attention/cuda/page_writer.cuh"
#include "ops/attention/cuda/running_attention.cuh"
#include "ops/attention/cuda/splits.h"

namespace halfbyte::cuda {
namespace {

struct DecodeArguments : AttentionArguments {
  SplitResults results;
  const AttentionTask* tasks;
  bool clustered;  ///< The splits of a sequence are one cluster.
  bool settled;    ///< As `AttentionCall::settled_cache`.

  /// The grid is (1, head blocks, tasks), or without a list (splits, head blocks, sequences).
  __device__ AttentionTask task() const {
    const auto z = static_cast<int>(blockIdx.z);
    if (tasks != nullptr) return tasks[z];
    return {z, static_cast<int>(blockIdx.x), results.splits, z * results.splits};
  }
};

/// `kBits` is the width of both keys and values, or 0 if they differ. A block has at most `kRows` query
/// heads.
template <class T, int kHeadSize, int kBits, int kRows>
class DecodeBlock {
 public:
  static constexpr int kTeamWarps = kBits == 0 ? kAttentionWarps : kAttentionWarps * kBits / 16;
  static constexpr int kBufferedPages = kHeadSize <= 128 ? 2 : 1;
  static constexpr int kKeyParts = kAttentionWarps / channel_parts(kHeadSize);
  static constexpr int kPageParts = kTeamWarps / channel_parts(kHeadSize);
  static constexpr int kWarpKeys = kPageTokens / kPageParts;
  using Stream = PageStream<kHeadSize, kBufferedPages, kTeamWarps>;
  using Queries = QueryRows<T, kHeadSize>;
  using Merge = ClusterMerge<kHeadSize>;

  /// First come the pages, whose place the warps' results take at the end.
  static HALFBYTE_HOST_DEVICE constexpr int queries_byte(const AttentionArguments& arguments) {
    const int results = most_rows(arguments) * kKeyParts * sizeof(WarpResult);
    return std::max(Stream::bytes(arguments), results);
  }
  static HALFBYTE_HOST_DEVICE constexpr int own_bytes(const AttentionArguments& arguments) {
    return queries_byte(arguments) + Queries::bytes(arguments);
  }

  static constexpr int shared_bytes(const DecodeArguments& arguments) {
    return own_bytes(arguments) +
           (arguments.clustered ? Merge::bytes(most_rows(arguments), arguments.results.splits) : 0);
  }

  __device__ DecodeBlock(const DecodeArguments& arguments, std::byte* shared)
      : arguments_(arguments),
        queries_(arguments, shared + queries_byte(arguments)),
        buffers_(shared),
        warp_(warp_index()),
        task_(arguments.task()),
        merge_(shared + own_bytes(arguments), task_.part, task_.parts),
        kv_head_(blockIdx.y % arguments.kv_heads) {
    const int first_in_group = blockIdx.y / arguments.kv_heads * kQueryRows;
    first_head_ = kv_head_ * arguments.group() + first_in_group;
    rows_ = min(arguments.group() - first_in_group, kQueryRows);
    for (int row = rows_ + warp_; row < kQueryRows; row += kAttentionWarps) queries_.clear(row);
  }

  __device__ void run() {
    if constexpr (ptx::kHasClusters) {
      if (arguments_.clustered) merge_.open(rows_);
    }
    prefetch_constants();
    NewParts parts;
    if (!arguments_.settled) {
      if constexpr (ptx::kHasClusters) prefetch_pages();
      ptx::griddepcontrol_wait();
      parts = load_new_parts();  // Before the length is known, so that the latencies overlap.
    }
    const Rotary<kHeadSize> rotary(arguments_, task_.sequence);
    const int length = arguments_.lengths[task_.sequence];
    const PageRun run = run_of(length);
    Stream stream(arguments_, run, buffers_, warp_ / kTeamWarps);
    stream.start();
    const PageWriter<T, kHeadSize> writer(arguments_, rotary,
                                          {task_.sequence, task_.sequence, kv_head_, length - 1, length - 1});
    const Fragment turns = rotary.query_turns(arguments_, length - 1);
    if (arguments_.settled) {
      ptx::griddepcontrol_wait();
      parts = load_new_parts();
    }

    if (arguments_.keys.data != nullptr && task_.part + 1 == task_.parts)
      append(writer, parts.appended, stream.early_buffer(run.end_page - 1));
#pragma unroll 1
    for (int row = warp_; row < rows_; row += kAttentionWarps) {
      if (row > warp_) parts.query = load_query(row);
      parts.query.normalize(arguments_.queries, arguments_.norm_epsilon);
      parts.query.turn(turns);
      queries_.set(arguments_, row, parts.query);
    }
    __syncthreads();

    Attention attention(arguments_, queries_, warp_ % kPageParts * kWarpKeys, warp_ / kKeyParts);
#pragma unroll 1
    for (int first = run.first_page; first < run.end_page; first += Stream::kTeams) {
      const int page = first + warp_ / kTeamWarps;
      const bool has_page = Stream::kTeams == 1 || page < run.end_page;
      const std::byte* keys = stream.keys(page);
      if (has_page) attention.add_keys(keys, page, {length, length});
      const std::byte* values = stream.values(page);
      if (has_page) attention.add_values(values);
    }
    publish(attention);
    finish();
  }

 private:
  using Fragment = HeadFragment<kHeadSize>;
  using Attention = RunningAttention<T, kHeadSize, kWarpKeys, kRows>;
  using Row = OutputRow<kHeadSize>;

  /// What one warp's keys give one row.
  struct alignas(16) WarpResult {
    float outputs[kHeadSize];
    float maximum;
    float total;
  };

  /// A warp's first query, and for the first two warps the new key and value.
  struct NewParts {
    Fragment query;
    Fragment appended;
  };

  static HALFBYTE_HOST_DEVICE constexpr int most_rows(const AttentionArguments& arguments) {
    return arguments.group() < kQueryRows ? arguments.group() : kQueryRows;
  }

  /// A layer's own constants have left L2 since the last step.
  __device__ void prefetch_constants() const {
    const float* weights = warp_ == 0 ? arguments_.queries.norm_weight : arguments_.keys.norm_weight;
    if (warp_ < 2 && weights != nullptr && lane_index() * 16 < kHeadSize)
      ptx::prefetch_l2(weights + lane_index() * 16);
    if (warp_ == 2 && arguments_.sinks != nullptr) ptx::prefetch_l2(arguments_.sinks + first_head_);
    if (warp_ == 3 && lane_index() * 8 < arguments_.keys.turned_pairs)
      ptx::prefetch_l2(arguments_.rope_frequencies + lane_index() * 8);
  }

  /// Asks L2 for each team's first page. Earlier kernels may still be writing the tables, so it is a guess.
  __device__ void prefetch_pages() const {
    const int length = ptx::ld_relaxed(arguments_.lengths + task_.sequence);
    const PageRun run = run_of(max(min(length, arguments_.page_table_width * kPageTokens), 1));
    const int page = run.first_page + threadIdx.x / 2;
    if (threadIdx.x < 2 * Stream::kTeams && page < run.end_page) {
      const int place = ptx::ld_relaxed(arguments_.pages_of(task_.sequence) + page);
      const bool keys = threadIdx.x % 2 == 0;
      const PagedHeads pages = keys ? PagedHeads(arguments_.key_pages) : PagedHeads(arguments_.value_pages);
      if (place >= 0 && place < arguments_.cache_pages)
        ptx::cp_async_bulk_prefetch_l2(pages.at(place, kv_head_),
                                       PageLayout{kHeadSize, pages.bits, keys}.bytes());
    }
    __syncwarp();
  }

  __device__ NewParts load_new_parts() const {
    const NewHeads own = warp_ == 0 ? NewHeads(arguments_.keys) : NewHeads(arguments_.values);
    return {load_query(min(warp_, rows_ - 1)), own.data != nullptr && warp_ < 2
                                                   ? Fragment::template load<T>(own, task_.sequence, kv_head_)
                                                   : Fragment{}};
  }

  __device__ WarpResult& result(int row, unsigned warp) const {
    return reinterpret_cast<WarpResult*>(buffers_)[row * kKeyParts + warp % kKeyParts];
  }

  __device__ PageRun run_of(int length) const {
    const int first = first_seen_page(length - 1, arguments_.window);
    const int pages = ceil_div(length, kPageTokens) - first;
    return {task_.sequence, kv_head_, first + split_start(pages, task_.parts, task_.part),
            first + split_start(pages, task_.parts, task_.part + 1), length};
  }

  __device__ Fragment load_query(int row) const {
    return Fragment::template load<T>(arguments_.queries, task_.sequence, first_head_ + row);
  }

  /// `copy` is the last page in shared memory, if it was requested without the new token. With more than 16
  /// query heads to a key head, several blocks store the same bytes.
  __device__ void append(const PageWriter<T, kHeadSize>& writer, const Fragment& part,
                         std::byte* copy) const {
    if (copy != nullptr) {
      ptx::cp_async_wait_group<0>();
      __syncthreads();
    }
    if (warp_ == 0) writer.write_key(part, copy);
    if (warp_ == 1)
      writer.write_value(part, copy != nullptr ? copy + Stream::key_bytes(arguments_) : nullptr);
  }

  __device__ void publish(const Attention& attention) const {
    __syncthreads();  // The outputs take the pages' place.
#pragma unroll
    for (int i = 0; i < Attention::kLaneRows; ++i) {
      const float total = attention.total_weight(i);
      const float maximum = attention.maximum(i);
      const int row = Attention::row(i);
      if (row < rows_ && lane_index() < 4 && warp_ < kKeyParts) {
        result(row, warp_).maximum = maximum;
        result(row, warp_).total = total;
      }
      attention.for_each_pair(i, [&](int channel, float2 pair) {
        if (row < rows_) *reinterpret_cast<float2*>(&result(row, warp_).outputs[channel]) = pair;
      });
    }
    __syncthreads();
  }

  __device__ Row merge_warps(int row) const {
    const float sink = task_.part == 0 ? sink_of(arguments_, first_head_ + row) : -INFINITY;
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
    Row sum{.log_weight = maximum + __log2f(total)};
#pragma unroll
    for (int warp = 0; warp < kKeyParts; ++warp) sum.add(result(row, warp).outputs, shares[warp] * inverse);
    return sum;
  }

  __device__ void write_output(int head, Row row) const {
    T* out = static_cast<T*>(arguments_.out) +
             (std::int64_t{task_.sequence} * arguments_.query_heads + head) * kHeadSize;
    row.for_each([&](int channel, float4 four) {
      store_gated<T>(out + channel, four, arguments_.gates, task_.sequence, head, channel);
    });
  }

  __device__ void write_split(int head, Row row) const {
    const std::int64_t slot = task_.first_result * arguments_.query_heads + head * task_.parts + task_.part;
    row.for_each([&](int channel, float4 four) {
      *reinterpret_cast<float4*>(arguments_.results.outputs + slot * kHeadSize + channel) = four;
    });
    if (lane_index() == 0) arguments_.results.log_weights[slot] = row.log_weight;
  }

  __device__ void finish() const {
    const bool clustered = ptx::kHasClusters && arguments_.clustered;
#pragma unroll 1
    for (int row = warp_; row < rows_; row += kAttentionWarps) {
      const Row merged = merge_warps(row);
      if (!clustered) {
        task_.parts == 1 ? write_output(first_head_ + row, merged) : write_split(first_head_ + row, merged);
      } else if constexpr (ptx::kHasClusters) {
        merge_.send(row, merged);
      }
    }
    if constexpr (ptx::kHasClusters) {
#pragma unroll 1
      for (int row = task_.part + warp_ * task_.parts; clustered && row < rows_;
           row += kAttentionWarps * task_.parts)
        write_output(first_head_ + row, merge_.receive(row));
    }
  }

  const DecodeArguments& arguments_;
  Queries queries_;
  std::byte* buffers_;
  int warp_;
  AttentionTask task_;
  Merge merge_;
  int kv_head_;
  int first_head_;
  int rows_;
};

/// With 168 registers three blocks fit a multiprocessor, and with 224 one still fits beside a GEMM's block.
template <class T, int kHeadSize, int kBits, int kRows>
__global__ void __maxnreg__(kBits != 16        ? 255
                            : kHeadSize <= 128 ? 168
                                               : 224) decode_kernel(DecodeArguments arguments) {
  extern __shared__ __align__(128) std::byte shared[];
  // The same values, but known to the compiler, which then drops the other widths' code.
  if constexpr (kBits != 0) arguments.key_pages.bits = arguments.value_pages.bits = kBits;
  ptx::griddepcontrol_launch_dependents();
  DecodeBlock<T, kHeadSize, kBits, kRows>(arguments, ptx::computed_once(shared)).run();
}

template <class T, int kHeadSize, int kBits, int kRows>
void launch_decode(const Queue& queue, dim3 blocks, const DecodeArguments& arguments) {
  Grid grid{blocks, kAttentionThreads, DecodeBlock<T, kHeadSize, kBits, kRows>::shared_bytes(arguments),
            arguments.clustered ? arguments.results.splits : 1};
  // Blocks that start early land wherever there is room, so a third would leave another multiprocessor with
  // one. Larger clusters need that room, and small blocks leave it to the next GEMM.
  if (gpu_info(queue.device).hopper_kernels && grid.cluster_blocks <= 2 &&
      2 * grid.shared_bytes > kOverHalfBytes)
    grid.shared_bytes = std::max(grid.shared_bytes, kOverThirdBytes);
  launch<decode_kernel<T, kHeadSize, kBits, kRows>>(queue, grid, arguments);
}

/// How a call's sequences are divided among blocks.
struct Division {
  int sequences;
  int splits;      ///< The most of any sequence.
  bool clustered;  ///< A sequence's splits are one cluster.
  bool listed;     ///< Blocks take their tasks from the plan's list.
};

Division planned_division(const AttentionPlan& plan) {
  const int sequences = plan.decode_sequences;
  if (plan.merge_tasks > 0)
    return {sequences, std::min(plan.decode_tasks - sequences + 1, kMaxSplits), false, true};
  return {sequences, plan.decode_tasks / sequences, plan.decode_tasks / sequences > 1, false};
}

Division even_division(const AttentionArguments& arguments, int head_blocks, const GpuInfo& gpu) {
  const int pages = most_seen_pages(arguments.page_table_width, arguments.window);
  const int splits = choose_splits(arguments.sequences * head_blocks, pages, gpu.multiprocessors);
  const int cluster = gpu.hopper_kernels ? cluster_splits(splits, pages) : 0;
  return {arguments.sequences, cluster > 0 ? cluster : splits, cluster > 1, false};
}

}  // namespace

std::size_t attention_workspace_bytes(Device device, int query_heads, int head_size, int sequences) {
  return most_split_results(sequences, gpu_info(device).multiprocessors) * query_heads * (head_size + 1) *
         sizeof(float);
}

void decode_attention(const AttentionLaunch& call, Workspace workspace) {
  const AttentionArguments& common = call.arguments;
  const GpuInfo& gpu = gpu_info(call.queue.device);
  const int head_blocks = decode_head_blocks(common.query_heads, common.kv_heads);
  const AttentionPlan& plan = call.plan;
  const auto [sequences, splits, clustered, listed] =
      call.tasks != nullptr ? planned_division(plan) : even_division(common, head_blocks, gpu);
  const dim3 blocks = listed ? dim3(1, head_blocks, plan.decode_tasks) : dim3(splits, head_blocks, sequences);

  auto* outputs = static_cast<float*>(workspace.data);
  const std::int64_t results = most_split_results(common.sequences, gpu.multiprocessors) * common.query_heads;
  const DecodeArguments arguments{common,
                                  {splits, outputs, outputs + results * call.head_size},
                                  listed ? call.tasks : nullptr,
                                  clustered,
                                  call.settled_cache};
  with_type(call.dtype, [&]<class T>() {
    with_head_size(call.head_size, [&]<int kHeadSize>() {
      // The largest heads are rare, and not worth a kernel for each width.
      if constexpr (kHeadSize <= 256) {
        if (common.key_pages.bits == common.value_pages.bits) {
          return with_bits(common.key_pages.bits, [&]<int kBits>() {
            (common.group() <= kQueryRows / 2
                 ? launch_decode<T, kHeadSize, kBits, kQueryRows / 2>
                 : launch_decode<T, kHeadSize, kBits, kQueryRows>)(call.queue, blocks, arguments);
          });
        }
      }
      launch_decode<T, kHeadSize, 0, kQueryRows>(call.queue, blocks, arguments);
    });
  });
  if (splits == 1 || clustered) return;
  merge_splits(
      call, arguments.results,
      listed ? TaskList{call.tasks + plan.decode_tasks, plan.merge_tasks} : TaskList{nullptr, sequences});
}

}  // namespace halfbyte::cuda
