add_executable(checkpoint_tests main.cpp)
target_link_libraries(checkpoint_tests PRIVATE quick_tests counted_allocations rankops::checkpoint)
# It takes far longer to optimise than to run. Not by target_compile_options, which would come
# before the -Og of quick_tests.
set_source_files_properties(main.cpp PROPERTIES COMPILE_OPTIONS -O0)
target_compile_definitions(checkpoint_tests PRIVATE RANKOPS_TEST_DIRECTORY="${PROJECT_SOURCE_DIR}/test")
foreach(call close flock fsync mkdir open pread rename unlink write)
  target_link_options(checkpoint_tests PRIVATE LINKER:--wrap=${call})
endforeach()

foreach(name round_trips refusals damage hostile failures keyed_life warm_start kills accidents
             feed feed_failures feed_readers feed_accidents feed_memory)
  add_test(NAME checkpoint.${name} COMMAND checkpoint_tests [${name}])
endforeach()

# A sanitizer reports nothing from a process that is killed, may hang in a fork of several threads,
# and MPI has its own tests under it.
if(NOT RANKOPS_SANITIZE)
  add_test(NAME checkpoint.feed_kills COMMAND checkpoint_tests [feed_kills])
  add_test(NAME checkpoint.feed_forks COMMAND checkpoint_tests [feed_forks])
endif()
if(TARGET rankops::mpi AND NOT RANKOPS_SANITIZE)
  target_link_libraries(checkpoint_tests PRIVATE rankops::mpi)
  target_compile_definitions(checkpoint_tests PRIVATE RANKOPS_TEST_MPIEXEC="${MPIEXEC_EXECUTABLE}")
  add_test(NAME checkpoint.mpi COMMAND checkpoint_tests [mpi],[feed_mpi])
  add_test(NAME checkpoint.mpi_kills CONFIGURATIONS Huge COMMAND checkpoint_tests [mpi_kills])
  add_test(NAME checkpoint.mpi_trials
    COMMAND ${MPIEXEC_EXECUTABLE} -n 3 $<TARGET_FILE:checkpoint_tests> trials-on-mpi mpi_trials)
  set_tests_properties(checkpoint.mpi checkpoint.mpi_kills checkpoint.mpi_trials PROPERTIES
    ENVIRONMENT "${RANKOPS_MPI_ENVIRONMENT}" PROCESSORS 2)
elseif(NOT RANKOPS_SANITIZE)
  rankops_add_skipped_test(checkpoint.mpi "MPI is missing")
endif()

if(RANKOPS_TEST_CUDA)
  add_executable(checkpoint_on_device on_device.cu)
  target_link_libraries(checkpoint_on_device PRIVATE rankops::cuda)
elseif(TARGET rankops_emulation)
  set_source_files_properties(on_device.cu PROPERTIES LANGUAGE CXX)
  add_executable(checkpoint_on_device on_device.cu)
  target_link_libraries(checkpoint_on_device PRIVATE rankops_unoptimised_emulation)
  target_link_libraries(rankops_cuda_headers PRIVATE rankops::checkpoint)
endif()
if(TARGET checkpoint_on_device)
  target_include_directories(checkpoint_on_device PRIVATE ..)
  target_link_libraries(checkpoint_on_device PRIVATE rankops::checkpoint)
  add_test(NAME checkpoint.on_device COMMAND checkpoint_on_device)
  set_tests_properties(checkpoint.on_device PROPERTIES SKIP_REGULAR_EXPRESSION "no GPU is available")
endif()
