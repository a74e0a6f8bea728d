target_sources(halfbyte PRIVATE environment.cpp product_check.cpp timing.cpp
  vecquant_bench.cpp)
target_sources(halfbyte PRIVATE attention_bench.cpp linear_bench.cpp model_bench.cpp)
set_source_files_properties(environment.cpp TARGET_DIRECTORY halfbyte PROPERTIES
  COMPILE_DEFINITIONS HALFBYTE_COMPILER="${CMAKE_CXX_COMPILER_ID}-${CMAKE_CXX_COMPILER_VERSION}")
