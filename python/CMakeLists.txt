cmake_minimum_required(VERSION 3.24)
project(rankops_torch LANGUAGES CXX)

set(RANKOPS_TORCH_MARCH "" CACHE STRING
  "Build the CPU kernels for one -march, such as native, rather than for every processor")

# The library is the checkout that this folder lies in, with any dependencies that ./run put there.
set(checkout ${CMAKE_CURRENT_SOURCE_DIR}/..)
list(APPEND CMAKE_PREFIX_PATH ${checkout}/build/deps)
add_library(xtensor INTERFACE IMPORTED)  # the package does not use it, so it is not fetched
add_subdirectory(${checkout} rankops EXCLUDE_FROM_ALL)

# Not by find_package(Torch), which fails if PyTorch has CUDA and this machine no toolkit.
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(COMMAND_ERROR_IS_FATAL ANY OUTPUT_VARIABLE torch_folders OUTPUT_STRIP_TRAILING_WHITESPACE
  COMMAND ${Python_EXECUTABLE} -c
    "from torch.utils.cpp_extension import *; print(library_paths()[0], *include_paths(), sep=';')")
list(POP_FRONT torch_folders torch_libraries)

add_library(operators MODULE src/library.cpp src/cpu.cpp src/collectives.cpp src/keyed.cpp
  src/feed.cpp)
target_include_directories(operators SYSTEM PRIVATE ${torch_folders})
target_link_directories(operators PRIVATE ${torch_libraries})
target_link_libraries(operators PRIVATE rankops::checkpoint torch_cpu)
# PyTorch's stable interface as of 2.11, so that the library also loads into later versions.
target_compile_definitions(operators PRIVATE TORCH_TARGET_VERSION=0x020b000000000000)
set_target_properties(operators PROPERTIES CXX_VISIBILITY_PRESET hidden CUDA_VISIBILITY_PRESET hidden)
install(TARGETS operators DESTINATION rankops_torch)

if(RANKOPS_TORCH_MARCH)
  target_compile_options(operators PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-march=${RANKOPS_TORCH_MARCH}>)
  set_target_properties(operators PROPERTIES UNITY_BUILD ON)  # or each file compiles the kernels
else()
  target_link_libraries(operators PRIVATE rankops::dispatch)
endif()

if(TARGET rankops::cuda AND EXISTS ${torch_libraries}/libtorch_cuda.so)
  find_package(CUDAToolkit REQUIRED)
  if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
    set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
  endif()
  if(NOT CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES 80)  # later GPUs compile its PTX when they first run it
  endif()
  enable_language(CUDA)
  set_property(TARGET operators PROPERTY CUDA_ARCHITECTURES ${CMAKE_CUDA_ARCHITECTURES})
  target_sources(operators PRIVATE src/cuda.cu)
  set_source_files_properties(src/cuda.cu PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  target_compile_definitions(operators PRIVATE USE_CUDA)
  target_link_libraries(operators PRIVATE rankops::cuda torch_cuda)
endif()
