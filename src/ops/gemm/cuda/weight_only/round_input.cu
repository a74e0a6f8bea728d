// Rounds activations to the E4M3 codes and scales of fp8_input.h, applying the norm on the way. One block
// takes one token, and a thread 16 inputs at a time.
#include <cuda_fp8.h>

#include "device/cuda/numeric.cuh"
#include "device/cuda/ptx/griddepcontrol.cuh"
#include "ops/gemm/cuda/weight_only/stage_input.cuh"

namespace halfbyte::cuda {
namespace {

constexpr int kThreads = kStagingThreads;
constexpr int kThreadInputs = 16;
constexpr float kLargestCode = 448;
constexpr float kLeastMagnitude = 0x1p-100F;  ///< Its reciprocal stays finite.

struct Arguments {
  Input input;
  std::byte* rounded;
  const float* row_scales;

  __device__ float row_scale() const { return row_scales != nullptr ? row_scales[blockIdx.x] : 1; }
};

struct alignas(16) Inputs {
  float at[kThreadInputs] = {};
};

template <class T>
__device__ Inputs load_aligned(const T* x) {
  struct alignas(16) Words {
    std::uint32_t at[kThreadInputs / 2];
  };
  const Words words = *reinterpret_cast<const Words*>(x);
  Inputs values;
#pragma unroll
  for (int i = 0; i < kThreadInputs / 2; ++i) {
    const float2 pair = unpack_pair<T>(words.at[i]);
    values.at[2 * i] = pair.x;
    values.at[2 * i + 1] = pair.y;
  }
  return values;
}

/// Zeros beyond the last input.
template <class T>
__device__ Inputs load_inputs(const Input& input, int first) {
  Inputs values;
  if (first >= input.features) return values;
  const T* x = static_cast<const T*>(input.x) + blockIdx.x * input.stride + first;
  if (input.aligned) return load_aligned(x);
#pragma unroll
  for (int i = 0; i < kThreadInputs; ++i) values.at[i] = float(x[i]);
  return values;
}

__device__ float largest_magnitude(const Inputs& values, float largest) {
#pragma unroll
  for (const float value : values.at) largest = fmaxf(largest, fabsf(value));
  return largest;
}

__device__ uint4 codes_of(const Inputs& values, float to_code) {
  std::uint32_t words[4] = {};
#pragma unroll
  for (int i = 0; i < kThreadInputs; i += 2) {
    const float2 pair{values.at[i] * to_code, values.at[i + 1] * to_code};
    const std::uint32_t codes = __nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, __NV_E4M3);
    words[fp8_place(i) / 4] |= codes << fp8_place(i) % 4 * 8;
  }
  return bit_cast<uint4>(words);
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

/// Eight lanes share a scale.
template <class T>
__global__ void __launch_bounds__(kThreads) round_input_kernel(const __grid_constant__ Arguments arguments) {
  const Input& input = arguments.input;
  const Fp8Input layout{input.tokens, input.features};
  ptx::griddepcontrol_launch_dependents();
  ptx::griddepcontrol_wait();
  // The norm's factor changes no code, so it joins the scale.
  const float factor = arguments.row_scale() * (input.norm_weight != nullptr ? inverse_rms<T>(input) : 1);
#pragma unroll 2
  for (int start = 0; start < input.features; start += kThreads * kThreadInputs) {
    const int first = start + threadIdx.x * kThreadInputs;
    Inputs values = load_inputs<T>(input, first);
    if (input.norm_weight != nullptr && first < input.features)
      apply_weights(values, input.norm_weight + first);
    float largest = largest_magnitude(values, kLeastMagnitude);
#pragma unroll
    for (int distance = 1; distance < kTileColumns / kThreadInputs; distance *= 2)
      largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, distance));
    if (first >= input.features) continue;

    *reinterpret_cast<uint4*>(arguments.rounded + std::int64_t{blockIdx.x} * input.features + first) =
        codes_of(values, kLargestCode / largest);
    if (first % kTileColumns != 0) continue;
    auto* scales = reinterpret_cast<float*>(arguments.rounded + layout.scales_byte());
    scales[std::int64_t{first / kTileColumns} * layout.scale_pitch() + blockIdx.x] =
        largest * (1 / kLargestCode) * factor;
  }
}

struct RowArguments : Arguments {
  int columns;
};

/// The row is staged in shared memory, as the 16-bit kernels would have it.
template <class T, bool kNormed>
__global__ void __launch_bounds__(kThreads, kNormed ? 4 : 3)
    round_rows_kernel(const __grid_constant__ RowArguments arguments) {
  extern __shared__ uint4 staged[];
  __shared__ float warp_largest[kThreads / kWarpThreads];
  T* row = reinterpret_cast<T*>(staged);
  const Fp8Rows layout{arguments.input.tokens, arguments.columns};
  ptx::griddepcontrol_launch_dependents();
  InputStager<T, kNormed, kNormed ? 2 : 7> stager(arguments.input);
  clear_padding(arguments.input, row, layout.columns);
  synchronize_staging();
  ptx::griddepcontrol_wait();
  stager.stage(blockIdx.x, row);
  synchronize_staging();

  float largest = kLeastMagnitude;
  for (int first = threadIdx.x * kThreadInputs; first < layout.columns; first += kThreads * kThreadInputs)
    largest = largest_magnitude(load_aligned(row + first), largest);
  largest = warp_max(largest);
  if (lane_index() == 0) warp_largest[threadIdx.x / kWarpThreads] = largest;
  synchronize_staging();
#pragma unroll
  for (const float part : warp_largest) largest = fmaxf(largest, part);

  std::byte* codes = arguments.rounded + std::int64_t{blockIdx.x} * layout.columns;
  for (int first = threadIdx.x * kThreadInputs; first < layout.columns; first += kThreads * kThreadInputs)
    *reinterpret_cast<uint4*>(codes + first) = codes_of(load_aligned(row + first), kLargestCode / largest);
  if (threadIdx.x > 0) return;
  reinterpret_cast<float*>(arguments.rounded + layout.scales_byte())[blockIdx.x] =
      largest * (1 / kLargestCode) * arguments.row_scale();
}

}  // namespace

void round_rows(const Queue& queue, const Gemm& gemm, int columns, void* rounded) {
  const Grid grid{dim3(gemm.input.tokens), kThreads, 2 * columns};
  const RowArguments arguments{{gemm.input, static_cast<std::byte*>(rounded), gemm.output.row_scales},
                               columns};
  with_type(gemm.dtype, [&]<class T>() {
    if (gemm.input.norm_weight != nullptr) return launch<round_rows_kernel<T, true>>(queue, grid, arguments);
    launch<round_rows_kernel<T, false>>(queue, grid, arguments);
  });
}

void round_input(const Queue& queue, const Gemm& gemm, void* rounded) {
  with_type(gemm.dtype, [&]<class T>() {
    launch<round_input_kernel<T>>(
        queue, {dim3(gemm.input.tokens), kThreads},
        Arguments{gemm.input, static_cast<std::byte*>(rounded), gemm.output.row_scales});
  });
}

}  // namespace halfbyte::cuda
