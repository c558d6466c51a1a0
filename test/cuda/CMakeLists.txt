# The CUDA back end's tests are built in two ways: by nvcc for a GPU, and by the host compiler
# against the stand-ins in emulation/.

# All tests go into one translation unit, so that each kernel is compiled once.
function(rankops_include_all output)
  file(GLOB own_tests CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/test/cuda/*_test.cpp ${ARGN})
  list(PREPEND own_tests ${RANKOPS_OPERATOR_TESTS})
  list(JOIN own_tests "\"\n#include \"" lines)
  file(CONFIGURE OUTPUT ${output} CONTENT "#include \"${lines}\"\n")
endfunction()

add_library(rankops_cuda_test_support INTERFACE)
target_link_libraries(rankops_cuda_test_support INTERFACE rankops_test_support)
target_compile_definitions(rankops_cuda_test_support INTERFACE
  RANKOPS_TEST_BACKEND="cuda/cuda_backend.hpp")

if(RANKOPS_TEST_EMULATION OR RANKOPS_SANITIZE MATCHES "address")
  add_subdirectory(emulation)
endif()

if(RANKOPS_TEST_CUDA)
  rankops_include_all(gpu_tests.cu)
  add_executable(rankops_gpu_tests ${CMAKE_CURRENT_BINARY_DIR}/gpu_tests.cu)
  target_link_libraries(rankops_gpu_tests PRIVATE rankops_cuda_test_support rankops::nccl)
  add_test(NAME cuda.host COMMAND rankops_gpu_tests [host])
  add_test(NAME cuda.gpu COMMAND rankops_gpu_tests ~[host])
  set_tests_properties(cuda.gpu PROPERTIES SKIP_REGULAR_EXPRESSION "there is no GPU")

  add_library(rankops_older_gpus OBJECT older_gpus.cu)
  target_link_libraries(rankops_older_gpus PRIVATE rankops::cuda)
  set_target_properties(rankops_older_gpus PROPERTIES CUDA_ARCHITECTURES 75-real)  # ./run portability has sm_80
endif()

if(RANKOPS_SANITIZE)
  return()
endif()
if(NOT TARGET rankops::nccl)
  rankops_add_skipped_test(cuda.consumer "the CUDA toolkit or NCCL is missing")
  return()
endif()
find_package(CUDAToolkit QUIET)
string(REPLACE ";" "\;" prefixes "${CMAKE_PREFIX_PATH}")
add_test(NAME cuda.consumer
  COMMAND ${CMAKE_CTEST_COMMAND}
    --build-and-test ${CMAKE_CURRENT_SOURCE_DIR}/consumer ${CMAKE_CURRENT_BINARY_DIR}/consumer
    --build-generator ${CMAKE_GENERATOR} --build-noclean
    --build-options
      -DRANKOPS_CHECKOUT=${PROJECT_SOURCE_DIR} "-DCMAKE_PREFIX_PATH=${prefixes}"
      -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER} -DCMAKE_CUDA_COMPILER=${CUDAToolkit_NVCC_EXECUTABLE}
      -DCMAKE_CUDA_ARCHITECTURES=80
      -DNCCL_INCLUDE_DIR=${NCCL_INCLUDE_DIR} -DNCCL_LIBRARY=${NCCL_LIBRARY}
    --test-command consumer)
