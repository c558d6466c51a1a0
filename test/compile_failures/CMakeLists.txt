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

add_test(NAME compile_failure.old_xsimd_package
  COMMAND ${CMAKE_COMMAND} -S ${PROJECT_SOURCE_DIR} -B ${CMAKE_CURRENT_BINARY_DIR}/old_xsimd
    -G ${CMAKE_GENERATOR} -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER}
    -Dxsimd_DIR=${CMAKE_CURRENT_SOURCE_DIR}/old_xsimd)
set_tests_properties(compile_failure.old_xsimd_package PROPERTIES
  PASS_REGULAR_EXPRESSION "rankops needs xsimd 8.1 or later, but found 7.6.0")
