# The product's own .cuh files, compiled as C++ against stand-ins for CUDA, cuBLAS, CUB and NCCL.
set(cuda_headers ${PROJECT_SOURCE_DIR}/cuda)
set(examples ${PROJECT_SOURCE_DIR}/docs/examples)

add_library(rankops_emulation STATIC cublas.cpp grid.cpp memory.cpp nccl.cpp runtime.cpp warp.cpp)
set_target_properties(rankops_emulation PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_include_directories(rankops_emulation SYSTEM PUBLIC include)
target_include_directories(rankops_emulation PUBLIC shadow ${cuda_headers})
target_link_libraries(rankops_emulation PUBLIC rankops::rankops rankops_warnings)
target_compile_definitions(rankops_emulation PUBLIC RANKOPS_TEST_EMULATED)
target_compile_options(rankops_emulation PUBLIC -Wno-unknown-pragmas -fno-strict-aliasing)

# Tests take longer to optimise than to run.
add_library(rankops_unoptimised_emulation INTERFACE)
target_link_libraries(rankops_unoptimised_emulation INTERFACE rankops_emulation)
target_compile_options(rankops_unoptimised_emulation INTERFACE -O0 -g1)

rankops_include_all(emulated_tests.cpp ${CMAKE_CURRENT_SOURCE_DIR}/*_test.cpp)
add_executable(rankops_emulated_tests ${CMAKE_CURRENT_BINARY_DIR}/emulated_tests.cpp)
target_link_libraries(rankops_emulated_tests PRIVATE
  rankops_cuda_test_support rankops_unoptimised_emulation)
foreach(shard 0 1)
  add_test(NAME cuda.emulated.${shard}
    COMMAND rankops_emulated_tests --order lex --shard-count 2 --shard-index ${shard})
endforeach()
add_test(NAME cuda.emulated.tf32_override COMMAND rankops_emulated_tests [tf32])
set_tests_properties(cuda.emulated.tf32_override PROPERTIES ENVIRONMENT NVIDIA_TF32_OVERRIDE=1)

add_test(NAME cuda.old_architecture
  COMMAND ${CMAKE_CXX_COMPILER} -std=c++20 -fsyntax-only -x c++ -D__CUDA_ARCH__=520
    -I ${CMAKE_CURRENT_SOURCE_DIR}/include -I ${PROJECT_SOURCE_DIR}/include -I ${cuda_headers}
    ${cuda_headers}/rankops/cuda/context.cuh)
set_tests_properties(cuda.old_architecture PROPERTIES PASS_REGULAR_EXPRESSION "needs sm_70 or later")

# Each header compiles alone.
file(GLOB_RECURSE headers CONFIGURE_DEPENDS RELATIVE ${cuda_headers} ${cuda_headers}/*.cuh)
file(GLOB public_headers RELATIVE ${cuda_headers} ${cuda_headers}/rankops/cuda/*.cuh)
add_library(rankops_cuda_headers OBJECT)
target_link_libraries(rankops_cuda_headers PRIVATE rankops_unoptimised_emulation)
target_compile_options(rankops_cuda_headers PRIVATE -fno-sanitize=all)
foreach(header IN LISTS public_headers)
  file(CONFIGURE OUTPUT alone/${header}.cpp CONTENT "#include \"${header}\"\n")
  target_sources(rankops_cuda_headers PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/alone/${header}.cpp)
endforeach()

if(NOT RANKOPS_SANITIZE)
  set_source_files_properties(${examples}/clicks/on_cuda.cu ${examples}/cuda_training_step.cu
    PROPERTIES LANGUAGE CXX)
  add_executable(train_clicks_emulated ${examples}/clicks/on_cuda.cu)
  target_link_libraries(train_clicks_emulated PRIVATE click_log rankops_emulation)
  add_executable(training_step_emulated ${examples}/cuda_training_step.cu)
  target_link_libraries(training_step_emulated PRIVATE rankops_unoptimised_emulation)

  set_source_files_properties(${examples}/keyed_gpu/gpu_bags.cu PROPERTIES LANGUAGE CXX)
  add_executable(keyed_gpu_emulated ${examples}/keyed_gpu/main.cpp ${examples}/keyed_gpu/gpu_bags.cu)
  target_link_libraries(keyed_gpu_emulated PRIVATE rankops_unoptimised_emulation)
  add_test(NAME cuda.emulated.keyed_gpu COMMAND keyed_gpu_emulated)
  # By hand: each of the 8 columns has the errors (-1, -1, -1), then (0, -1/4, -1/4), and so on.
  set_tests_properties(cuda.emulated.keyed_gpu PROPERTIES
    PASS_REGULAR_EXPRESSION "^step 1: loss 12\nstep 2: loss 0.5\nstep 3: loss 0.1875\n$")
endif()

# Each test turns on one fault in a copy of the kernels, and passes if it shows as expected.
if(NOT Python3_FOUND)
  rankops_add_skipped_test(cuda.planted "Python is missing")
  return()
endif()
list(TRANSFORM headers PREPEND ${cuda_headers}/)
add_custom_command(OUTPUT faulty/rankops/cuda/detail/products/fragments.cuh
  COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/plant_faults.py ${cuda_headers} faulty
  DEPENDS plant_faults.py ${headers})
add_executable(rankops_planted planted_fault.cpp faulty/rankops/cuda/detail/products/fragments.cuh)
target_include_directories(rankops_planted BEFORE PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/faulty)
target_link_libraries(rankops_planted PRIVATE rankops_unoptimised_emulation)

function(rankops_expect fault symptom)
  add_test(NAME cuda.planted.${fault} COMMAND rankops_planted ${fault})
  set_tests_properties(cuda.planted.${fault} PROPERTIES PASS_REGULAR_EXPRESSION "${symptom}")
endfunction()

rankops_expect(nothing "right result")
rankops_expect(missing_barrier "wrong result")
rankops_expect(weights_unfinished "wrong result")
rankops_expect(swapped_fragments "wrong result")
rankops_expect(idle_lanes "never reach")
if(RANKOPS_SANITIZE MATCHES "address")
  rankops_expect(off_by_one "heap-buffer-overflow")
  rankops_expect(small_shared_memory "heap-buffer-overflow")
  rankops_expect(host_reads_device "use-after-poison")
endif()
if(RANKOPS_SANITIZE MATCHES "undefined")
  rankops_expect(misaligned_load "misaligned address")
endif()
