cmake_minimum_required(VERSION 3.25)
project(halfbyte_example LANGUAGES CXX)

find_package(halfbyte 0.1 REQUIRED)

add_executable(example main.cpp)
target_link_libraries(example PRIVATE halfbyte::halfbyte)

# Only because this program makes a stream and GPU buffers of its own.
if(halfbyte_WITH_CUDA)
  target_link_libraries(example PRIVATE CUDA::cudart_static)
  target_compile_definitions(example PRIVATE WITH_CUDA)
endif()
