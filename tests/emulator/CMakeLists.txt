# Builds the kernels into the library for the emulator, in place of nvcc and the CUDA runtime.
# Each is copied with the constructs rewritten that no header can define. ptx.h stands for device/cuda/ptx/.
get_property(kernel_files GLOBAL PROPERTY HALFBYTE_KERNELS)
file(GLOB_RECURSE headers CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/*.cuh)
file(GLOB assembly ${PROJECT_SOURCE_DIR}/src/device/cuda/ptx/*)
list(REMOVE_ITEM headers ${assembly})
foreach(file IN LISTS kernel_files headers)
  file(RELATIVE_PATH copy ${PROJECT_SOURCE_DIR} ${file})
  string(REGEX REPLACE "\\.cu$" ".cpp" copy ${CMAKE_CURRENT_BINARY_DIR}/${copy})
  cmake_path(GET copy PARENT_PATH folder)
  file(MAKE_DIRECTORY ${folder})
  add_custom_command(OUTPUT ${copy} DEPENDS ${file} rewrite.sed
    COMMAND sed -E -f ${CMAKE_CURRENT_SOURCE_DIR}/rewrite.sed ${file} > ${copy})
  list(APPEND kernels ${copy})
endforeach()

add_library(halfbyte_emulator OBJECT bulk_copies.cpp machine.cpp runtime_api.cpp tensor_cores.cpp ${kernels})
target_include_directories(halfbyte_emulator PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/src)
target_link_libraries(halfbyte_emulator PRIVATE halfbyte_internal CUDA::toolkit)

# A misaligned vector access faults on a GPU, so it traps here. Warnings are the business of nvcc's build.
set_source_files_properties(${kernels} PROPERTIES COMPILE_OPTIONS
  "-include;${CMAKE_CURRENT_SOURCE_DIR}/ptx.h;-O1;-w;-fno-strict-aliasing;-ffp-contract=off;-fsanitize=alignment;-fsanitize-undefined-trap-on-error")

set_source_files_properties(${PROJECT_SOURCE_DIR}/src/device/cuda/graph.cpp ${PROJECT_SOURCE_DIR}/src/device/cuda/launch.cpp
  TARGET_DIRECTORY halfbyte PROPERTIES HEADER_FILE_ONLY ON)
target_sources(halfbyte PRIVATE $<TARGET_OBJECTS:halfbyte_emulator>)
target_link_libraries(halfbyte PUBLIC CUDA::toolkit)
