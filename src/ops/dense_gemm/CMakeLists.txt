halfbyte_sources(halfbyte
  HOST dense_gemm.cpp reference.cpp cuda/choice.cpp
  SIMD cpu/dense_gemm.cpp
  CUDA_HOST cuda/dense_gemm.cpp
  CUDA cuda/few_rows.cu cuda/mma_sm80.cu
  HOPPER cuda/wgmma_sm90.cu)
