// Normalizes, rotates, quantizes and stores new keys and values. One block takes one token.
#include "device/cuda/ptx/griddepcontrol.cuh"
#include "ops/attention/cuda/page_writer.cuh"

namespace halfbyte::cuda {
namespace {

constexpr int kWarps = 8;

struct AppendArguments : AttentionArguments {
  int first_token;
};

__device__ int sequence_of(const AttentionArguments& arguments, int token) {
  int low = 0;
  for (int high = arguments.sequences; high - low > 1;) {
    const int middle = (low + high) / 2;
    (arguments.token_starts[middle] <= token ? low : high) = middle;
  }
  return low;
}

template <class T, int kHeadSize>
__global__ void __launch_bounds__(kWarps* kWarpThreads)
    append_kernel(const __grid_constant__ AppendArguments arguments) {
  ptx::griddepcontrol_launch_dependents();
  ptx::griddepcontrol_wait();
  const int row = arguments.first_token + blockIdx.x;
  const int sequence = sequence_of(arguments, row);
  const Rotary<kHeadSize> rotary(arguments, sequence);
  const int position_of_row_0 = arguments.lengths[sequence] - arguments.token_starts[sequence + 1];
  for (int head = warp_index(); head < arguments.kv_heads; head += kWarps) {
    const NewToken token{row, sequence, head, position_of_row_0 + row,
                         position_of_row_0 + arguments.token_starts[sequence]};
    const PageWriter<T, kHeadSize> writer(arguments, rotary, token);
    const auto key = HeadFragment<kHeadSize>::template load<T>(arguments.keys, row, head);
    writer.write_value(HeadFragment<kHeadSize>::template load<T>(arguments.values, row, head));
    writer.write_key(key);
  }
}

}  // namespace

void append_to_cache(const AttentionLaunch& call, int first_token, int end_token) {
  with_type(call.dtype, [&]<class T>() {
    with_head_size(call.head_size, [&]<int kHeadSize>() {
      launch<append_kernel<T, kHeadSize>>(call.queue, {dim3(end_token - first_token), kWarps * kWarpThreads},
                                          AppendArguments{call.arguments, first_token});
    });
  });
}

}  // namespace halfbyte::cuda
