# A user's project. Unless it is part of one that has rankops, it gets that from CHECKOUT, or else from
# an installed package.
cmake_minimum_required(VERSION 3.24)
project(consumer LANGUAGES CXX)

if(CHECKOUT)
  add_subdirectory(${CHECKOUT} rankops)
elseif(NOT TARGET rankops::rankops)
  find_package(rankops 0.1 REQUIRED)
  # Its headers would otherwise be excused from the warnings.
  set_target_properties(rankops::rankops PROPERTIES IMPORTED_NO_SYSTEM ON)
endif()

if(TARGET cpu_tests OR TARGET train_clicks)
  message(FATAL_ERROR "rankops builds its own tests or examples for a consumer")
endif()
get_target_property(options rankops::rankops INTERFACE_COMPILE_OPTIONS)
if(options)
  message(FATAL_ERROR "rankops exports the flags ${options}")
endif()

add_subdirectory(../../docs/examples examples EXCLUDE_FROM_ALL)

add_library(one_call OBJECT EXCLUDE_FROM_ALL one_call.cpp)
target_link_libraries(one_call PRIVATE rankops::rankops)

add_executable(save_and_load EXCLUDE_FROM_ALL checkpoint.cpp)
target_link_libraries(save_and_load PRIVATE rankops::checkpoint)

add_executable(every_operator ../isa/all_types.cpp other_operators.cpp)
target_link_libraries(every_operator PRIVATE rankops::rankops ${LINK})
if(LINK)
  add_library(exported INTERFACE)
  target_link_libraries(exported INTERFACE ${LINK})
  install(TARGETS exported EXPORT own)
  install(EXPORT own DESTINATION share)
endif()
add_dependencies(every_operator click_log)
if(TARGET rankops::mpi)
  target_link_libraries(every_operator PRIVATE rankops::mpi)
  target_compile_definitions(every_operator PRIVATE WITH_MPI)
endif()
