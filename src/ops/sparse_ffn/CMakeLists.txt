halfbyte_sources(halfbyte
  HOST channel_mix.cpp input_rows.cpp reference.cpp
  SIMD cpu/channel_mix.cpp
  CUDA cuda/sparse_channel_mix.cu cuda/square_positive.cu)
