find_package(Catch2 3 CONFIG QUIET)
if(NOT Catch2_FOUND)
  FetchContent_Declare(Catch2
    GIT_REPOSITORY https://github.com/catchorg/Catch2.git GIT_TAG v3.8.1 GIT_SHALLOW ON)
  FetchContent_MakeAvailable(Catch2)
endif()

add_library(rankops_test_support INTERFACE)
target_include_directories(rankops_test_support INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(rankops_test_support INTERFACE rankops::rankops rankops_warnings Catch2::Catch2WithMain)
# conda-forge's Catch2 needs a newer C++ run-time than the linker sees; the rpath finds it.
target_link_options(rankops_test_support INTERFACE $<$<PLATFORM_ID:Linux>:LINKER:--allow-shlib-undefined>)

function(rankops_add_skipped_test name reason)
  add_test(NAME ${name} COMMAND ${CMAKE_COMMAND} -E echo "skipped: ${reason}")
  set_tests_properties(${name} PROPERTIES SKIP_REGULAR_EXPRESSION "skipped")
endfunction()

find_package(Python3 QUIET)
function(rankops_add_python_test name script)
  if(Python3_FOUND)
    add_test(NAME ${name} COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/${script} ${ARGN})
  else()
    rankops_add_skipped_test(${name} "Python is missing")
  endif()
endfunction()

# Makes ${isa}_table: rankops::dispatch with only that table.
function(rankops_one_table isa)
  add_library(${isa}_table STATIC ${PROJECT_SOURCE_DIR}/test/isa/one_table.cpp $<TARGET_OBJECTS:rankops_kernels_${isa}>)
  target_compile_definitions(${isa}_table PUBLIC RANKOPS_DISPATCH PRIVATE RANKOPS_TEST_KERNELS=${isa}_kernels)
  target_link_libraries(${isa}_table PUBLIC rankops::rankops)
endfunction()

# Most tests reach the kernels through a table, so that those are compiled once and optimised, while
# the tests themselves compile quickly. isa/ and ./run portability use the header-only target.
add_library(quick_tests INTERFACE)
# Each compiler's quickest level: Clang's -Og is -O1, and GCC's -O0 writes too much code.
target_compile_options(quick_tests INTERFACE $<IF:$<CXX_COMPILER_ID:GNU>,-Og,-O0>)
if(RANKOPS_SANITIZE OR RANKOPS_TEST_QUICK)
  # Checks that need each local's address would keep the kernels' vectors out of registers, which takes
  # minutes to compile.
  if(RANKOPS_SANITIZE MATCHES "address")
    set(lighter -fno-sanitize-address-use-after-scope -fno-sanitize=alignment,object-size,pointer-overflow)
  endif()
  rankops_add_kernels(native -O1 -march=native ${lighter})
  rankops_one_table(native)
  target_link_libraries(quick_tests INTERFACE native_table rankops_test_support)
else()
  target_link_libraries(quick_tests INTERFACE rankops::dispatch rankops_test_support)
endif()

# Written once, against whichever back end RANKOPS_TEST_BACKEND names.
file(GLOB RANKOPS_OPERATOR_TESTS CONFIGURE_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/operators/*.cpp)
file(GLOB cpu_only_tests CONFIGURE_DEPENDS comm/*.cpp core/*.cpp cpu/*.cpp example/*.cpp)
if(RANKOPS_SANITIZE)
  # These take long to compile, and reach no memory of the library's that the others do not.
  list(FILTER cpu_only_tests EXCLUDE REGEX "/example/[^/]*$")
endif()

# Sets `result` to those of the files that have a line that matches `pattern`.
function(files_that_match result pattern)
  set(${result} "")
  foreach(source IN LISTS ARGN)
    file(STRINGS ${source} lines REGEX "${pattern}" LIMIT_COUNT 1)
    if(NOT lines STREQUAL "")
      list(APPEND ${result} ${source})
    endif()
  endforeach()
  set(${result} ${${result}} PARENT_SCOPE)
endfunction()
files_that_match(collective_tests "on_ranks\\(" ${RANKOPS_OPERATOR_TESTS} ${cpu_only_tests})

# Test files use the same templates, so in one translation unit they compile in about half the time.
# That is why each has a namespace of its own.
function(compile_together target)
  target_link_libraries(${target} PRIVATE quick_tests)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
endfunction()
# Its point is what the compiler finds with nothing else in sight.
set_source_files_properties(core/names.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

add_library(counted_allocations OBJECT support/allocations.cpp)
target_link_libraries(counted_allocations PRIVATE quick_tests)

function(add_cpu_tests)
  add_executable(cpu_tests ${ARGN})
  compile_together(cpu_tests)
  target_include_directories(cpu_tests PRIVATE ${PROJECT_SOURCE_DIR}/docs/examples)
  target_link_libraries(cpu_tests PRIVATE click_log counted_allocations rankops::dlpack)
endfunction()

# Tests are picked by their file's name, so that there is no list of tags that could miss one.
function(add_test_of_each_file)
  list(TRANSFORM ARGN REPLACE "^.*/|\\.cpp$" "" OUTPUT_VARIABLE names)
  list(REMOVE_DUPLICATES names)
  foreach(name IN LISTS names)
    add_test(NAME cpu.${name} COMMAND cpu_tests --filenames-as-tags "[#${name}]~[.]")
  endforeach()
  # Their ranks meet very often, which takes many times as long beside another test.
  set_tests_properties(cpu.keyed_ranks cpu.keyed_threads PROPERTIES PROCESSORS 3)
endfunction()

if(RANKOPS_SANITIZE STREQUAL "thread")
  files_that_match(threaded_tests "\\[threads\\]|(on|run)_ranks\\(" ${RANKOPS_OPERATOR_TESTS} ${cpu_only_tests})
  add_cpu_tests(${threaded_tests})
  add_test_of_each_file(${threaded_tests})
  add_executable(feed_readers feed/readers.cpp)
  target_link_libraries(feed_readers PRIVATE quick_tests rankops::checkpoint)
  set_source_files_properties(feed/readers.cpp PROPERTIES COMPILE_OPTIONS -O0)
  add_test(NAME feed.readers COMMAND feed_readers)
  return()
endif()

# First, because its files take longest to compile.
if(NOT RANKOPS_TEST_QUICK)
  add_subdirectory(cuda)
endif()
add_subdirectory(checkpoint)

# These run on every instruction set.
add_library(operator_objects OBJECT ${RANKOPS_OPERATOR_TESTS} cpu/sequence_attention.cpp)
compile_together(operator_objects)
add_test_of_each_file(${RANKOPS_OPERATOR_TESTS} ${cpu_only_tests})
list(FILTER cpu_only_tests EXCLUDE REGEX "/sequence_attention.cpp$")
add_cpu_tests($<TARGET_OBJECTS:operator_objects> ${cpu_only_tests})

if(RANKOPS_TEST_QUICK)
  return()
endif()

if(TARGET rankops::mpi)
  file(GLOB mpi_only_tests CONFIGURE_DEPENDS mpi/*.cpp)
  add_executable(mpi_tests ${mpi_only_tests})
  # The sanitizers and clang-tidy see these in cpu_tests already.
  if(NOT RANKOPS_SANITIZE AND NOT RANKOPS_TEST_EMULATION)
    target_sources(mpi_tests PRIVATE ${collective_tests})
  endif()
  compile_together(mpi_tests)
  target_compile_definitions(mpi_tests PRIVATE RANKOPS_TEST_BACKEND="mpi/mpi_backend.hpp")
  target_link_libraries(mpi_tests PRIVATE counted_allocations rankops::mpi)
  add_test(NAME mpi.quick COMMAND ${MPIEXEC_EXECUTABLE} -n 4 $<TARGET_FILE:mpi_tests> --order decl)
  add_test(NAME mpi.huge CONFIGURATIONS Huge COMMAND ${MPIEXEC_EXECUTABLE} -n 2 $<TARGET_FILE:mpi_tests> [huge])
  # Open MPI keeps memory until the process ends.
  set_tests_properties(mpi.quick mpi.huge PROPERTIES
    ENVIRONMENT "${RANKOPS_MPI_ENVIRONMENT};ASAN_OPTIONS=detect_leaks=0" PROCESSORS 4)
  set(mpi_example -DPROCESSES=1$<SEMICOLON>2$<SEMICOLON>3 -DMPIEXEC=${MPIEXEC_EXECUTABLE}
    -DON_MPI=$<TARGET_FILE:train_clicks_mpi>)
else()
  rankops_add_skipped_test(mpi.quick "MPI is missing")
endif()

if(RANKOPS_SANITIZE)
  return()
endif()

# The examples' time is in the kernels, and this compiles sooner.
foreach(example train_clicks train_clicks_mpi train_keyed live_clicks train_sequences own_communicator)
  if(TARGET ${example})
    target_compile_options(${example} PRIVATE -O1)
  endif()
endforeach()
add_test(NAME example.clicks COMMAND ${CMAKE_COMMAND} -DON_THREADS=$<TARGET_FILE:train_clicks>
  ${mpi_example} -P ${CMAKE_CURRENT_SOURCE_DIR}/example/same_loss.cmake)
set_tests_properties(example.clicks PROPERTIES ENVIRONMENT "${RANKOPS_MPI_ENVIRONMENT}" PROCESSORS 3)
add_test(NAME example.keyed COMMAND ${CMAKE_COMMAND} -DPROGRAM=$<TARGET_FILE:train_keyed>
  -DMPIEXEC=$<$<TARGET_EXISTS:rankops::mpi>:${MPIEXEC_EXECUTABLE}> -P ${CMAKE_CURRENT_SOURCE_DIR}/example/keyed_loss.cmake)
set_tests_properties(example.keyed PROPERTIES ENVIRONMENT "${RANKOPS_MPI_ENVIRONMENT}" PROCESSORS 3)
add_test(NAME example.resumed COMMAND ${CMAKE_COMMAND} -DPROGRAM=$<TARGET_FILE:train_keyed>
  -DMODEL=${CMAKE_CURRENT_BINARY_DIR}/resumed_model -P ${CMAKE_CURRENT_SOURCE_DIR}/example/resumed_loss.cmake)
set_tests_properties(example.resumed PROPERTIES PROCESSORS 3)
set_target_properties(live_clicks PROPERTIES EXCLUDE_FROM_ALL OFF)
add_test(NAME example.live COMMAND live_clicks)
set_tests_properties(example.live PROPERTIES PROCESSORS 3 PASS_REGULAR_EXPRESSION
  "version 12: [^\n]*\n[0-9]+ requests, of which 0 failed\n[^\n]*\ntest log loss: 0\\.3[0-3][0-9]+\n$")
set_target_properties(train_sequences PROPERTIES EXCLUDE_FROM_ALL OFF)
add_test(NAME example.sequences COMMAND ${CMAKE_COMMAND} -DPROGRAM=$<TARGET_FILE:train_sequences>
  -DFOLDER=${CMAKE_CURRENT_BINARY_DIR}/sequences -P ${CMAKE_CURRENT_SOURCE_DIR}/example/sequences.cmake)
add_test(NAME example.own_communicator COMMAND own_communicator)
set_tests_properties(example.own_communicator PROPERTIES PASS_REGULAR_EXPRESSION "^sums: 6 6 6\n$")

add_subdirectory(compile_failures)
add_subdirectory(docs)
add_subdirectory(headers)
add_subdirectory(isa)
add_subdirectory(lists)
