# halfbyte_sources(target [HOST files] [SIMD files] [CUDA_HOST files] [CUDA files] [HOPPER files])
#
#   HOST       is in every build. Packing for a GPU and choosing its kernels belong here: they are tested everywhere.
#   SIMD       is compiled once for each instruction set of the CPU, which HALFBYTE_ISA names.
#   CUDA_HOST  is host code that needs the CUDA runtime.
#   CUDA       is compiled for every GPU target, with any HALFBYTE_CUDA_OPTIONS.
#   HOPPER     is compiled for sm_90a alone, and only if that is a target.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  set(HALFBYTE_ISAS portable avx2 avx512)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  set(HALFBYTE_ISAS portable neon)
else()
  set(HALFBYTE_ISAS portable)
endif()

# A static library of the project's own code.
function(halfbyte_library target)
  add_library(${target} STATIC ${ARGN})
  target_link_libraries(${target} PRIVATE $<BUILD_INTERFACE:halfbyte_internal> OpenMP::OpenMP_CXX)
  set_target_properties(${target} PROPERTIES CUDA_STANDARD 20 CUDA_STANDARD_REQUIRED ON)
  if(HALFBYTE_WITH_CUDA AND NOT HALFBYTE_CUDA STREQUAL "EMULATED")
    target_link_libraries(${target} PRIVATE CUDA::cudart_static)
  endif()
  foreach(isa IN LISTS HALFBYTE_ISAS)
    add_library(${target}_${isa} OBJECT)
    target_link_libraries(${target}_${isa} PRIVATE halfbyte_internal)
    target_compile_definitions(${target}_${isa} PRIVATE
      HALFBYTE_ISA=${isa} HALFBYTE_ISA_HEADER="device/cpu/isa/${isa}.h")
    # Left to itself the compiler fuses multiplies and adds differently in each tile size, and a row's bits would
    # depend on its batch. On AArch64, GCC moves a block's loads to its start, and then spills the accumulators.
    target_compile_options(${target}_${isa} PRIVATE -ffp-contract=off
      $<$<AND:$<STREQUAL:${isa},neon>,$<CXX_COMPILER_ID:GNU>>:-fno-schedule-insns>)
    target_sources(${target} PRIVATE $<TARGET_OBJECTS:${target}_${isa}>)
  endforeach()
endfunction()

function(halfbyte_sources target)
  cmake_parse_arguments(PARSE_ARGV 1 listed "" "" "HOST;SIMD;CUDA_HOST;CUDA;HOPPER")
  foreach(kind IN ITEMS HOST SIMD CUDA_HOST CUDA HOPPER)
    list(TRANSFORM listed_${kind} PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
    # For the builds of tests/ that use another compiler.
    foreach(file IN LISTS listed_${kind})
      file(RELATIVE_PATH file ${PROJECT_SOURCE_DIR} ${file})
      file(APPEND ${PROJECT_BINARY_DIR}/sources.mk "${target}_${kind} += ${file}\n")
    endforeach()
  endforeach()

  target_sources(${target} PRIVATE ${listed_HOST})
  foreach(isa IN LISTS HALFBYTE_ISAS)
    target_sources(${target}_${isa} PRIVATE ${listed_SIMD})
  endforeach()
  if(NOT HALFBYTE_WITH_CUDA)
    return()
  endif()
  if(NOT "90a" IN_LIST HALFBYTE_CUDA_TARGETS)
    set(listed_HOPPER "")
  endif()
  target_sources(${target} PRIVATE ${listed_CUDA_HOST})
  if(HALFBYTE_CUDA STREQUAL "EMULATED")
    set_property(GLOBAL APPEND PROPERTY HALFBYTE_KERNELS ${listed_CUDA} ${listed_HOPPER})
    return()
  endif()
  target_sources(${target} PRIVATE ${listed_CUDA} ${listed_HOPPER})
  set_source_files_properties(${listed_CUDA} TARGET_DIRECTORY ${target} PROPERTIES
    COMPILE_OPTIONS "${HALFBYTE_GENCODE};${HALFBYTE_CUDA_OPTIONS}")
  set_source_files_properties(${listed_HOPPER} TARGET_DIRECTORY ${target} PROPERTIES
    COMPILE_OPTIONS -gencode=arch=compute_90a,code=sm_90a)
endfunction()

list(JOIN HALFBYTE_ISAS " " isas)
file(WRITE ${PROJECT_BINARY_DIR}/sources.mk "ISAS := ${isas}\n")
