halfbyte_sources(halfbyte
  HOST delta_net.cpp recurrence.cpp reference.cpp cuda/choice.cpp
  SIMD cpu/delta_net.cpp cpu/recurrence.cpp
  CUDA_HOST cuda/recurrence.cpp
  CUDA cuda/delta_net_chunks.cu cuda/delta_net_steps.cu cuda/update_chunks.cu cuda/update_divided_heads.cu
    cuda/update_one_token.cu cuda/update_whole_heads.cu)
