# Each header compiles alone. A table stands in for xsimd, which only simd.hpp includes.
file(GLOB_RECURSE headers CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/include
  ${PROJECT_SOURCE_DIR}/include/*.hpp)
add_library(each_header_alone OBJECT)
target_compile_options(each_header_alone PRIVATE -O0)
target_link_libraries(each_header_alone PRIVATE rankops::dispatch rankops::dlpack rankops_warnings)
# Only what core/error.hpp brings to nearly every header anyway, so it hides no other missing include.
target_precompile_headers(each_header_alone PRIVATE <sstream> <stdexcept>)
if(TARGET rankops::mpi)
  target_link_libraries(each_header_alone PRIVATE rankops::mpi)
else()
  list(FILTER headers EXCLUDE REGEX "/mpi")
endif()
# Each of these would compile the JSON library again. The checkpoint tests include theirs first.
list(FILTER headers EXCLUDE REGEX "^rankops/checkpoint")
foreach(header IN LISTS headers)
  file(CONFIGURE OUTPUT ${header}.cpp CONTENT "#include <${header}>\n")
  target_sources(each_header_alone PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${header}.cpp)
endforeach()
