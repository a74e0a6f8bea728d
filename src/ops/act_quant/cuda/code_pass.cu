// Makes a GEMM's operand of codes that the tensor cores cannot take as they are. A block takes four rows.
#include "device/cuda/ptx/griddepcontrol.cuh"
#include "ops/act_quant/cuda/rank_sum.cuh"

namespace halfbyte::cuda::act_quant {
namespace {

constexpr int kThreads = 128;
constexpr int kBlockRows = 4;

template <class T>
__device__ void widen(const CodePass& pass, int first_row) {
  const Codes& codes = pass.codes;
  for (int column = threadIdx.x * 8; column < codes.width; column += kThreads * 8) {
    std::uint32_t words[kBlockRows];
    float scales[kBlockRows];
#pragma unroll
    for (int i = 0; i < kBlockRows; ++i) {
      const std::int64_t row = min(first_row + i, pass.rows - 1);
      words[i] = *reinterpret_cast<const std::uint32_t*>(codes.data + row * codes.stride + column / 2);
      scales[i] = codes.scales[row * codes.groups() + (column >> codes.group_shift())];
    }
#pragma unroll
    for (int i = 0; i < kBlockRows; ++i) {
      Eight v = decode_nibbles(codes.type, words[i]);
      v.update([&](float value, int) { return value * scales[i]; });
      if (first_row + i >= pass.rows) continue;
      *reinterpret_cast<uint4*>(pass.out + (first_row + i) * pass.out_stride + 2 * column) = pack<T>(v);
    }
  }
}

__device__ inline void align(const CodePass& pass, int first_row) {
  for (int row = first_row; row < min(first_row + kBlockRows, pass.rows); ++row) {
    for (int column = threadIdx.x; column < pass.codes.width; column += kThreads) {
      pass.out[row * pass.out_stride + column] = pass.codes.data[row * pass.codes.stride + column];
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads) code_pass_kernel(const __grid_constant__ CodePass pass) {
  ptx::griddepcontrol_launch_dependents();
  ptx::griddepcontrol_wait();
  sum_ranks<T, 26>(pass.rank_sum, pass.rows, gridDim.x);
  if (pass.out == nullptr) return;
  if (bits_of(pass.codes.type) == 4) return widen<T>(pass, blockIdx.x * kBlockRows);
  align(pass, blockIdx.x * kBlockRows);
}

}  // namespace

void run(const Queue& queue, const CodePass& pass, DType dtype) {
  const Grid grid{dim3(ceil_div(pass.rows, kBlockRows)), kThreads};
  with_type(dtype, [&]<class T>() { launch<code_pass_kernel<T>>(queue, grid, pass); });
}

}  // namespace halfbyte::cuda::act_quant
