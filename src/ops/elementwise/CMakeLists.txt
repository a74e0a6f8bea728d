halfbyte_sources(halfbyte
  HOST elementwise.cpp
  SIMD cpu/elementwise.cpp
  CUDA cuda/elementwise.cu)
