halfbyte_sources(halfbyte
  HOST experts.cpp packing.cpp public_experts.cpp reference.cpp
  SIMD cpu/kernels.cpp
  CUDA cuda/combine.cu cuda/dispatch.cu cuda/reorder.cu
  HOPPER cuda/few_tokens_sm90.cu)
