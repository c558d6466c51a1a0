# rankops::checkpoint and rankops::dlpack, which add the headers of other libraries. Those that are
# not found are fetched while building, and only if something links the target.
if(TARGET rankops::checkpoint)
  return()
endif()

# Gives `user` a library's headers. Not by find_package, whose targets would clash with those of a
# project that adds the library later.
function(rankops_needs_headers user name target header repository tag subdirectory)
  string(TOUPPER ${name} upper)
  if(TARGET ${target})
    target_link_libraries(${user} INTERFACE ${target})
    return()
  endif()
  if(NOT CMAKE_DISABLE_FIND_PACKAGE_${name})
    find_path(RANKOPS_${upper}_INCLUDE_DIR ${header} DOC "The directory that holds ${header}")
    mark_as_advanced(RANKOPS_${upper}_INCLUDE_DIR)
  endif()
  if(RANKOPS_${upper}_INCLUDE_DIR)
    set(directory ${RANKOPS_${upper}_INCLUDE_DIR})
  elseif(FETCHCONTENT_SOURCE_DIR_RANKOPS_${upper})
    set(directory ${FETCHCONTENT_SOURCE_DIR_RANKOPS_${upper}}/${subdirectory})
  else()
    set(fetch rankops_fetch_${name})
    set(prefix ${CMAKE_BINARY_DIR}/_deps/${fetch})
    set(directory ${prefix}/source/${subdirectory})
    file(MAKE_DIRECTORY ${directory})
    find_package(Git QUIET)
    if(Git_FOUND)
      include(ExternalProject)
      ExternalProject_Add(${fetch} PREFIX ${prefix} SOURCE_DIR ${prefix}/source
        GIT_REPOSITORY ${repository} GIT_TAG ${tag} GIT_SHALLOW ON EXCLUDE_FROM_ALL ON
        UPDATE_COMMAND "" CONFIGURE_COMMAND "" BUILD_COMMAND "" INSTALL_COMMAND "")
    else()
      add_custom_target(${fetch}
        COMMAND ${CMAKE_COMMAND} -E echo "${user} needs ${header}, or git to fetch it"
        COMMAND ${CMAKE_COMMAND} -E false)
    endif()
    add_dependencies(${user} ${fetch})
  endif()
  target_include_directories(${user} INTERFACE ${directory})
endfunction()

add_library(rankops::checkpoint_headers INTERFACE IMPORTED GLOBAL)
target_link_libraries(rankops::checkpoint_headers INTERFACE rankops::rankops)
rankops_needs_headers(rankops::checkpoint_headers nlohmann_json nlohmann_json::nlohmann_json nlohmann/json.hpp
  https://github.com/nlohmann/json.git v3.12.0 include)
rankops_needs_headers(rankops::checkpoint_headers xxHash xxHash::xxhash xxhash.h
  https://github.com/Cyan4973/xxHash.git v0.8.3 .)

add_library(rankops_files OBJECT EXCLUDE_FROM_ALL ${RANKOPS_DISPATCH_DIR}/files.cpp)
target_link_libraries(rankops_files PRIVATE rankops::checkpoint_headers)
target_compile_definitions(rankops_files PRIVATE RANKOPS_DISPATCH)
target_compile_options(rankops_files PRIVATE -O2)
set_target_properties(rankops_files PROPERTIES POSITION_INDEPENDENT_CODE ON UNITY_BUILD OFF)

# A target that also links rankops::dispatch gets that object. It comes as a source, because one link
# item cannot depend on another. An object library could not pass it on, and so stays header-only.
add_library(rankops::checkpoint INTERFACE IMPORTED GLOBAL)
target_link_libraries(rankops::checkpoint INTERFACE rankops::checkpoint_headers)
target_compile_definitions(rankops::checkpoint INTERFACE
  $<$<STREQUAL:$<TARGET_PROPERTY:TYPE>,OBJECT_LIBRARY>:RANKOPS_CHECKPOINT_HEADER_ONLY>)
set(rankops_dispatches $<IN_LIST:RANKOPS_DISPATCH,$<TARGET_PROPERTY:COMPILE_DEFINITIONS>>)
set(rankops_includes_files $<IN_LIST:RANKOPS_CHECKPOINT_HEADER_ONLY,$<TARGET_PROPERTY:COMPILE_DEFINITIONS>>)
target_sources(rankops::checkpoint INTERFACE
  $<$<AND:${rankops_dispatches},$<NOT:${rankops_includes_files}>>:$<TARGET_OBJECTS:rankops_files>>)

add_library(rankops::dlpack INTERFACE IMPORTED GLOBAL)
target_link_libraries(rankops::dlpack INTERFACE rankops::rankops)
rankops_needs_headers(rankops::dlpack dlpack dlpack::dlpack dlpack/dlpack.h
  https://github.com/dmlc/dlpack.git v1.3 include)
