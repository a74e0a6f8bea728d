target_sources(halfbyte PRIVATE rounding.cpp)
