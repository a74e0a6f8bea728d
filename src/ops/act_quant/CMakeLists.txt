halfbyte_sources(halfbyte
  HOST act_quant.cpp reference.cpp
  SIMD cpu/act_quant.cpp
  CUDA_HOST cuda/launch.cpp
  CUDA cuda/code_pass.cu cuda/group_pass.cu cuda/norm_pass.cu cuda/row_pass.cu
  HOPPER cuda/fp8_pass_sm90.cu)
