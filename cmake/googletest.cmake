# Gives the target GTest::gtest_main, from the installed GoogleTest or else from a download.
# Without either, HALFBYTE_TESTS=AUTO leaves the target undefined, and ON is an error.

set(HALFBYTE_GOOGLETEST_URL https://github.com/google/googletest/archive/refs/tags/release-1.12.1.tar.gz
    CACHE STRING "Where GoogleTest 1.12.1 is fetched from if none is installed")
set(expected_hash 81964fe578e9bd7c94dfdb09c8e4d6e6759e19967e397dbea48d1c10e45d0df2)

find_package(GTest QUIET)
if(GTest_FOUND)
  return()
endif()

# FetchContent would make a failed download fatal, so it is given a file that is already here.
set(archive ${CMAKE_CURRENT_BINARY_DIR}/googletest-${expected_hash}.tar.gz)
if(NOT EXISTS ${archive})
  file(DOWNLOAD ${HALFBYTE_GOOGLETEST_URL} ${archive}.partial STATUS status TIMEOUT 60)
  list(POP_FRONT status code cause)
  if(code EQUAL 0)
    file(SHA256 ${archive}.partial hash)
    set(cause "its SHA-256 is ${hash}, not ${expected_hash}")
    if(hash STREQUAL expected_hash)
      file(RENAME ${archive}.partial ${archive})
    endif()
  endif()
  file(REMOVE ${archive}.partial)
endif()

if(NOT EXISTS ${archive})
  string(CONCAT problem "GoogleTest is not installed, and ${HALFBYTE_GOOGLETEST_URL} could not be fetched: ${cause}. "
                        "Install it with `apt install libgtest-dev` or `dnf install gtest-devel`.")
  if(NOT HALFBYTE_TESTS STREQUAL "AUTO")
    message(FATAL_ERROR "halfbyte: ${problem}")
  endif()
  message(STATUS "halfbyte: The C++ tests are skipped. ${problem}")
  return()
endif()

include(FetchContent)
set(BUILD_GMOCK OFF)
set(INSTALL_GTEST OFF)
set(CMAKE_POLICY_DEFAULT_CMP0077 NEW)  # Its option() then keeps those two.
FetchContent_Declare(googletest URL ${archive} URL_HASH SHA256=${expected_hash})
FetchContent_MakeAvailable(googletest)
