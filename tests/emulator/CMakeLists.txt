# Builds the kernels into the library for the emulator, in place of nvcc and the CUDA runtime.
file(GLOB_RECURSE kernel_files CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/src
     ${PROJECT_SOURCE_DIR}/src/*.cu ${PROJECT_SOURCE_DIR}/src/*.cuh)
list(FILTER kernel_files EXCLUDE REGEX "^cuda/ptx/")
foreach(file IN LISTS kernel_files)
  string(REGEX REPLACE "\\.cu$" ".cpp" copy ${CMAKE_CURRENT_BINARY_DIR}/${file})
  cmake_path(GET copy PARENT_PATH folder)
  file(MAKE_DIRECTORY ${folder})
  add_custom_command(OUTPUT ${copy} DEPENDS ${PROJECT_SOURCE_DIR}/src/${file} rewrite.sed
    COMMAND sed -E -f ${CMAKE_CURRENT_SOURCE_DIR}/rewrite.sed ${PROJECT_SOURCE_DIR}/src/${file} > ${copy})
  list(APPEND kernels ${copy})
endforeach()

add_library(halfbyte_emulator OBJECT bulk_copies.cpp machine.cpp runtime_api.cpp tensor_cores.cpp ${kernels})
target_include_directories(halfbyte_emulator PRIVATE ${CMAKE_CURRENT_BINARY_DIR} ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(halfbyte_emulator PRIVATE halfbyte_internal CUDA::toolkit)
target_compile_definitions(halfbyte_emulator PRIVATE HALFBYTE_HOPPER)

# A misaligned vector access faults on a GPU, so it traps here. Warnings are the business of nvcc's build.
set_source_files_properties(${kernels} PROPERTIES COMPILE_OPTIONS
  "-include;${CMAKE_CURRENT_SOURCE_DIR}/ptx.h;-O1;-w;-fno-strict-aliasing;-ffp-contract=off;-fsanitize=alignment;-fsanitize-undefined-trap-on-error")

set_source_files_properties(${PROJECT_SOURCE_DIR}/src/cuda/common/launch.cpp TARGET_DIRECTORY halfbyte PROPERTIES
  HEADER_FILE_ONLY ON)
target_sources(halfbyte PRIVATE $<TARGET_OBJECTS:halfbyte_emulator>)
target_link_libraries(halfbyte PRIVATE CUDA::toolkit)
