# Each public header compiles alone, and the private ones are compiled through those.
set(include_dir ${PROJECT_SOURCE_DIR}/include)
file(GLOB_RECURSE headers CONFIGURE_DEPENDS RELATIVE ${include_dir} ${include_dir}/*.hpp)
list(FILTER headers EXCLUDE REGEX "/(detail|core|ops)/")
if(NOT TARGET rankops::mpi)
  list(FILTER headers EXCLUDE REGEX "/mpi")
endif()
# Their own tests include these first.
list(FILTER headers EXCLUDE REGEX "^rankops/(checkpoint|feed)")

add_library(each_header OBJECT)
target_compile_options(each_header PRIVATE -O0)
target_link_libraries(each_header PRIVATE rankops::dispatch rankops::dlpack rankops_warnings
  $<TARGET_NAME_IF_EXISTS:rankops::mpi>)
foreach(header IN LISTS headers)
  file(CONFIGURE OUTPUT ${header}.cpp CONTENT "#include <${header}>\n")
  target_sources(each_header PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${header}.cpp)
endforeach()
# What core/error.hpp brings to nearly all of them.
target_precompile_headers(each_header PRIVATE <sstream> <stdexcept>)
