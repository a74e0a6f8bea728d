target_sources(halfbyte PRIVATE attention.cpp linear.cpp random_matrix.cpp tokens.cpp)
