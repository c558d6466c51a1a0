cmake_minimum_required(VERSION 3.24)
project(rankops VERSION 0.1.0 LANGUAGES CXX
  DESCRIPTION "Operators for ranking and recommendation models")

option(RANKOPS_BUILD_TESTS "Build the tests and examples" OFF)
option(RANKOPS_BUILD_BENCHMARKS "Build the benchmarks" OFF)
option(RANKOPS_INSTALL "Generate the install rules" ${PROJECT_IS_TOP_LEVEL})

include(GNUInstallDirs)
include(cmake/dependencies.cmake)

add_library(rankops INTERFACE)
add_library(rankops::rankops ALIAS rankops)
target_compile_features(rankops INTERFACE cxx_std_20)
target_include_directories(rankops INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(rankops INTERFACE Threads::Threads ${RANKOPS_DEPENDENCIES})

# The optional targets are defined where they are used, here and by the installed package alike.
set(RANKOPS_DISPATCH_DIR ${PROJECT_SOURCE_DIR}/cmake/dispatch)
include(cmake/rankops-dispatch.cmake)
include(cmake/rankops-mpi.cmake)
include(cmake/rankops-optional-headers.cmake)
add_subdirectory(cuda)

if(RANKOPS_INSTALL)
  include(cmake/install.cmake)
endif()
if(RANKOPS_BUILD_TESTS OR RANKOPS_BUILD_BENCHMARKS)
  include(cmake/development.cmake)
endif()
if(RANKOPS_BUILD_TESTS)
  enable_testing()
  add_subdirectory(docs/examples)
  get_directory_property(examples DIRECTORY docs/examples BUILDSYSTEM_TARGETS)
  set_property(TARGET ${examples} APPEND PROPERTY COMPILE_OPTIONS
    "$<$<COMPILE_LANGUAGE:CXX>:${RANKOPS_WARNINGS}>")
  if(RANKOPS_SANITIZE OR RANKOPS_TEST_QUICK)
    set_property(TARGET ${examples} PROPERTY EXCLUDE_FROM_ALL ON)
    # Optimised and sanitized, GCC 12 warns of its own <regex>, with which xtensor reads .npy files.
    target_compile_options(click_log PRIVATE -O0)
  endif()
  add_subdirectory(test)
  if(RANKOPS_TEST_CUDA OR RANKOPS_TEST_EMULATION)
    add_subdirectory(bench/gpu)
  endif()
endif()
if(RANKOPS_BUILD_BENCHMARKS)
  add_subdirectory(bench)
endif()
