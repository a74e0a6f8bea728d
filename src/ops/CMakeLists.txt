target_sources(halfbyte PRIVATE cpu_linear.cpp decoder_ops.cpp linear.cpp packed_linear.cpp tensor_checks.cpp)
