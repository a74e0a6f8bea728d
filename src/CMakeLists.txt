# Every source file below this folder is part of the library. Its name says which builds have it:
#
#   cuda/**.cu             kernels, for every GPU target; with `_sm90` in the name, for sm_90a alone
#   cuda/**.cpp            needs CUDA, but for pack*.cpp: packing is tested everywhere
#   cuda_*.cpp elsewhere   needs CUDA, but for *_choice.cpp and *_cost.cpp: so is kernel choice
file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cpp)
set(cuda_host_sources ${host_sources})
list(FILTER cuda_host_sources INCLUDE REGEX "^cuda/|/cuda_[^/]*$")
list(FILTER cuda_host_sources EXCLUDE REGEX "/pack[^/]*$|_(choice|cost)\\.cpp$")
list(REMOVE_ITEM host_sources ${cuda_host_sources})
target_sources(halfbyte PRIVATE ${host_sources})

# Left to itself the compiler fuses multiplies and adds differently in each tile size, and a row's bits would
# depend on its batch.
set(isa_sources ${host_sources})
list(FILTER isa_sources INCLUDE REGEX "^cpu/isa/")
set_source_files_properties(${isa_sources} TARGET_DIRECTORY halfbyte PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
# On AArch64, GCC moves a block's loads to its start before it assigns registers, and then spills the sums.
set_property(SOURCE cpu/isa/neon.cpp TARGET_DIRECTORY halfbyte APPEND PROPERTY
  COMPILE_OPTIONS $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
set_source_files_properties(bench/environment.cpp TARGET_DIRECTORY halfbyte PROPERTIES
  COMPILE_DEFINITIONS HALFBYTE_COMPILER="${CMAKE_CXX_COMPILER_ID}-${CMAKE_CXX_COMPILER_VERSION}")

if(NOT HALFBYTE_WITH_CUDA)
  return()
endif()

target_sources(halfbyte PRIVATE ${cuda_host_sources})
set_source_files_properties(core/cuda_runtime.cpp TARGET_DIRECTORY halfbyte PROPERTIES
  COMPILE_DEFINITIONS HALFBYTE_CUDA_ARCHITECTURES="${HALFBYTE_CUDA_TARGET_TEXT}")

file(GLOB_RECURSE portable_kernels CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} cuda/*.cu)
set(hopper_kernels ${portable_kernels})
list(FILTER hopper_kernels INCLUDE REGEX "_sm90")
list(REMOVE_ITEM portable_kernels ${hopper_kernels})
if("90a" IN_LIST HALFBYTE_CUDA_TARGETS)
  set_property(SOURCE ${cuda_host_sources} ${portable_kernels} ${hopper_kernels} TARGET_DIRECTORY halfbyte
               APPEND PROPERTY COMPILE_DEFINITIONS HALFBYTE_HOPPER)
else()
  set(hopper_kernels "")
endif()

if(HALFBYTE_CUDA STREQUAL "EMULATED")
  add_subdirectory(${PROJECT_SOURCE_DIR}/tests/emulator ${PROJECT_BINARY_DIR}/emulator)
  return()
endif()

target_sources(halfbyte PRIVATE ${portable_kernels} ${hopper_kernels})
set_source_files_properties(${portable_kernels} TARGET_DIRECTORY halfbyte PROPERTIES
  COMPILE_OPTIONS "${HALFBYTE_GENCODE}")
set_source_files_properties(${hopper_kernels} TARGET_DIRECTORY halfbyte PROPERTIES
  COMPILE_OPTIONS -gencode=arch=compute_90a,code=sm_90a)
target_link_libraries(halfbyte PRIVATE CUDA::cudart_static)
set_target_properties(halfbyte PROPERTIES CUDA_STANDARD 20 CUDA_STANDARD_REQUIRED ON)
target_compile_options(halfbyte PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
