# Each header compiles alone. A table stands in for xsimd, which only simd.hpp includes.
set(include_dir ${PROJECT_SOURCE_DIR}/include)
file(GLOB_RECURSE headers CONFIGURE_DEPENDS RELATIVE ${include_dir} ${include_dir}/*.hpp)
if(NOT TARGET rankops::mpi)
  list(FILTER headers EXCLUDE REGEX "/mpi")
endif()
# Each of these would compile the JSON library again. The checkpoint tests include theirs first.
list(FILTER headers EXCLUDE REGEX "^rankops/checkpoint")

# Sets `result` to those of `headers` that include `base`, directly or through one another.
function(headers_above base result)
  list(TRANSFORM headers PREPEND ${include_dir}/ OUTPUT_VARIABLE others)
  set(above "")
  set(found ${base})
  while(found)
    list(JOIN found "|" names)
    files_that_match(found "^#include \"(${names})\"" ${others})
    list(REMOVE_ITEM others ${found} "")
    string(REPLACE "${include_dir}/" "" found "${found}")
    list(APPEND above ${found})
  endwhile()
  set(${result} ${above} PARENT_SCOPE)
endfunction()

function(compile_each_alone target)
  add_library(${target} OBJECT)
  target_compile_options(${target} PRIVATE -O0)
  target_link_libraries(${target} PRIVATE rankops::dispatch rankops::dlpack rankops_warnings
    $<TARGET_NAME_IF_EXISTS:rankops::mpi>)
  foreach(header IN LISTS ARGN)
    file(CONFIGURE OUTPUT ${header}.cpp CONTENT "#include <${header}>\n")
    target_sources(${target} PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${header}.cpp)
  endforeach()
endfunction()

# A header starts from the largest precompiled one that it includes anyway, which hides no missing include.
foreach(base cpu/detail/tensors/copy core/view)
  headers_above(rankops/${base}.hpp above)
  get_filename_component(name ${base} NAME)
  compile_each_alone(headers_above_${name} ${above})
  target_precompile_headers(headers_above_${name} PRIVATE <rankops/${base}.hpp>)
  list(REMOVE_ITEM headers ${above})
endforeach()
compile_each_alone(other_headers ${headers})
# What core/error.hpp brings to nearly all of them.
target_precompile_headers(other_headers PRIVATE <sstream> <stdexcept>)
