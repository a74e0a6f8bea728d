halfbyte_sources(halfbyte
  HOST reference.cpp sample.cpp
  SIMD cpu/sample.cpp
  CUDA cuda/adjust.cu cuda/logprobs.cu cuda/sample.cu)
