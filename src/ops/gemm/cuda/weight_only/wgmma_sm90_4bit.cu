// Each width has its own translation unit, so that they compile in parallel.
#include "ops/gemm/cuda/weight_only/wgmma_sm90.cuh"

namespace halfbyte::cuda {
template void wgmma_product<4>(const Queue&, const Product&, const KernelConfig&);
}
