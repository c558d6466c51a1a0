# Instruction sets, and programs whose files were built with different flags.
set(kernel_objects $<TARGET_OBJECTS:rankops_kernels_baseline>)
if(TARGET rankops_kernels_avx2)
  list(APPEND kernel_objects $<TARGET_OBJECTS:rankops_kernels_avx2> $<TARGET_OBJECTS:rankops_kernels_avx512>
    $<TARGET_OBJECTS:rankops_kernels_avx512_dots>)
endif()
add_test(NAME isa.weak_symbols COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} "-DOBJECTS=${kernel_objects}"
  -P ${CMAKE_CURRENT_SOURCE_DIR}/weak_symbols.cmake)

# Under ASan, GCC takes many minutes over unrolled kernels.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  add_test(NAME isa.no_unrolling_under_asan COMMAND ${CMAKE_CXX_COMPILER} -std=c++20 -E -fsanitize=address
    -DRANKOPS_DISPATCH -I${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/test/consumer/one_call.cpp)
  set_tests_properties(isa.no_unrolling_under_asan PROPERTIES FAIL_REGULAR_EXPRESSION "pragma GCC unroll")
endif()

add_executable(isa_dispatch_debug all_types.cpp)
target_compile_options(isa_dispatch_debug PRIVATE -O0)
target_link_libraries(isa_dispatch_debug PRIVATE rankops::dispatch rankops_warnings)
add_test(NAME isa.dispatch COMMAND isa_dispatch_debug)

if(NOT TARGET rankops_kernels_avx2)
  return()
endif()

# cpu.* runs the best set that this processor has, and these run the others.
function(add_operator_tests_on isa table)
  rankops_one_table(${table})
  add_executable(operator_tests_${isa} $<TARGET_OBJECTS:operator_objects>)
  target_link_libraries(operator_tests_${isa} PRIVATE ${table}_table rankops_test_support)
  add_test(NAME isa.${isa} COMMAND operator_tests_${isa})
endfunction()
add_operator_tests_on(sse2 baseline)
include(CheckSourceRuns)
check_source_runs(CXX "int main() { return !__builtin_cpu_supports(\"avx512f\"); }" RANKOPS_HOST_HAS_AVX512)
if(RANKOPS_HOST_HAS_AVX512)
  add_operator_tests_on(avx2 avx2)
endif()

# The kernels for BF16 and VNNI run on any processor if plain loops stand in for their lanes. SSE3
# only gives them a namespace of their own.
rankops_add_kernels(stand_in_dots -O1 -march=x86-64 -msse3 -fno-strict-aliasing ${RANKOPS_WARNINGS} -Wno-psabi)
target_include_directories(rankops_kernels_stand_in_dots BEFORE PRIVATE stand_ins)
add_executable(operator_tests_stand_ins stand_in_table.cpp $<TARGET_OBJECTS:operator_objects>
  $<TARGET_OBJECTS:rankops_kernels_baseline> $<TARGET_OBJECTS:rankops_kernels_stand_in_dots>)
target_compile_definitions(operator_tests_stand_ins PRIVATE RANKOPS_DISPATCH)
target_link_libraries(operator_tests_stand_ins PRIVATE rankops_test_support)
add_test(NAME isa.stand_ins COMMAND operator_tests_stand_ins
  [batch_fc],[rank_attention],[activations],[packed_fc],[sequence_attention])

foreach(isa sse2 avx2)
  add_library(mixed_${isa} OBJECT mixed_flags.cpp)
  target_compile_options(mixed_${isa} PRIVATE -O1 -m${isa})
  target_link_libraries(mixed_${isa} PRIVATE rankops::rankops rankops_warnings)
endforeach()
# clang-tidy checks a file once for each command that compiles it, and one is enough.
set_property(TARGET mixed_sse2 rankops_kernels_baseline rankops_kernels_avx2 PROPERTY EXPORT_COMPILE_COMMANDS OFF)
add_executable(isa_sse2_first $<TARGET_OBJECTS:mixed_sse2> $<TARGET_OBJECTS:mixed_avx2>)
add_executable(isa_avx2_first $<TARGET_OBJECTS:mixed_avx2> $<TARGET_OBJECTS:mixed_sse2>)
target_link_libraries(isa_sse2_first PRIVATE rankops::rankops)
target_link_libraries(isa_avx2_first PRIVATE rankops::rankops)

find_program(QEMU_X86 qemu-x86_64)
function(add_emulated_test program processor words)
  set(name isa.${program}_on_${processor})
  if(QEMU_X86)
    add_test(NAME ${name} COMMAND ${QEMU_X86} -cpu ${processor} $<TARGET_FILE:isa_${program}>)
    set_tests_properties(${name} PROPERTIES PASS_REGULAR_EXPRESSION "${words}\n$")
  else()
    rankops_add_skipped_test(${name} "qemu-x86_64 is missing")
  endif()
endfunction()
add_emulated_test(dispatch_debug Opteron_G1 "right on sse2")
add_emulated_test(dispatch_debug Haswell "right on avx2")
add_emulated_test(sse2_first Haswell "right on sse2\nright on avx2")
add_emulated_test(avx2_first Haswell "right on sse2\nright on avx2")
