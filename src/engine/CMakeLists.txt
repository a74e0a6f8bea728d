target_sources(halfbyte PRIVATE engine.cpp model.cpp page_pool.cpp runner.cpp)
