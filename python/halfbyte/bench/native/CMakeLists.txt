# What `halfbyte bench` measures with. The extension and the tests link it, and the installed C++ library does not.
halfbyte_library(halfbyte_bench)
halfbyte_sources(halfbyte_bench
  HOST attention_bench.cpp environment.cpp experts_bench.cpp gemm_check.cpp linear_bench.cpp model_bench.cpp
    random_svdq.cpp random_weights.cpp recurrence_bench.cpp rwkv_bench.cpp svdq_bench.cpp timing.cpp
    vecquant_bench.cpp
  SIMD streaming_read.cpp
  CUDA random_layer.cu streaming_read.cu)
target_link_libraries(halfbyte_bench PUBLIC halfbyte)
set_source_files_properties(environment.cpp PROPERTIES
  COMPILE_DEFINITIONS HALFBYTE_COMPILER="${CMAKE_CXX_COMPILER_ID}-${CMAKE_CXX_COMPILER_VERSION}")
