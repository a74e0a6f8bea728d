target_sources(halfbyte PRIVATE
  decoder.cpp decoder_config.cpp decoder_plan.cpp decoder_weights.cpp random_decoder.cpp)
