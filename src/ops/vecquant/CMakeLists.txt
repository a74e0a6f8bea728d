halfbyte_sources(halfbyte
  HOST reference.cpp vecquant.cpp
  SIMD cpu/vecquant.cpp
  CUDA cuda/vecquant.cu)
