target_sources(halfbyte PRIVATE matrix.cpp)
