#include "ops/dense_gemm/cuda/kernels.h"

namespace halfbyte::cuda {

void products(const rwkv::ProductsCall& call) {
  using rwkv::DenseKernel;
  const GpuInfo& gpu = gpu_info(call.products[0].x.device);
  const DenseKernel kernel = dense_kernel(call, gpu);
#ifdef HALFBYTE_HOPPER
  if (kernel == DenseKernel::wgmma) return launch_dense_wgmma(call, dense_splits(call, gpu));
#endif
  kernel == DenseKernel::few_rows ? launch_few_rows(call) : launch_dense_mma(call);
}

}  // namespace halfbyte::cuda
