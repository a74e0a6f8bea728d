#include "ops/rwkv/cuda_products.h"

#include "cuda/rwkv/kernels.h"
#include "ops/rwkv/choice.h"

namespace halfbyte::rwkv {

void launch_products(const ProductsCall& call) {
  const GpuInfo& gpu = gpu_info(call.products[0].x.device);
  const ProductKernel kernel = product_kernel(call, gpu);
#ifdef HALFBYTE_HOPPER
  if (kernel == ProductKernel::wgmma) return cuda::wgmma_products(call, product_splits(call, gpu));
#endif
  kernel == ProductKernel::few_rows ? cuda::few_row_products(call) : cuda::tiled_products(call);
}

}  // namespace halfbyte::rwkv
