halfbyte_sources(halfbyte
  HOST gather.cpp
  SIMD cpu/gather.cpp
  CUDA cuda/gather_rows.cu)
