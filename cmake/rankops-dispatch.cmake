# rankops::dispatch: the kernels, compiled in the user's build once for each instruction set.
# Nothing is compiled unless something links it. RANKOPS_DISPATCH_DIR holds the sources.
if(TARGET rankops::dispatch)
  return()
endif()

set(RANKOPS_DISPATCH_SETS "avx2;avx512;avx512_dots" CACHE STRING "The sets beside SSE2 that rankops::dispatch compiles")

add_library(rankops_dispatch STATIC EXCLUDE_FROM_ALL ${RANKOPS_DISPATCH_DIR}/select.cpp)
# Imported, not an alias, so that a user's library that links it can be exported.
add_library(rankops::dispatch INTERFACE IMPORTED GLOBAL)
target_link_libraries(rankops::dispatch INTERFACE rankops_dispatch)
target_link_libraries(rankops_dispatch PUBLIC rankops::rankops)
target_compile_definitions(rankops_dispatch PUBLIC RANKOPS_DISPATCH)
set_target_properties(rankops_dispatch PROPERTIES POSITION_INDEPENDENT_CODE ON)

# Always optimised, and never merged at link time: an inline function left out of line, built for
# AVX-512, could otherwise replace the copy that the rest of the program calls.
function(rankops_add_kernels isa)
  set(objects rankops_kernels_${isa})
  set(source kernels.cpp)
  if(isa MATCHES "_dots$")
    set(source dot_kernels.cpp)
  endif()
  add_library(${objects} OBJECT EXCLUDE_FROM_ALL ${RANKOPS_DISPATCH_DIR}/${source})
  target_link_libraries(${objects} PRIVATE rankops::rankops)
  target_compile_definitions(${objects} PRIVATE RANKOPS_DETAIL_DISPATCHED_KERNELS=${isa}_kernels)
  target_compile_options(${objects} PRIVATE -O2 -finline -fno-lto ${ARGN})
  set_target_properties(${objects} PROPERTIES
    POSITION_INDEPENDENT_CODE ON INTERPROCEDURAL_OPTIMIZATION OFF UNITY_BUILD OFF)
  target_sources(rankops_dispatch PRIVATE $<TARGET_OBJECTS:${objects}>)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  # These follow the user's own flags, and take back any that would raise the set.
  rankops_add_kernels(baseline -march=x86-64 -mno-sse3)
  set(rankops_avx2_flags -mno-avx512f -mavx2)
  set(rankops_avx512_flags -mavx512cd -mavx512bw -mavx512dq -mavx512vl -mno-avx512bf16 -mno-avx512vnni)
  set(rankops_avx512_dots_flags ${rankops_avx512_flags} -mavx512bf16 -mavx512vnni)
  if("avx512_dots" IN_LIST RANKOPS_DISPATCH_SETS AND NOT "avx512" IN_LIST RANKOPS_DISPATCH_SETS)
    message(FATAL_ERROR "RANKOPS_DISPATCH_SETS has avx512_dots, which needs avx512 too")
  endif()
  foreach(rankops_set IN LISTS RANKOPS_DISPATCH_SETS)
    if(NOT DEFINED rankops_${rankops_set}_flags)
      message(FATAL_ERROR "RANKOPS_DISPATCH_SETS may list avx2, avx512 and avx512_dots, but has ${rankops_set}")
    endif()
    rankops_add_kernels(${rankops_set} -march=x86-64 -mfma -mf16c ${rankops_${rankops_set}_flags})
    string(TOUPPER ${rankops_set} rankops_set)
    target_compile_definitions(rankops_dispatch PRIVATE RANKOPS_DETAIL_HAS_${rankops_set})
  endforeach()
else()
  rankops_add_kernels(baseline)
endif()
