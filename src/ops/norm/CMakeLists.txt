halfbyte_sources(halfbyte
  HOST norm.cpp reference.cpp cuda/choice.cpp
  SIMD cpu/norm.cpp
  CUDA cuda/norms.cu cuda/shift_one_token.cu)
