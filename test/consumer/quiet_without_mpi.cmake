# Configures CHECKOUT in BUILD as if MPI were not installed, and fails if that is mentioned.
file(REMOVE_RECURSE ${BUILD})
file(MAKE_DIRECTORY ${BUILD}/no_packages)
execute_process(COMMAND ${CMAKE_COMMAND} -E env PKG_CONFIG_LIBDIR=${BUILD}/no_packages
  ${CMAKE_COMMAND} -S ${CHECKOUT} -B ${BUILD} -DCMAKE_PREFIX_PATH=${PREFIX} -DMPI_SKIP_COMPILER_WRAPPER=ON
  -DCMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit=ON
  OUTPUT_VARIABLE printed ERROR_VARIABLE printed COMMAND_ERROR_IS_FATAL ANY)
file(STRINGS ${BUILD}/CMakeCache.txt found REGEX "^MPI_CXX_HEADER_DIR:PATH=/")
if(found OR printed MATCHES "mpi-cxx|MPI")
  message(FATAL_ERROR "MPI should have been missing, in silence:\n${found}\n${printed}")
endif()
