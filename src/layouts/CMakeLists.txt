target_sources(halfbyte PRIVATE join.cpp matrix.cpp)
