set(isa_sources isa/avx2.cpp isa/avx512.cpp isa/portable.cpp)
target_sources(halfbyte PRIVATE
  attention.cpp kernels.cpp linear.cpp packed_weights.cpp products.cpp streaming_read.cpp threads.cpp tokens.cpp
  ${isa_sources})

# Left to itself the compiler fuses multiplies and adds differently in each tile size, and a row's bits would
# depend on its batch.
set_source_files_properties(${isa_sources} TARGET_DIRECTORY halfbyte PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
