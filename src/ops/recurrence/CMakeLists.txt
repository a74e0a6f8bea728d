halfbyte_sources(halfbyte
  HOST recurrence.cpp reference.cpp cuda/choice.cpp
  SIMD cpu/recurrence.cpp
  CUDA_HOST cuda/recurrence.cpp
  CUDA cuda/update_divided_heads.cu cuda/update_one_token.cu cuda/update_whole_heads.cu)
