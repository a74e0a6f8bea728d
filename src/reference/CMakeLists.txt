target_sources(halfbyte PRIVATE attention.cpp linear.cpp products.cpp random_matrix.cpp tokens.cpp)
