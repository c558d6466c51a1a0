# Defines rankops::cuda if the CUDA toolkit is found, and rankops::nccl if NCCL is found too.
#
# Both the source tree and the installed package include this file, after they have defined
# rankops::rankops and set RANKOPS_CUDA_INCLUDE_DIR. Enabling the CUDA language, and with it the
# choice of architectures and of the runtime library, is left to the consumer.

function(rankops_add_gpu_targets)
  find_package(CUDAToolkit QUIET)
  if(NOT CUDAToolkit_FOUND OR TARGET rankops::cuda)
    return()
  endif()
  # A project without CUDA has no use for the reason why a target is missing.
  set(level VERBOSE)
  if(CMAKE_CUDA_COMPILER)
    set(level STATUS)
  endif()
  if(CUDAToolkit_VERSION VERSION_LESS 12.4 OR NOT TARGET CUDA::cublas)
    message(${level} "rankops: no rankops::cuda, which needs CUDA 12.4 or later with cuBLAS "
      "(found ${CUDAToolkit_VERSION})")
    return()
  endif()
  add_library(rankops::cuda INTERFACE IMPORTED GLOBAL)
  set_target_properties(rankops::cuda PROPERTIES IMPORTED_NO_SYSTEM ON)  # keep its warnings visible
  target_include_directories(rankops::cuda INTERFACE "${RANKOPS_CUDA_INCLUDE_DIR}")
  target_link_libraries(rankops::cuda INTERFACE rankops::rankops CUDA::cublas)
  # cxx_std_20 does not reach .cu files, and older CMake does not know that nvcc has C++20.
  if(CMAKE_VERSION VERSION_GREATER_EQUAL 3.25.2)
    target_compile_features(rankops::cuda INTERFACE cuda_std_20)
  else()
    target_compile_options(rankops::cuda INTERFACE $<$<COMPILE_LANGUAGE:CUDA>:-std=c++20>)
  endif()

  find_path(NCCL_INCLUDE_DIR nccl.h
    HINTS ${NCCL_ROOT} ENV NCCL_ROOT ${CUDAToolkit_INCLUDE_DIRS} PATH_SUFFIXES include)
  find_library(NCCL_LIBRARY NAMES nccl libnccl.so.2
    HINTS ${NCCL_ROOT} ENV NCCL_ROOT ${CUDAToolkit_LIBRARY_DIR} ${CUDAToolkit_BIN_DIR}/..
    PATH_SUFFIXES lib lib64)
  mark_as_advanced(NCCL_INCLUDE_DIR NCCL_LIBRARY)
  if(NCCL_INCLUDE_DIR AND NCCL_LIBRARY)
    add_library(rankops::nccl INTERFACE IMPORTED GLOBAL)
    target_include_directories(rankops::nccl SYSTEM INTERFACE "${NCCL_INCLUDE_DIR}")
    target_link_libraries(rankops::nccl INTERFACE rankops::cuda "${NCCL_LIBRARY}")
  else()
    message(${level} "rankops: no rankops::nccl, as NCCL was not found; NCCL_ROOT helps find it")
  endif()
endfunction()

rankops_add_gpu_targets()
