cmake_minimum_required(VERSION 3.24)
project(rankops_torch LANGUAGES CXX)

set(RANKOPS_TORCH_MARCH "" CACHE STRING
  "Build the CPU kernels for one -march, such as native, rather than for every processor")
option(RANKOPS_TORCH_CUDA "Build the CUDA half, if PyTorch has CUDA and a toolkit is found" ON)

# The library is the checkout that this folder lies in, with any dependencies that ./run put there.
set(checkout ${CMAKE_CURRENT_SOURCE_DIR}/..)
list(APPEND CMAKE_PREFIX_PATH ${checkout}/build/deps)
add_library(xtensor INTERFACE IMPORTED)  # the package does not use it, so it is not fetched
add_subdirectory(${checkout} rankops EXCLUDE_FROM_ALL)

# Not by find_package(Torch), which fails if PyTorch has CUDA and this machine no toolkit.
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(COMMAND_ERROR_IS_FATAL ANY OUTPUT_VARIABLE torch_folders OUTPUT_STRIP_TRAILING_WHITESPACE
  COMMAND ${Python_EXECUTABLE} -c "import torch; from torch.utils.cpp_extension import *; \
print(torch.version.cuda, library_paths()[0], *include_paths(), sep=';')")
list(POP_FRONT torch_folders torch_cuda_version torch_libraries)

function(add_torch_library name)
  add_library(${name} MODULE ${ARGN})
  target_include_directories(${name} SYSTEM PRIVATE ${torch_folders})
  target_link_directories(${name} PRIVATE ${torch_libraries})
  target_link_libraries(${name} PRIVATE torch_cpu)
  # PyTorch's stable interface as of 2.11, so that the library also loads into later versions.
  target_compile_definitions(${name} PRIVATE TORCH_TARGET_VERSION=0x020b000000000000)
  set_target_properties(${name} PROPERTIES CXX_VISIBILITY_PRESET hidden CUDA_VISIBILITY_PRESET hidden)
  install(TARGETS ${name} DESTINATION rankops_torch)
endfunction()

# Each of these files is one operator; see src/layer.hpp.
file(GLOB layers CONFIGURE_DEPENDS src/layers/*.cpp)
file(GLOB cpu_only_layers CONFIGURE_DEPENDS src/layers/cpu_only/*.cpp)

add_torch_library(operators src/library.cpp src/cpu.cpp src/collectives.cpp src/table.cpp src/pool.cpp
  src/step.cpp src/files.cpp ${layers} ${cpu_only_layers})
target_link_libraries(operators PRIVATE rankops::checkpoint)
# Its files use the same templates, so together they compile much sooner.
set_target_properties(operators PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
if(RANKOPS_TORCH_MARCH)
  target_compile_options(operators PRIVATE -march=${RANKOPS_TORCH_MARCH})
else()
  target_link_libraries(operators PRIVATE rankops::dispatch)
endif()

# The CUDA half is a library of its own, which the package loads only beside a PyTorch of the same
# major version of CUDA. So a wheel that has it also imports beside any other PyTorch.
if(RANKOPS_TORCH_CUDA AND TARGET rankops::cuda AND torch_cuda_version MATCHES "^([0-9]+)")
  set(major ${CMAKE_MATCH_1})
  find_package(CUDAToolkit REQUIRED)
  if(NOT CUDAToolkit_VERSION_MAJOR EQUAL major)
    message(FATAL_ERROR "rankops_torch: PyTorch was built with CUDA ${torch_cuda_version}, but the "
      "toolkit is ${CUDAToolkit_VERSION}. Set CUDAToolkit_ROOT to one of version ${major}, or leave the "
      "CUDA half out with -C cmake.define.RANKOPS_TORCH_CUDA=OFF")
  endif()
  if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
    set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
  endif()
  if(NOT CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES 80-real 90)  # later GPUs compile the PTX of 90 when they first run it
  endif()
  enable_language(CUDA)
  list(PREPEND layers ${CMAKE_CURRENT_SOURCE_DIR}/src/cuda.cu)
  list(JOIN layers "\"\n#include \"" lines)
  file(CONFIGURE OUTPUT cuda_half.cu CONTENT "#include \"${lines}\"\n")
  add_torch_library(operators_cuda${major} ${CMAKE_CURRENT_BINARY_DIR}/cuda_half.cu)
  target_compile_definitions(operators_cuda${major} PRIVATE USE_CUDA)
  target_link_libraries(operators_cuda${major} PRIVATE rankops::cuda torch_cuda)
endif()
