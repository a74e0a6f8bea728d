halfbyte_sources(halfbyte
  HOST attention.cpp plan.cpp reference.cpp
  SIMD cpu/attention.cpp
  CUDA_HOST cuda/attention.cpp
  CUDA cuda/append.cu cuda/decode.cu cuda/merge_splits.cu cuda/prompt_sm80.cu
  HOPPER cuda/prompt_sm90.cu)
