find_package(GTest)
if(NOT GTest_FOUND)
  message(FATAL_ERROR "halfbyte: the C++ tests need GoogleTest. Install it with `apt install libgtest-dev` or "
                      "`dnf install gtest-devel`, or add the folder it is installed in to CMAKE_PREFIX_PATH.")
endif()

file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS *.cpp)
add_executable(halfbyte_tests ${test_sources})
target_include_directories(halfbyte_tests PRIVATE .)
target_compile_options(halfbyte_tests PRIVATE -O1)
target_link_libraries(halfbyte_tests PRIVATE halfbyte_bench halfbyte_internal GTest::gtest_main OpenMP::OpenMP_CXX)
add_test(NAME halfbyte_tests COMMAND halfbyte_tests)
