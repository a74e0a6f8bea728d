target_sources(halfbyte PRIVATE check.cpp runtime.cpp tensor.cpp)
if(HALFBYTE_WITH_CUDA)
  target_sources(halfbyte PRIVATE cuda_runtime.cpp)
  set_source_files_properties(cuda_runtime.cpp TARGET_DIRECTORY halfbyte PROPERTIES
    COMPILE_DEFINITIONS HALFBYTE_CUDA_ARCHITECTURES="${HALFBYTE_CUDA_TARGET_TEXT}")
  target_link_libraries(halfbyte PRIVATE CUDA::cudart_static)
endif()
