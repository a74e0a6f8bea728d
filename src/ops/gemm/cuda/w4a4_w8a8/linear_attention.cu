// The second half of linear attention. A block adds the parts of one head's sums in a fixed order, and
// applies them to some of a batch item's tokens, one to a thread.
#include "device/cuda/ptx/griddepcontrol.cuh"
#include "ops/act_quant/cuda/values.cuh"
#include "ops/gemm/cuda/w4a4_w8a8/kernels.h"

namespace halfbyte::cuda::act_quant {
namespace {

constexpr int kThreads = 256;
constexpr int kHead = LinearAttention::kHeadSize;

/// Each of an item's blocks adds all parts again, so there are few.
constexpr int kMaxItemBlocks = 8;

/// The grid is (items * heads, blocks of an item).
template <class T>
__global__ void __launch_bounds__(kThreads)
    attention_pass_kernel(const __grid_constant__ AttentionPass pass) {
  __shared__ alignas(16) float sums[AttentionPass::kSums];
  const Tiling& tiling = pass.tiling;
  const int heads = tiling.seam / kHead;
  const std::int64_t item = blockIdx.x / heads;
  const int head = blockIdx.x % heads;
  ptx::griddepcontrol_launch_dependents();
  ptx::griddepcontrol_wait();

  for (int i = threadIdx.x; i < AttentionPass::kSums; i += kThreads) {
    float sum = 0;
#pragma unroll 8
    for (int tile = 0; tile < tiling.item_tiles(); ++tile) {
      sum += pass.parts[((item * tiling.item_tiles() + tile) * heads + head) * AttentionPass::kSums + i];
    }
    sums[i] = sum;
    if (pass.sums != nullptr && blockIdx.y == 0)
      pass.sums[std::int64_t{blockIdx.x} * AttentionPass::kSums + i] = sum;
  }
  __syncthreads();

  for (int token = blockIdx.y * kThreads + threadIdx.x; token < tiling.item_tokens;
       token += gridDim.y * kThreads) {
    const std::int64_t row = item * tiling.item_tokens + token;
    Eight query[kHead / 8];
#pragma unroll
    for (int i = 0; i < kHead / 8; ++i) query[i] = load<T>(pass.y, row, head * kHead + 8 * i);
    const auto dot = [&](int j) {
      float sum = 0;
#pragma unroll
      for (int i = 0; i < kHead; ++i) sum = fmaf(sums[j * kHead + i], query[i / 8][i % 8], sum);
      return sum;
    };
    const float factor = __frcp_rn(dot(kHead) + pass.epsilon);
#pragma unroll 1
    for (int first = 0; first < kHead; first += 8) {
      Eight out;
      out.update([&](float, int j) { return dot(first + j) * factor; });
      store<T>(pass.y, row, head * kHead + first, out);
    }
  }
}

}  // namespace

void run(const Queue& queue, const AttentionPass& pass, DType dtype) {
  const Tiling& tiling = pass.tiling;
  const dim3 blocks(tiling.tokens / tiling.item_tokens * (tiling.seam / kHead),
                    std::min(ceil_div(tiling.item_tokens, kThreads), kMaxItemBlocks));
  with_type(dtype, [&]<class T>() { launch<attention_pass_kernel<T>>(queue, {blocks, kThreads}, pass); });
}

}  // namespace halfbyte::cuda::act_quant
