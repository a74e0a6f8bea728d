halfbyte_sources(halfbyte
  HOST call_checks.cpp linear.cpp packing.cpp public_linear.cpp reference.cpp reference_epilogue.cpp
    reference_w4a4_w8a8.cpp svdq_linear.cpp svdq_mlp.cpp weight_checks.cpp cpu/panels.cpp cpu/w4a4_w8a8/linear.cpp
    cpu/w4a4_w8a8/weights.cpp cpu/weight_only/linear.cpp cuda/w4a4_w8a8/choice.cpp cuda/w4a4_w8a8/pack.cpp
    cuda/weight_only/choice.cpp cuda/weight_only/cost.cpp cuda/weight_only/pack.cpp cuda/weight_only/pack_floats.cpp
  SIMD cpu/w4a4_w8a8/gemm.cpp cpu/weight_only/gemm.cpp
  CUDA_HOST cuda/w4a4_w8a8/launch.cpp cuda/w4a4_w8a8/linear.cpp cuda/weight_only/linear.cpp
    cuda/weight_only/upload.cpp
  CUDA cuda/w4a4_w8a8/expand_weights.cu cuda/w4a4_w8a8/gemv.cu cuda/w4a4_w8a8/linear_attention.cu
    cuda/w4a4_w8a8/mma_sm80.cu cuda/weight_only/gather_weight_rows.cu cuda/weight_only/mma_sm80.cu
    cuda/weight_only/mma_sm80_float.cu cuda/weight_only/pack_tiles.cu cuda/weight_only/prepare_input.cu
  HOPPER cuda/w4a4_w8a8/wgmma_sm90.cu cuda/weight_only/gemv_sm90.cu cuda/weight_only/wgmma_sm90_16bit.cu
    cuda/weight_only/wgmma_sm90_4bit.cu cuda/weight_only/wgmma_sm90_8bit.cu cuda/weight_only/gemv_sm90_float.cu
    cuda/weight_only/wgmma_sm90_e2m1.cu cuda/weight_only/wgmma_sm90_e4m3.cu cuda/weight_only/fp8_sm90.cu
    cuda/weight_only/round_input.cu cuda/weight_only/wgmma_sm90_4bit_fp8.cu)
