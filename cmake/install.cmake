# `cmake --install` gives the static library, its headers and a package for find_package(halfbyte).
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/halfbyte)
configure_package_config_file(cmake/halfbyteConfig.cmake.in halfbyteConfig.cmake INSTALL_DESTINATION ${package_folder})
write_basic_package_version_file(halfbyteConfigVersion.cmake COMPATIBILITY SameMinorVersion)

install(TARGETS halfbyte EXPORT halfbyteTargets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/halfbyte TYPE INCLUDE)
install(EXPORT halfbyteTargets NAMESPACE halfbyte:: DESTINATION ${package_folder})
install(FILES ${PROJECT_BINARY_DIR}/halfbyteConfig.cmake ${PROJECT_BINARY_DIR}/halfbyteConfigVersion.cmake
        DESTINATION ${package_folder})
install(FILES LICENSE TYPE DOC)
