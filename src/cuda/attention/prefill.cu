// Attention for many new tokens: one kernel rotates and appends them, a second attends.
//
// The rows of the second are (token, query head) pairs of one key head, so a page that is loaded once serves
// every head that shares it. Key blocks are whole pages, aligned to positions, and a masked key changes
// nothing; so a row's bits do not depend on which other rows are in the call.
#include "cuda/attention/rotary.cuh"
#include "cuda/attention/running_attention.cuh"
#include "cuda/ptx/griddepcontrol.cuh"

namespace halfbyte::cuda {
namespace {

constexpr int kAppendWarps = 8;
constexpr int kBlockRows = kAttentionWarps * kQueryRows;

__device__ int sequence_of(const AttentionArguments& arguments, int token) {
  int low = 0;
  for (int high = arguments.sequences; high - low > 1;) {
    const int middle = (low + high) / 2;
    (arguments.token_starts[middle] <= token ? low : high) = middle;
  }
  return low;
}

/// One block takes one token. Queries are rotated in place.
template <class T, int kHeadSize>
__global__ void __launch_bounds__(kAppendWarps* kWarpThreads)
    append_kernel(const __grid_constant__ AttentionArguments arguments) {
  ptx::griddepcontrol_launch_dependents();
  ptx::griddepcontrol_wait();
  const int token = blockIdx.x;
  const int sequence = sequence_of(arguments, token);
  const int position = arguments.lengths[sequence] - (arguments.token_starts[sequence + 1] - token);
  const Rotation<T, kHeadSize> rotation(arguments.rope_frequencies, position);
  const auto head_at = [&](int head) {
    return static_cast<T*>(arguments.qkv) + arguments.qkv_offset(token, head) * kHeadSize;
  };

  for (int head = warp_index(); head < arguments.query_heads; head += kAppendWarps) {
    HeadSlice<T, kHeadSize> query;
    query.load(head_at(head));
    rotation.apply(query, arguments.query_norm_weight, arguments.norm_epsilon);
    query.store(head_at(head));
  }
  for (int head = warp_index(); head < arguments.kv_heads; head += kAppendWarps) {
    HeadSlice<T, kHeadSize> key;
    HeadSlice<T, kHeadSize> value;
    key.load(head_at(arguments.query_heads + head));
    value.load(head_at(arguments.query_heads + arguments.kv_heads + head));
    rotation.apply(key, arguments.key_norm_weight, arguments.norm_epsilon);
    const std::int64_t slot = arguments.cache_offset(sequence, head, position) * kHeadSize;
    key.store(static_cast<T*>(arguments.key_pages) + slot);
    value.store(static_cast<T*>(arguments.value_pages) + slot);
  }
}

template <class T, int kHeadSize>
struct PrefillShared {
  using Stream = PageStream<T, kHeadSize, 2>;
  typename Stream::Page pages[2];
  SharedHead<T, kHeadSize> queries[kBlockRows];
};

/// The grid is (row blocks * key heads, sequences). The last rows, which see the most keys, start first.
template <class T, int kHeadSize>
__global__ void __launch_bounds__(kAttentionThreads)
    prefill_kernel(const __grid_constant__ AttentionArguments arguments) {
  extern __shared__ uint4 memory[];
  using Shared = PrefillShared<T, kHeadSize>;
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  ptx::griddepcontrol_launch_dependents();
  ptx::griddepcontrol_wait();

  const int sequence = blockIdx.y;
  const int kv_head = blockIdx.x % arguments.kv_heads;
  const int group = arguments.group();
  const int first_token = arguments.token_starts[sequence];
  const int rows = (arguments.token_starts[sequence + 1] - first_token) * group;
  const int first_row = (gridDim.x - 1 - blockIdx.x) / arguments.kv_heads * kBlockRows;
  if (first_row >= rows) return;
  const int length = arguments.lengths[sequence];
  const auto keys_seen_by = [&](int row) { return length - rows / group + min(row, rows - 1) / group + 1; };

  for (int element = threadIdx.x * 8; element < kBlockRows * kHeadSize; element += kAttentionThreads * 8) {
    const int row = min(first_row + element / kHeadSize, rows - 1);
    const T* query =
        static_cast<const T*>(arguments.qkv) +
        arguments.qkv_offset(first_token + row / group, kv_head * group + row % group) * kHeadSize;
    ptx::cp_async(&shared.queries[element / kHeadSize].values[element % kHeadSize],
                  query + element % kHeadSize);
  }
  const int pages = ceil_div(keys_seen_by(first_row + kBlockRows - 1), kPageTokens);
  typename Shared::Stream stream(arguments, {sequence, kv_head, 0, pages, length}, shared.pages);

  const int warp_row = warp_index() * kQueryRows;
  const int own_row = first_row + warp_row + lane_index() / 4;
  int visible[2] = {keys_seen_by(own_row), keys_seen_by(own_row + 8)};
  RunningAttention<T, kHeadSize, kPageTokens> attention;
  for (int page = 0; page < pages; ++page, visible[0] -= kPageTokens, visible[1] -= kPageTokens) {
    attention.add_keys(shared.queries + warp_row, stream.next(), visible, arguments.log2_scale);
    attention.add_values(stream.next());
  }

#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const float inverse = 1 / attention.total_weight(i);
    const int row = own_row + 8 * i;
    if (row >= rows) continue;
    T* out =
        static_cast<T*>(arguments.out) +
        (std::int64_t{first_token + row / group} * arguments.query_heads + kv_head * group + row % group) *
            kHeadSize;
    attention.for_each_pair(i, [&](int channel, float2 pair) {
      *reinterpret_cast<std::uint32_t*>(out + channel) = pack_pair<T>(pair.x * inverse, pair.y * inverse);
    });
  }
}

}  // namespace

void prefill_attention(const AttentionCall& call) {
  const AttentionArguments arguments(call);
  const Queue queue{call.qkv.device, call.stream};
  const dim3 blocks(ceil_div(call.max_new_tokens * arguments.group(), kBlockRows) * call.kv_heads,
                    arguments.sequences);
  with_type(call.qkv.dtype, [&]<class T>() {
    with_head_size(call.head_size, [&]<int kHeadSize>() {
      launch<append_kernel<T, kHeadSize>>(queue, {dim3(call.qkv.shape[0]), kAppendWarps * kWarpThreads},
                                          arguments);
      launch<prefill_kernel<T, kHeadSize>>(
          queue, {blocks, kAttentionThreads, sizeof(PrefillShared<T, kHeadSize>)}, arguments);
    });
  });
}

}  // namespace halfbyte::cuda
