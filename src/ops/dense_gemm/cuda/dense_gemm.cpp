#include "ops/dense_gemm/cuda/kernels.h"

namespace halfbyte::cuda {

void products(const rwkv::ProductsCall& call) {
  using rwkv::ProductKernel;
  const GpuInfo& gpu = gpu_info(call.products[0].x.device);
  const ProductKernel kernel = product_kernel(call, gpu);
#ifdef HALFBYTE_HOPPER
  if (kernel == ProductKernel::wgmma) return wgmma_products(call, product_splits(call, gpu));
#endif
  kernel == ProductKernel::few_rows ? few_row_products(call) : tiled_products(call);
}

}  // namespace halfbyte::cuda
