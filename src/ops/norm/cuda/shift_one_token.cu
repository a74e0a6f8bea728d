// The norm and token shift of a decode step, whose time is all latency. Every address is ready before the
// previous kernel ends, and all loads are then on their way together.
//
// A block takes some columns of one row, and finds the row's statistics for itself.
#include "device/cuda/ptx/cp_async.cuh"
#include "device/cuda/ptx/griddepcontrol.cuh"
#include "ops/norm/cuda/moments.cuh"

namespace halfbyte::cuda {
namespace {

struct Arguments {
  FloatRows x;
  FloatRows shift;
  rwkv::Sequences sequences;
  std::int64_t slots;
  float epsilon;
  int writing_threads;
  int count;
  const float4* weight;
  const float4* bias;
  const float4* mixes[rwkv::kMaxMixes];  ///< Those past the count repeat the first, as do the outs.
  FloatRows outs[rwkv::kMaxMixes];
};

/// The grid is (runs of columns, rows).
template <class T>
__global__ void __launch_bounds__(kNormThreads) shift_one_token_kernel(const __grid_constant__ Arguments a) {
  __shared__ Moments parts[kNormWarps];
  ptx::griddepcontrol_launch_dependents();
  const int row = blockIdx.y;
  const int vec4 = blockIdx.x * a.writing_threads + threadIdx.x;
  const bool writes = threadIdx.x < a.writing_threads && 4 * vec4 < a.x.width;
  const auto* x = reinterpret_cast<const uint4*>(a.x.address(row, 0));
  const auto stored_in = [&](std::int64_t slot) {
    return reinterpret_cast<float4*>(a.shift.data) + slot * a.shift.stride / 4 + vec4;
  };
  const std::int64_t guess = likely_slot(a.sequences, row, a.slots);
  const auto out = [&](int m) { return a.outs[m].vector<uint2>(row, 4 * vec4); };
  if (writes) {
    ptx::prefetch_l2(a.weight + vec4);
    ptx::prefetch_l2(a.bias + vec4);
    ptx::prefetch_l2(stored_in(guess));
#pragma unroll
    for (int m = 0; m < rwkv::kMaxMixes; ++m) {
      ptx::prefetch_l2(a.mixes[m] + vec4);
      ptx::prefetch_l2(out(m));  // This also brings its arguments into the constant cache.
    }
  }
  ptx::griddepcontrol_wait();

  const std::int64_t slot = a.sequences.slot(row);
  const std::int32_t length = a.sequences.lengths == nullptr ? 0 : a.sequences.lengths[row];
  const auto own = [&](const float4* vec4_pointer) { return writes ? *vec4_pointer : float4{}; };
  const float4 values = own(reinterpret_cast<const float4*>(x) + vec4);
  const float4 weight = own(a.weight + vec4);
  const float4 bias = own(a.bias + vec4);
  float4 previous = own(stored_in(guess));
  float4 mixes[rwkv::kMaxMixes];
#pragma unroll
  for (int m = 0; m < rwkv::kMaxMixes; ++m) mixes[m] = own(a.mixes[m] + vec4);

  const Moments part = warp_moments<true>(
      a.x.width, [&](int column) { return x[column / 4]; },
      [](uint4 bits, int) { return bit_cast<Vec4>(bits); });
  if (lane_index() == 0) parts[threadIdx.x / kWarpThreads] = part;
  __syncthreads();
  const Scaling scaling = Scaling::of(parts[threadIdx.x % kNormWarps], a.epsilon);
  if (!writes) return;

  if (slot != guess) previous = *stored_in(slot);
  if (length == 1) previous = {};
  const Vec4 u = scaling.normalize(as_vec4(values), as_vec4(weight), as_vec4(bias));
  *stored_in(slot) = as_float4(u);
#pragma unroll
  for (int m = 0; m < rwkv::kMaxMixes; ++m) {
    const Vec4 mixed = mix_tokens(as_vec4(mixes[m]), as_vec4(previous), u);
    if (m < a.count)
      *out(m) = {pack_pair<T>(mixed.at[0], mixed.at[1]), pack_pair<T>(mixed.at[2], mixed.at[3])};
  }
}

}  // namespace

void shift_one_token(const rwkv::TokenShiftCall& call) {
  const auto rows = static_cast<int>(call.norm.x.shape[0]);
  const auto vec4s = [](const TensorView& vector) { return static_cast<const float4*>(vector.data); };
  // A block's L1 has room for few loads at a time, so the fewest rows spread their parameters more thinly.
  Arguments arguments{FloatRows(call.norm.x),
                      FloatRows(call.shift),
                      rwkv::Sequences(call.batch, rows),
                      call.shift.shape[0],
                      call.norm.epsilon,
                      rows <= 8 ? kNormThreads / 4 : kNormThreads,
                      call.count,
                      vec4s(call.norm.weight),
                      vec4s(call.norm.bias)};
  for (int m = 0; m < rwkv::kMaxMixes; ++m) {
    arguments.mixes[m] = vec4s(call.mixes[m < call.count ? m : 0]);
    arguments.outs[m] = FloatRows(call.outs[m < call.count ? m : 0]);
  }
  const Grid grid{dim3(ceil_div(arguments.x.width, 4 * arguments.writing_threads), rows), kNormThreads};
  with_type(call.outs[0].dtype, [&]<class T>() {
    launch<shift_one_token_kernel<T>>({call.shift.device, call.stream}, grid, arguments);
  });
}

}  // namespace halfbyte::cuda
