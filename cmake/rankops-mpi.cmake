# rankops::mpi, where MPI is found. It uses MPI's C interface alone.
if(TARGET rankops::mpi)
  return()
endif()

# Even with QUIET, FindMPI lets pkg-config print that MPI is missing.
set(rankops_log_level ${CMAKE_MESSAGE_LOG_LEVEL})
set(CMAKE_MESSAGE_LOG_LEVEL WARNING)
find_package(MPI QUIET COMPONENTS CXX)
set(CMAKE_MESSAGE_LOG_LEVEL ${rankops_log_level})
if(MPI_CXX_FOUND)
  add_library(rankops::mpi INTERFACE IMPORTED GLOBAL)
  target_link_libraries(rankops::mpi INTERFACE rankops::rankops MPI::MPI_CXX)
endif()
