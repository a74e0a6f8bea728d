target_sources(halfbyte PRIVATE awq.cpp compressed_tensors.cpp fields.cpp gptq.cpp join.cpp matrix.cpp parsed.cpp
  stored.cpp)
