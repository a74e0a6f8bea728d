// For integer codes and dense weights.
#include "ops/gemm/cuda/weight_only/gemv_sm90.cuh"

namespace halfbyte::cuda {

void launch_gemv(const Queue& queue, std::span<const Gemm> gemms, const KernelConfig& config) {
  if (gemms.front().layout.float_codes) return launch_float_gemv(queue, gemms, config);
  with_bits(gemms.front().layout.bits,
            [&]<int kBits>() { launch_gemv_for<kBits, Codes::integers>(queue, gemms, config); });
}

}  // namespace halfbyte::cuda
