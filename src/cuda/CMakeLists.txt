# Packing is host code, so it is built and tested everywhere.
target_sources(halfbyte PRIVATE linear/pack.cpp)
if(NOT HALFBYTE_WITH_CUDA)
  return()
endif()

set(portable_kernels
  attention/append.cu
  attention/decode.cu
  attention/merge_splits.cu
  attention/prefill.cu
  linear/gather_weight_rows.cu
  linear/mma_sm80.cu
  linear/prepare_input.cu
  linear/randomize_weights.cu
  memory/gather_rows.cu
  memory/streaming_read.cu
  products/products.cu
  sampling/sample.cu)
set(hopper_kernels
  linear/gemv_sm90.cu
  linear/wgmma_sm90_4bit.cu
  linear/wgmma_sm90_8bit.cu
  linear/wgmma_sm90_16bit.cu)

target_sources(halfbyte PRIVATE attention/attention.cpp common/launch.cpp common/tensor_map.cpp ${portable_kernels})
set_source_files_properties(${portable_kernels} TARGET_DIRECTORY halfbyte PROPERTIES
  COMPILE_OPTIONS "${HALFBYTE_GENCODE}")
if("90a" IN_LIST HALFBYTE_CUDA_TARGETS)
  target_sources(halfbyte PRIVATE ${hopper_kernels})
  set_source_files_properties(${hopper_kernels} TARGET_DIRECTORY halfbyte PROPERTIES
    COMPILE_OPTIONS -gencode=arch=compute_90a,code=sm_90a)
  target_compile_definitions(halfbyte PRIVATE HALFBYTE_HOPPER)
endif()
set_target_properties(halfbyte PROPERTIES CUDA_STANDARD 20 CUDA_STANDARD_REQUIRED ON)
target_compile_options(halfbyte PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
