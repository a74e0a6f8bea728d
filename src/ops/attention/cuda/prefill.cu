// Attention for many query tokens.
//
// The rows are (token, query head) pairs of one key head, so a page that is loaded once serves every head
// that shares it. Key blocks are whole pages, aligned to positions, and a masked key changes nothing; so a
// row's bits do not depend on which other rows are in the call.
#include "device/cuda/ptx/griddepcontrol.cuh"
#include "ops/attention/cuda/page_stream.cuh"
#include "ops/attention/cuda/running_attention.cuh"

namespace halfbyte::cuda {
namespace {

static_assert(kPromptTileRows == kAttentionWarps * kQueryRows);

struct PrefillArguments : AttentionArguments {
  const AttentionTask* tasks;

  /// The grid is (tasks * key heads), or without a list (tiles * key heads, sequences). The last tiles, which
  /// see the most keys, start first.
  __device__ AttentionTask task() const {
    if (tasks != nullptr) return tasks[blockIdx.x / kv_heads];
    return {static_cast<int>(blockIdx.y), static_cast<int>((gridDim.x - 1 - blockIdx.x) / kv_heads)};
  }
};

template <class T, int kHeadSize>
class PrefillBlock {
 public:
  using Stream = PageStream<kHeadSize, 1>;
  using Queries = QueryRows<T, kHeadSize>;

  static constexpr int shared_bytes(const AttentionArguments& arguments) {
    return Stream::bytes(arguments) + kAttentionWarps * Queries::bytes(arguments);
  }

  __device__ PrefillBlock(const AttentionArguments& arguments, int sequence)
      : arguments_(arguments),
        sequence_(sequence),
        group_(arguments.group()),
        kv_head_(blockIdx.x % arguments.kv_heads),
        first_token_(arguments.token_starts[sequence]),
        tokens_(arguments.token_starts[sequence + 1] - first_token_),
        length_(arguments.lengths[sequence]) {}

  __device__ void run(int tile, std::byte* shared) const {
    const int first_row = tile * kPromptTileRows;
    if (first_row >= rows()) return;
    const int pages = place(first_row + kPromptTileRows - 1).position / kPageTokens + 1;
    Stream stream(arguments_, {sequence_, kv_head_, 0, pages, length_}, shared);
    stream.start();

    const int warp = warp_index();
    const Queries queries(arguments_, shared + Stream::bytes(arguments_) + warp * Queries::bytes(arguments_));
    stage_queries(queries, first_row + warp * kQueryRows);

    const int own_row = first_row + warp * kQueryRows + lane_index() / 4;
    const int visible[2] = {place(own_row).position + 1, place(own_row + 8).position + 1};
    RunningAttention<T, kHeadSize, kPageTokens> attention(arguments_, queries, 0);
    for (int page = 0; page < pages; ++page) {
      attention.add_keys(stream.keys(page), page, visible);
      attention.add_values(stream.values(page));
    }

#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float inverse = 1 / attention.total_weight(i);
      if (own_row + 8 * i >= rows()) continue;
      const RowPlace at = place(own_row + 8 * i);
      T* out = static_cast<T*>(arguments_.out) +
               (std::int64_t{at.token} * arguments_.query_heads + at.head) * kHeadSize;
      attention.for_each_pair(i, [&](int channel, float2 pair) {
        *reinterpret_cast<std::uint32_t*>(out + channel) = pack_pair<T>(pair.x * inverse, pair.y * inverse);
      });
    }
  }

 private:
  struct RowPlace {
    int token;
    int head;
    int position;
  };

  __device__ int rows() const { return tokens_ * group_; }

  /// Rows beyond the last repeat it.
  __device__ RowPlace place(int row) const {
    row = min(row, rows() - 1);
    return {first_token_ + row / group_, kv_head_ * group_ + row % group_, length_ - tokens_ + row / group_};
  }

  __device__ void stage_queries(const Queries& queries, int first_row) const {
    constexpr int kInFlight = 8;
    const Rotary<kHeadSize> rotary(arguments_.rope_frequencies);
    const RowPlace own = place(first_row + lane_index() % kQueryRows);
    const auto of_row = [](int value, int row) { return __shfl_sync(kAllLanes, value, row); };
#pragma unroll 1
    for (int first = 0; first < kQueryRows; first += kInFlight) {
      HeadFragment<kHeadSize> heads[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        heads[i] = HeadFragment<kHeadSize>::load(
            arguments_.queries.at<T, kHeadSize>(of_row(own.token, first + i), of_row(own.head, first + i)));
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        queries.set(arguments_, first + i, heads[i], rotary, of_row(own.position, first + i));
    }
  }

  const AttentionArguments& arguments_;
  int sequence_;
  int group_;
  int kv_head_;
  int first_token_;
  int tokens_;
  int length_;
};

template <class T, int kHeadSize>
__global__ void __launch_bounds__(kAttentionThreads, kHeadSize <= 128 ? 3 : 1)
    prefill_kernel(const __grid_constant__ PrefillArguments arguments) {
  extern __shared__ __align__(16) std::byte shared[];
  ptx::griddepcontrol_launch_dependents();
  const AttentionTask task = arguments.task();
  ptx::griddepcontrol_wait();
  PrefillBlock<T, kHeadSize>(arguments, task.sequence).run(task.part, ptx::computed_once(shared));
}

}  // namespace

void prefill_attention(const AttentionLaunch& call, int max_new_tokens) {
  PrefillArguments arguments{call.arguments, nullptr};
  dim3 blocks(ceil_div(max_new_tokens * arguments.group(), kPromptTileRows) * arguments.kv_heads,
              arguments.sequences);
  if (call.tasks != nullptr) {
    arguments.tasks = call.tasks + call.plan.decode_tasks + call.plan.merge_tasks;
    blocks = dim3(call.plan.prompt_tasks * arguments.kv_heads);
  }
  with_type(call.dtype, [&]<class T>() {
    with_head_size(call.head_size, [&]<int kHeadSize>() {
      launch<prefill_kernel<T, kHeadSize>>(
          call.queue, {blocks, kAttentionThreads, PrefillBlock<T, kHeadSize>::shared_bytes(arguments)},
          arguments);
    });
  });
}

}  // namespace halfbyte::cuda
