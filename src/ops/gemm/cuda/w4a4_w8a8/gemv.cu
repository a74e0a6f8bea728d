// The W8A8 GEMM for few tokens, where the tile kernels would leave most multiprocessors idle.
//
// It is transposed, as the weight-only GEMMs are, and shares their epilogue. A block takes 16 channels and
// its warps divide K. Both operands go from memory straight into fragments: the order of K is free.
#include "device/cuda/ptx/griddepcontrol.cuh"
#include "device/cuda/ptx/mma.cuh"
#include "ops/gemm/cuda/epilogue.cuh"
#include "ops/gemm/cuda/w4a4_w8a8/kernels.h"

namespace halfbyte::cuda::act_quant {
namespace {

constexpr int kWarps = 8;
constexpr int kChannels = 16;
constexpr int kStepBytes = 64;
constexpr int kBatch = 4;  ///< The steps whose weights are loaded together.

struct Arguments {
  Operand activations;
  Operand weights;
  const float* scales;
  const std::int32_t* zero_terms;
  Output output;
};

/// The weights are zeros wherever a vector of activations runs past the end of its row.
__device__ inline uint4 load_vector(const Operand& operand, int row, int offset) {
  if (row >= operand.rows || offset >= operand.bytes) return {};
  return *reinterpret_cast<const uint4*>(static_cast<const std::byte*>(operand.data) + row * operand.stride +
                                         offset);
}

/// The grid is (channels / 16, tokens / kTokens).
template <class T, int kTokens>
__global__ void __launch_bounds__(kWarps* kWarpThreads)
    gemv_kernel(const __grid_constant__ Arguments arguments) {
  __shared__ int parts[kWarps][kTokens / 2][kWarpThreads];
  const int warp = warp_index();
  const int first_token = blockIdx.y * kTokens;
  const Place origin = first_place(first_token, blockIdx.x * kChannels);
  const ChannelAffine affine[] = {arguments.output.affine[origin.channel],
                                  arguments.output.affine[origin.channel + 1]};
  ptx::griddepcontrol_launch_dependents();

  uint4 weights[kBatch][2];
  const auto load_weights = [&](int offset) {
#pragma unroll
    for (int i = 0; i < 2 * kBatch; ++i) {
      weights[i / 2][i % 2] =
          load_vector(arguments.weights, stored_row(origin.channel) + i % 2, offset + i / 2 * kStepBytes);
    }
  };
  constexpr int kStride = kWarps * kBatch * kStepBytes;
  const int lane_offset = lane_index() % 4 * 16;
  load_weights(warp * kBatch * kStepBytes + lane_offset);
  ptx::griddepcontrol_wait();

  int accumulators[kTokens / 2] = {};
  for (int offset = warp * kBatch * kStepBytes; offset < arguments.activations.bytes; offset += kStride) {
#pragma unroll
    for (int step = 0; step < kBatch; ++step) {
      const uint4(&a)[2] = weights[step];
#pragma unroll
      for (int octet = 0; octet < kTokens / 8; ++octet) {
        const uint4 b = load_vector(arguments.activations, first_token + 8 * octet + lane_index() / 4,
                                    offset + step * kStepBytes + lane_offset);
        ptx::mma_m16n8k32(accumulators + 4 * octet, {a[0].x, a[1].x, a[0].y, a[1].y}, b.x, b.y);
        ptx::mma_m16n8k32(accumulators + 4 * octet, {a[0].z, a[1].z, a[0].w, a[1].w}, b.z, b.w);
      }
    }
    load_weights(offset + kStride + lane_offset);
  }

#pragma unroll
  for (int i = 0; i < kTokens / 2; ++i) parts[warp][i][lane_index()] = accumulators[i];
  __syncthreads();
  if (warp >= kTokens / 8) return;

  // A warp finishes eight tokens.
  float scaled[4];
  const Place place{origin.token + 8 * warp, origin.channel};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    int sum = arguments.zero_terms != nullptr ? -arguments.zero_terms[origin.channel + i / 2] : 0;
#pragma unroll
    for (int part = 0; part < kWarps; ++part) sum += parts[part][4 * warp + i][lane_index()];
    // In the order of the tile kernels, so that all have the same bits.
    const float row_scale = arguments.scales[min(place.token + i % 2, arguments.output.tokens - 1)];
    const ChannelAffine channel = affine[i / 2];
    scaled[i] = fmaf(static_cast<float>(sum) * channel.scale, row_scale, channel.bias);
  }
  ScaleAndBias unchanged;
  unchanged.values = {1, 0, 1, 0};
  finish_linear<T>(arguments.output, unchanged, scaled, place, arguments.output.tokens);
}

template <class T, int kTokens>
void launch_gemv(const Queue& queue, const Arguments& arguments) {
  const dim3 blocks(ceil_div(arguments.output.channels, kChannels),
                    ceil_div(arguments.output.tokens, kTokens));
  launch<gemv_kernel<T, kTokens>>(queue, {blocks, kWarps * kWarpThreads}, arguments);
}

}  // namespace

void launch_gemv(const Queue& queue, const Gemm& gemm, const Output& output, DType dtype) {
  const Arguments arguments{gemm.activations, gemm.weights, gemm.activation_scales, gemm.zero_terms, output};
  with_type(dtype, [&]<class T>() {
    if (output.tokens <= 8) return launch_gemv<T, 8>(queue, arguments);
    launch_gemv<T, 32>(queue, arguments);
  });
}

}  // namespace halfbyte::cuda::act_quant
