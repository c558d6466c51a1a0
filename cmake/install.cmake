# The installed package: headers and sources only, so it serves any compiler and can be moved.
include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_DATADIR}/cmake/rankops)

install(DIRECTORY include/rankops cuda/rankops TYPE INCLUDE)
install(DIRECTORY cmake/dispatch DESTINATION ${package_dir})
install(DIRECTORY docs TYPE DOC)
install(FILES README.md TYPE DOC)
if(RANKOPS_FETCHED_HEADERS)
  set(fetched_dir ${CMAKE_INSTALL_INCLUDEDIR}/rankops-dependencies)
  install(DIRECTORY ${RANKOPS_FETCHED_HEADERS} DESTINATION ${fetched_dir})
  target_include_directories(rankops INTERFACE $<INSTALL_INTERFACE:${fetched_dir}>)
endif()

install(TARGETS rankops EXPORT rankops-targets)
install(EXPORT rankops-targets NAMESPACE rankops:: DESTINATION ${package_dir})
configure_package_config_file(cmake/rankops-config.cmake.in rankops-config.cmake
  INSTALL_DESTINATION ${package_dir})
write_basic_package_version_file(rankops-config-version.cmake
  COMPATIBILITY AnyNewerVersion ARCH_INDEPENDENT)
install(FILES
  ${PROJECT_BINARY_DIR}/rankops-config.cmake
  ${PROJECT_BINARY_DIR}/rankops-config-version.cmake
  cmake/rankops-optional-headers.cmake
  cmake/rankops-dispatch.cmake
  cmake/rankops-mpi.cmake
  cuda/rankops-cuda.cmake
  DESTINATION ${package_dir})

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_PACKAGE_FILE_NAME rankops-${PROJECT_VERSION})
  include(CPack)
endif()
