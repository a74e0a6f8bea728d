halfbyte_sources(halfbyte
  HOST scale.cpp
  SIMD cpu/scale.cpp
  CUDA cuda/scale.cu)
