// Each width has its own translation unit, so that they compile in parallel.
#include "ops/gemm/cuda/weight_only/wgmma_sm90.cuh"

namespace halfbyte::cuda {
template void launch_wgmma<16>(const Queue&, const Gemm&, const KernelConfig&);
}
