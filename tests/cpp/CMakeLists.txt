find_package(GTest REQUIRED)

file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS *.cpp)
add_executable(halfbyte_tests ${test_sources})
target_include_directories(halfbyte_tests PRIVATE .)
target_compile_options(halfbyte_tests PRIVATE -O1)
target_link_libraries(halfbyte_tests PRIVATE halfbyte halfbyte_internal GTest::gtest_main OpenMP::OpenMP_CXX)
add_test(NAME halfbyte_tests COMMAND halfbyte_tests)
