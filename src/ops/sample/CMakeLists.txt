halfbyte_sources(halfbyte
  HOST reference.cpp sample.cpp
  SIMD cpu/sample.cpp
  CUDA cuda/penalize.cu cuda/sample.cu)
