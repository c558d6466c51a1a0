# Flags for our own tests, examples and benchmarks. None of them reaches a consumer.
set(RANKOPS_SANITIZE "" CACHE STRING "Sanitizers for the tests, such as address,undefined")
if(RANKOPS_SANITIZE)
  add_compile_options(
    "$<$<COMPILE_LANGUAGE:CXX>:-fsanitize=${RANKOPS_SANITIZE};-fno-sanitize-recover=all>")
  add_link_options(-fsanitize=${RANKOPS_SANITIZE})
  # The same tests thus cover both forms of that code, and this one need not be optimised.
  add_compile_definitions(RANKOPS_CHECKPOINT_HEADER_ONLY)
endif()
if(RANKOPS_SANITIZE MATCHES "address")
  add_compile_definitions(RANKOPS_DETAIL_GUARD_SCRATCH)
  # GCC compiles checks much sooner as calls. ASan reports a null pointer by itself.
  add_compile_options("$<$<COMPILE_LANG_AND_ID:CXX,GNU>:--param=asan-instrumentation-with-call-threshold=0>"
    "$<$<COMPILE_LANGUAGE:CXX>:-fno-sanitize=null,vptr>")
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

set(RANKOPS_WARNINGS -Wall -Wextra -Wpedantic -Wconversion -Wshadow -Werror)
add_library(rankops_warnings INTERFACE)
target_compile_options(rankops_warnings INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:${RANKOPS_WARNINGS}>")
foreach(target rankops_dispatch rankops_files rankops_kernels_baseline rankops_kernels_avx2
    rankops_kernels_avx512 rankops_kernels_avx512_dots)
  if(TARGET ${target})
    target_compile_options(${target} PRIVATE ${RANKOPS_WARNINGS})
  endif()
endforeach()

find_package(MPI QUIET COMPONENTS CXX)
# Open MPI has to be told that more ranks than cores, and the root user of a container, are meant.
set(RANKOPS_MPI_ENVIRONMENT
  OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
  OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1)

option(RANKOPS_TEST_QUICK "Test only the CPU library, and only on this processor" OFF)
option(RANKOPS_TEST_CUDA "Build the CUDA tests, examples and benchmark with nvcc" OFF)
option(RANKOPS_TEST_EMULATION "Build them for the host, against stand-ins for CUDA" OFF)
if(RANKOPS_TEST_CUDA)
  if(NOT TARGET rankops::nccl)
    message(FATAL_ERROR "RANKOPS_TEST_CUDA needs CUDA 12.4 or later, and NCCL; NCCL_ROOT helps find it")
  endif()
  find_package(CUDAToolkit REQUIRED)
  if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
    set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
  endif()
  if(NOT CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES 90)
  endif()
  enable_language(CUDA)
  # The build type's -O only reaches host code, where tests would take longer to compile than to run.
  set(CMAKE_CUDA_FLAGS_RELEASE "")
  set(CMAKE_COMPILE_WARNING_AS_ERROR ON)
  add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wall,-Wextra,-Wconversion,-Wshadow>")
endif()
