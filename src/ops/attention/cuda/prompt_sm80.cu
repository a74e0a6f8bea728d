// Attention for many query tokens on older cards. A block takes one tile, and each warp 16 of its rows.
#include "device/cuda/ptx/griddepcontrol.cuh"
#include "ops/attention/cuda/page_stream.cuh"
#include "ops/attention/cuda/prompt_tile.cuh"
#include "ops/attention/cuda/running_attention.cuh"

namespace halfbyte::cuda {
namespace {

template <class T, int kHeadSize>
__global__ void __launch_bounds__(kAttentionThreads, kHeadSize <= 128 ? 3 : 1)
    prompt_kernel(const __grid_constant__ PromptArguments arguments) {
  using Stream = PageStream<kHeadSize, 1>;
  using Queries = QueryRows<T, kHeadSize>;
  using Attention = RunningAttention<T, kHeadSize, kPageTokens>;
  constexpr int kParts = channel_parts(kHeadSize);
  extern __shared__ __align__(128) std::byte memory[];
  std::byte* shared = ptx::computed_once(memory);
  ptx::griddepcontrol_launch_dependents();
  ptx::griddepcontrol_wait();
  const PromptTile tile(arguments, blockIdx.x, prompt_tile_rows(kHeadSize, false));
  if (tile.rows <= 0) return;
  Stream stream(arguments, {tile.sequence, tile.kv_head, tile.first_page, tile.end_page, tile.length},
                shared);
  stream.start();

  const int warp = warp_index();
  const Queries queries(arguments,
                        shared + Stream::bytes(arguments) + warp / kParts * Queries::bytes(arguments));
  for_each_query<T, kHeadSize, kQueryRows / kParts>(
      arguments, tile, warp * kQueryRows / kParts,
      [&](int row, const RowPlace&, const HeadFragment<kHeadSize>& query) {
        queries.set(arguments, row % kQueryRows, query);
      });

  const int own_row = warp / kParts * kQueryRows + lane_index() / 4;
  const int visible[2] = {tile.place(own_row).position + 1, tile.place(own_row + 8).position + 1};
  Attention attention(arguments, queries, 0, warp % kParts);
  for (int page = tile.first_page; page < tile.end_page; ++page) {
    attention.add_keys(stream.keys(page), page, visible);
    attention.add_values(stream.values(page));
  }

#pragma unroll
  for (int i = 0; i < Attention::kLaneRows; ++i) {
    const int row = warp / kParts * kQueryRows + Attention::row(i);
    const RowPlace at = tile.place(row);
    const float inverse =
        1 / (attention.total_weight(i) + ptx::ex2(sink_of(arguments, at.head) - attention.maximum(i)));
    T* out = output_row<T, kHeadSize>(arguments, at);
    attention.for_each_pair(i, [&](int channel, float2 pair) {
      if (row >= tile.rows) return;
      *reinterpret_cast<std::uint32_t*>(out + channel) = gated_pair<T>(
          make_float2(pair.x * inverse, pair.y * inverse), arguments.gates, at.token, at.head, channel);
    });
  }
}

}  // namespace

void prompt_attention_sm80(const AttentionLaunch& call, int max_new_tokens) {
  const int rows = prompt_tile_rows(call.head_size, false);
  const PromptArguments arguments(call, max_new_tokens, rows);
  with_type(call.dtype, [&]<class T>() {
    with_head_size(call.head_size, [&]<int kHeadSize>() {
      const int bytes = PageStream<kHeadSize, 1>::bytes(arguments) +
                        rows / kQueryRows * QueryRows<T, kHeadSize>::bytes(arguments);
      launch<prompt_kernel<T, kHeadSize>>(call.queue, {dim3(arguments.tiles), kAttentionThreads, bytes},
                                          arguments);
    });
  });
}

}  // namespace halfbyte::cuda
