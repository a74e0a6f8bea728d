// Rounds activations to the E4M3 codes and scales of fp8_input.h, applying the norm on the way. One block
// takes one token, a thread 16 inputs at a time, and eight lanes one scale.
#include <cuda_fp8.h>

#include "device/cuda/numeric.cuh"
#include "device/cuda/ptx/griddepcontrol.cuh"
#include "ops/gemm/cuda/weight_only/kernels.h"

namespace halfbyte::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kThreadInputs = 16;

struct Arguments {
  Input input;
  std::byte* rounded;
};

struct alignas(16) Inputs {
  float at[kThreadInputs] = {};
};

/// Zeros beyond the last input.
template <class T>
__device__ Inputs load_inputs(const Input& input, int first) {
  Inputs values;
  if (first >= input.features) return values;
  const T* x = static_cast<const T*>(input.x) + blockIdx.x * input.stride + first;
  if (!input.aligned) {
#pragma unroll
    for (int i = 0; i < kThreadInputs; ++i) values.at[i] = float(x[i]);
    return values;
  }
  struct alignas(16) Words {
    std::uint32_t at[kThreadInputs / 2];
  };
  const Words words = *reinterpret_cast<const Words*>(x);
#pragma unroll
  for (int i = 0; i < kThreadInputs / 2; ++i) {
    const float2 pair = unpack_pair<T>(words.at[i]);
    values.at[2 * i] = pair.x;
    values.at[2 * i + 1] = pair.y;
  }
  return values;
}

__device__ void apply_weights(Inputs& values, const float* weights) {
  const bool aligned = reinterpret_cast<std::uintptr_t>(weights) % alignof(Inputs) == 0;
  Inputs factors;
  if (aligned) factors = *reinterpret_cast<const Inputs*>(weights);
#pragma unroll
  for (int i = 0; i < kThreadInputs; ++i) values.at[i] *= aligned ? factors.at[i] : weights[i];
}

template <class T>
__device__ float inverse_rms(const Input& input) {
  __shared__ float warp_sums[kThreads / kWarpThreads];
  float squares = 0;
  for (int first = threadIdx.x * kThreadInputs; first < input.features; first += kThreads * kThreadInputs) {
    const Inputs values = load_inputs<T>(input, first);
#pragma unroll
    for (const float value : values.at) squares = fmaf(value, value, squares);
  }
  squares = warp_sum(squares);
  if (lane_index() == 0) warp_sums[threadIdx.x / kWarpThreads] = squares;
  __syncthreads();
  squares = 0;
#pragma unroll
  for (const float part : warp_sums) squares += part;
  return rsqrtf(squares / static_cast<float>(input.features) + input.norm_epsilon);
}

template <class T>
__global__ void __launch_bounds__(kThreads) round_input_kernel(const __grid_constant__ Arguments arguments) {
  constexpr float kLargestCode = 448;
  const Input& input = arguments.input;
  const Fp8Input layout{input.tokens, input.features};
  ptx::griddepcontrol_launch_dependents();
  ptx::griddepcontrol_wait();
  // The norm's factor changes no code, so it joins the scale.
  const float factor = input.norm_weight != nullptr ? inverse_rms<T>(input) : 1;
#pragma unroll 2
  for (int start = 0; start < input.features; start += kThreads * kThreadInputs) {
    const int first = start + threadIdx.x * kThreadInputs;
    Inputs values = load_inputs<T>(input, first);
    if (input.norm_weight != nullptr && first < input.features)
      apply_weights(values, input.norm_weight + first);
    float largest = 0x1p-100F;  // Its reciprocal stays finite.
#pragma unroll
    for (int i = 0; i < kThreadInputs; ++i) {
      largest = fmaxf(largest, fabsf(values.at[i]));
    }
#pragma unroll
    for (int distance = 1; distance < kTileColumns / kThreadInputs; distance *= 2)
      largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, distance));
    if (first >= input.features) continue;

    const float to_code = kLargestCode / largest;
    std::uint32_t words[4] = {};
#pragma unroll
    for (int i = 0; i < kThreadInputs; i += 2) {
      const float2 pair{values.at[i] * to_code, values.at[i + 1] * to_code};
      const std::uint32_t codes = __nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, __NV_E4M3);
      words[Fp8Input::place(i) / 4] |= codes << Fp8Input::place(i) % 4 * 8;
    }
    *reinterpret_cast<uint4*>(arguments.rounded + std::int64_t{blockIdx.x} * input.features + first) =
        bit_cast<uint4>(words);
    if (first % kTileColumns != 0) continue;
    auto* scales = reinterpret_cast<float*>(arguments.rounded + layout.scales_byte());
    scales[std::int64_t{first / kTileColumns} * layout.scale_pitch() + Fp8Input::place(blockIdx.x)] =
        largest * (1 / kLargestCode) * factor;
  }
}

}  // namespace

void round_input(const Queue& queue, const Input& input, DType dtype, void* rounded) {
  with_type(dtype, [&]<class T>() {
    launch<round_input_kernel<T>>(queue, {dim3(input.tokens), kThreads},
                                  Arguments{input, static_cast<std::byte*>(rounded)});
  });
}

}  // namespace halfbyte::cuda
