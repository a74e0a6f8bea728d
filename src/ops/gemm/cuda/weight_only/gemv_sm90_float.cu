// For E2M1 and E4M3 codes.
#include "ops/gemm/cuda/weight_only/gemv_sm90.cuh"

namespace halfbyte::cuda {

void launch_float_gemv(const Queue& queue, std::span<const Gemm> gemms, const KernelConfig& config) {
  if (gemms.front().layout.bits == 4) return launch_gemv_for<4, Codes::floats>(queue, gemms, config);
  launch_gemv_for<8, Codes::floats>(queue, gemms, config);
}

}  // namespace halfbyte::cuda
