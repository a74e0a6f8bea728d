halfbyte_sources(halfbyte
  HOST experts.cpp packing.cpp public_experts.cpp reference.cpp
  SIMD cpu/kernels.cpp
  CUDA_HOST cuda/routed_gemv.cpp
  CUDA cuda/combine.cu cuda/dispatch.cu cuda/reorder.cu
  HOPPER cuda/routed_gemv_sm90.cu)
