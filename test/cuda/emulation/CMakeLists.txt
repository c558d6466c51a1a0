# The product's own .cuh files, compiled as C++ against stand-ins for CUDA, cuBLAS, CUB and NCCL.
set(cuda_headers ${PROJECT_SOURCE_DIR}/cuda)

add_library(rankops_emulation STATIC cublas.cpp grid.cpp nccl.cpp runtime.cpp)
target_include_directories(rankops_emulation SYSTEM PUBLIC include)
target_include_directories(rankops_emulation PUBLIC ${cuda_headers})
target_link_libraries(rankops_emulation PUBLIC rankops::rankops rankops_warnings)
target_compile_definitions(rankops_emulation PUBLIC RANKOPS_TEST_EMULATED)
target_compile_options(rankops_emulation
  PUBLIC -Wno-unknown-pragmas -fno-strict-aliasing
  PRIVATE -O1
  INTERFACE -O0 -g1)

rankops_write_unity_source(${CMAKE_CURRENT_BINARY_DIR}/emulated_tests.cpp
  ${CMAKE_CURRENT_SOURCE_DIR}/emulation_test.cpp)
add_executable(rankops_emulated_tests ${CMAKE_CURRENT_BINARY_DIR}/emulated_tests.cpp)
target_link_libraries(rankops_emulated_tests PRIVATE rankops_cuda_test_support rankops_emulation)
add_test(NAME cuda.emulated COMMAND rankops_emulated_tests)

file(CONFIGURE OUTPUT example.cpp CONTENT "#include \"${example}\"\n")
add_executable(rankops_emulated_example ${CMAKE_CURRENT_BINARY_DIR}/example.cpp)
target_link_libraries(rankops_emulated_example PRIVATE rankops_emulation)
add_test(NAME cuda.emulated_example COMMAND rankops_emulated_example)

# Each header compiles alone.
file(GLOB_RECURSE headers CONFIGURE_DEPENDS RELATIVE ${cuda_headers} ${cuda_headers}/*.cuh)
add_library(rankops_cuda_headers OBJECT)
target_link_libraries(rankops_cuda_headers PRIVATE rankops_emulation)
foreach(header IN LISTS headers)
  file(CONFIGURE OUTPUT alone/${header}.cpp CONTENT "#include \"${header}\"\n")
  target_sources(rankops_cuda_headers PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/alone/${header}.cpp)
endforeach()

# Builds planted_fault.cpp against a copy of the GEMM kernel in which `wrong` stands for `right`.
# The test passes if the program then prints `symptom`.
function(rankops_plant name right wrong symptom)
  set(kernel rankops/cuda/detail/products/gemm_tile.cuh)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${cuda_headers}/${kernel})
  file(READ ${cuda_headers}/${kernel} code)
  string(FIND "${code}" "${right}" at)
  if(at EQUAL -1)
    message(FATAL_ERROR "${kernel} has no '${right}' in which to plant the fault ${name}")
  endif()
  string(REPLACE "${right}" "${wrong}" code "${code}")
  file(CONFIGURE OUTPUT ${name}/${kernel} CONTENT "@code@" @ONLY)
  add_executable(rankops_planted_${name} planted_fault.cpp)
  target_include_directories(rankops_planted_${name} BEFORE PRIVATE
    ${CMAKE_CURRENT_BINARY_DIR}/${name})
  target_link_libraries(rankops_planted_${name} PRIVATE rankops_emulation)
  add_test(NAME cuda.planted.${name} COMMAND rankops_planted_${name})
  set_tests_properties(cuda.planted.${name} PROPERTIES PASS_REGULAR_EXPRESSION "${symptom}")
endfunction()

rankops_plant(nothing "#pragma once" "#pragma once" "right result")
rankops_plant(missing_barrier "__syncthreads();  // the panels are whole" "" "wrong result")
if(RANKOPS_SANITIZE MATCHES "address")
  rankops_plant(off_by_one "row < rows;" "row <= rows;" "heap-buffer-overflow")
endif()
if(RANKOPS_SANITIZE MATCHES "undefined")
  rankops_plant(misaligned_load "= factor.lines.has_quads()" "= true" "misaligned address")
endif()
