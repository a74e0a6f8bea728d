cmake_minimum_required(VERSION 3.25)
project(halfbyte VERSION 0.1.0 LANGUAGES CXX)

set(HALFBYTE_CUDA AUTO CACHE STRING "Build the CUDA back end: ON, OFF, or AUTO (if nvcc is found)")
set(HALFBYTE_CUDA_ARCHITECTURES "" CACHE STRING
    "GPU targets, such as 80;90a. Default: the visible GPU, else 80;90a")
option(HALFBYTE_PYTHON "Build the Python extension" OFF)
set(HALFBYTE_TESTS OFF CACHE STRING "Build the C++ tests: ON, OFF, or AUTO (if GoogleTest is found or can be fetched)")
option(HALFBYTE_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_program(HALFBYTE_CCACHE ccache)
if(HALFBYTE_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${HALFBYTE_CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${HALFBYTE_CCACHE})
endif()
list(PREPEND CMAKE_CUDA_COMPILER_LAUNCHER sh ${PROJECT_SOURCE_DIR}/cmake/compile-kernel)

include(cmake/cuda.cmake)
include(cmake/sources.cmake)
find_package(OpenMP REQUIRED COMPONENTS CXX)

# Settings for the project's own code: the library, its bindings and its tests.
add_library(halfbyte_internal INTERFACE)
target_include_directories(halfbyte_internal INTERFACE include src python/halfbyte)
target_compile_definitions(halfbyte_internal INTERFACE HALFBYTE_CUDA=$<BOOL:${HALFBYTE_WITH_CUDA}>)
if("90a" IN_LIST HALFBYTE_CUDA_TARGETS)
  target_compile_definitions(halfbyte_internal INTERFACE HALFBYTE_HOPPER)
endif()
target_compile_options(halfbyte_internal INTERFACE
  $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>"
  "$<$<AND:$<COMPILE_LANGUAGE:CXX>,$<BOOL:${HALFBYTE_WERROR}>>:-Werror>"
  "$<$<AND:$<COMPILE_LANGUAGE:CUDA>,$<BOOL:${HALFBYTE_WERROR}>>:-Werror=all-warnings;-Xcompiler=-Wall,-Werror>")

halfbyte_library(halfbyte)
add_library(halfbyte::halfbyte ALIAS halfbyte)
target_include_directories(halfbyte PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(halfbyte PUBLIC cxx_std_20)
target_link_libraries(halfbyte PRIVATE ${CMAKE_DL_LIBS})

add_subdirectory(src)
if(HALFBYTE_PYTHON OR HALFBYTE_TESTS)
  add_subdirectory(python/halfbyte/bench/native)
endif()
if(HALFBYTE_CUDA STREQUAL "EMULATED")
  add_subdirectory(tests/emulator)
else()
  include(cmake/install.cmake)
endif()

if(HALFBYTE_PYTHON)
  add_subdirectory(bindings)
endif()
if(HALFBYTE_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
