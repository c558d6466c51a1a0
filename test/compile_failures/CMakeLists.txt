# Case 0 has no fault, and shows that the others fail for their own.
set(compile ${CMAKE_CXX_COMPILER} -std=c++20 -fsyntax-only -I${PROJECT_SOURCE_DIR}/include
  -DRANKOPS_DISPATCH -I${CMAKE_CURRENT_SOURCE_DIR}/old_xsimd/include ${CMAKE_CURRENT_SOURCE_DIR}/cases.cpp)
add_test(NAME compile_failure.none COMMAND ${compile} -DCASE=0)

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS cases.cpp)
file(STRINGS cases.cpp cases REGEX "CASE == .* says ")
foreach(case IN LISTS cases)
  string(REGEX MATCH "CASE == ([0-9]+) +// says (.*)" matched "${case}")
  add_test(NAME compile_failure.${CMAKE_MATCH_1} COMMAND ${compile} -DCASE=${CMAKE_MATCH_1})
  set_tests_properties(compile_failure.${CMAKE_MATCH_1} PROPERTIES PASS_REGULAR_EXPRESSION "(\"|failed.*: )${CMAKE_MATCH_2}")
endforeach()

# The slips, in each compiler that is here: their first lines of error are made in different ways.
function(add_slips_test name source)
  rankops_add_python_test(compile_failure.${name} slips.py ${ARGN} -std=c++20
    -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_SOURCE_DIR}/cuda ${CMAKE_CURRENT_SOURCE_DIR}/${source})
endfunction()

set(emulation ${PROJECT_SOURCE_DIR}/test/cuda/emulation)
set(folders $<TARGET_PROPERTY:rankops::rankops,INTERFACE_INCLUDE_DIRECTORIES>)
file(GENERATE OUTPUT headers.txt CONTENT "-DRANKOPS_DISPATCH \"-I$<JOIN:${folders},\" \"-I>\"")
find_program(RANKOPS_GCC g++)
find_program(RANKOPS_CLANG clang++-19)
set(RANKOPS_CLANG_OPTIONS -ferror-limit=0)
foreach(compiler GCC CLANG)
  string(TOLOWER slips.${compiler} name)
  if(RANKOPS_${compiler})
    set(compile ${RANKOPS_${compiler}} ${RANKOPS_${compiler}_OPTIONS} -fsyntax-only -x c++)
    add_slips_test(${name} slips.cpp ${compile} @${CMAKE_CURRENT_BINARY_DIR}/headers.txt)
    add_slips_test(${name}.cuda slips.cu ${compile} -I${emulation}/shadow -I${emulation}/include)
  else()
    rankops_add_skipped_test(compile_failure.${name} "the compiler is missing")
  endif()
endforeach()

if(TARGET rankops::cuda)
  find_package(CUDAToolkit QUIET)
  add_slips_test(slips.nvcc slips.cu ${CUDAToolkit_NVCC_EXECUTABLE} -ptx)
endif()

add_test(NAME compile_failure.old_xsimd_package
  COMMAND ${CMAKE_COMMAND} -S ${PROJECT_SOURCE_DIR} -B ${CMAKE_CURRENT_BINARY_DIR}/old_xsimd
    -G ${CMAKE_GENERATOR} -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER}
    -Dxsimd_DIR=${CMAKE_CURRENT_SOURCE_DIR}/old_xsimd)
set_tests_properties(compile_failure.old_xsimd_package PROPERTIES
  PASS_REGULAR_EXPRESSION "rankops needs xsimd 8.1 or later, but found 7.6.0")
