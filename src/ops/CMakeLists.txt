target_sources(halfbyte PRIVATE cpu_linear.cpp decoder_ops.cpp linear.cpp packed_linear.cpp products.cpp tensor_checks.cpp)
target_sources(halfbyte PRIVATE cuda_linear_choice.cpp cuda_linear_cost.cpp)
if(HALFBYTE_WITH_CUDA)
  target_sources(halfbyte PRIVATE cuda_linear.cpp)
endif()
target_sources(halfbyte PRIVATE kv_cache/checks.cpp kv_cache/device_tables.cpp kv_cache/kv_cache.cpp
                                kv_cache/page_book.cpp kv_cache/page_store.cpp)
