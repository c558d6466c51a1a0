# Flags for our own tests, examples and benchmarks. None of them reaches a consumer.
set(RANKOPS_SANITIZE "" CACHE STRING "Sanitizers for the tests, such as address,undefined")
if(RANKOPS_SANITIZE)
  add_compile_options(
    "$<$<COMPILE_LANGUAGE:CXX>:-fsanitize=${RANKOPS_SANITIZE};-fno-sanitize-recover=all>")
  add_link_options(-fsanitize=${RANKOPS_SANITIZE})
endif()
if(RANKOPS_SANITIZE MATCHES "address")
  add_compile_definitions(RANKOPS_DETAIL_GUARD_SCRATCH)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

set(RANKOPS_WARNINGS -Wall -Wextra -Wpedantic -Wconversion -Wshadow -Werror)
add_library(rankops_warnings INTERFACE)
target_compile_options(rankops_warnings INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:${RANKOPS_WARNINGS}>")
foreach(target rankops_dispatch rankops_kernels_baseline rankops_kernels_avx2 rankops_kernels_avx512)
  if(TARGET ${target})
    target_compile_options(${target} PRIVATE ${RANKOPS_WARNINGS})
  endif()
endforeach()

find_package(MPI QUIET COMPONENTS CXX)
# Open MPI has to be told that more ranks than cores, and the root user of a container, are meant.
set(RANKOPS_MPI_ENVIRONMENT
  OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
  OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1)
