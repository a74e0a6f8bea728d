find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module
             OPTIONAL_COMPONENTS Development.SABIModule)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB binding_sources CONFIGURE_DEPENDS *.cpp)
nanobind_add_module(_core STABLE_ABI NB_SUPPRESS_WARNINGS NB_DOMAIN halfbyte ${binding_sources}
                    ${PROJECT_SOURCE_DIR}/python/halfbyte/bench/native/binding.cpp)
target_include_directories(_core PRIVATE .)
target_link_libraries(_core PRIVATE halfbyte_bench halfbyte_internal)
target_compile_definitions(_core PRIVATE HALFBYTE_VERSION="${PROJECT_VERSION}")
if(LINUX)
  # Keeps the static CUDA runtime apart from the one that a framework in the same process has loaded.
  target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)
endif()

# The type stub is generated from the extension, so the two cannot differ.
set(stub ${CMAKE_CURRENT_BINARY_DIR}/_core.pyi)
nanobind_add_stub(halfbyte_stub MODULE _core OUTPUT ${stub} PYTHON_PATH $<TARGET_FILE_DIR:_core> DEPENDS _core)

install(TARGETS _core LIBRARY DESTINATION halfbyte COMPONENT python EXCLUDE_FROM_ALL)
install(FILES ${stub} DESTINATION halfbyte COMPONENT python EXCLUDE_FROM_ALL)

# A plain CMake build completes the package in the source tree, for PYTHONPATH=python.
set(package ${PROJECT_SOURCE_DIR}/python/halfbyte)
if(NOT SKBUILD)
  add_custom_command(TARGET halfbyte_stub POST_BUILD VERBATIM
                     COMMAND ${CMAKE_COMMAND} -E copy_if_different $<TARGET_FILE:_core> ${stub} ${package})
elseif(SKBUILD_STATE STREQUAL "editable")
  add_custom_command(TARGET halfbyte_stub POST_BUILD VERBATIM
                     COMMAND ${CMAKE_COMMAND} -E copy_if_different ${stub} ${package})
endif()
