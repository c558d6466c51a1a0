# Ours is built as users build it: -O2, no -march, through rankops::dispatch. The glue around the
# peers gets every flag that helps it.
set(RANKOPS_PEERS "" CACHE PATH "A conda prefix with PyTorch, Boost, oneDNN, ONNX Runtime and OpenBLAS")
set(RANKOPS_PRODUCT_PEERS ${PROJECT_SOURCE_DIR}/build/product_peers CACHE PATH
  "A prefix with LIBXSMM 2, and with OpenVINO's wheel unpacked")
find_package(benchmark REQUIRED)
find_library(TORCH_LIBRARY torch_cpu HINTS ${RANKOPS_PEERS}/lib REQUIRED)
find_library(C10_LIBRARY c10 HINTS ${RANKOPS_PEERS}/lib REQUIRED)
find_library(ONNX_RUNTIME_LIBRARY onnxruntime HINTS ${RANKOPS_PEERS}/lib REQUIRED)
find_library(ONEDNN_LIBRARY dnnl HINTS ${RANKOPS_PEERS}/lib)
find_library(OPENBLAS_LIBRARY NAMES libopenblas.so.0 openblas HINTS ${RANKOPS_PEERS}/lib)
find_library(XSMM_LIBRARY xsmm HINTS ${RANKOPS_PRODUCT_PEERS}/lib NO_DEFAULT_PATH REQUIRED)
find_package(OpenVINO REQUIRED COMPONENTS Runtime HINTS ${RANKOPS_PRODUCT_PEERS}/openvino/cmake)
# The peers' own C++ and OpenMP run-times have to be found first.
set(CMAKE_BUILD_RPATH ${RANKOPS_PEERS}/lib)

add_library(bench_race STATIC race.cpp)
target_include_directories(bench_race PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_options(bench_race PUBLIC -Wall -Wextra -Werror PRIVATE -O3 -march=native -fopenmp)
target_link_libraries(bench_race PUBLIC rankops::dispatch benchmark::benchmark)
target_link_options(bench_race INTERFACE -fopenmp)

add_library(bench_peers STATIC peers/boost.cpp peers/fbgemm.cpp peers/libxsmm.cpp peers/linear.cpp
  peers/onednn.cpp peers/onnx_runtime.cpp peers/openblas.cpp peers/openvino.cpp peers/pytorch.cpp)
target_include_directories(bench_peers SYSTEM PRIVATE ${RANKOPS_PEERS}/include ${RANKOPS_PRODUCT_PEERS}/include)
target_compile_options(bench_peers PRIVATE -O3 -march=native -fopenmp)
target_compile_definitions(bench_peers PRIVATE RANKOPS_BENCH_OPENBLAS="${OPENBLAS_LIBRARY}")
target_link_libraries(bench_peers PUBLIC bench_race
  PRIVATE ${TORCH_LIBRARY} ${C10_LIBRARY} ${ONNX_RUNTIME_LIBRARY} ${XSMM_LIBRARY} openvino::runtime ${CMAKE_DL_LIBS})
target_link_options(bench_peers INTERFACE LINKER:--allow-shlib-undefined
  LINKER:--export-dynamic-symbol=mkl_serv_get_cpu_true)
target_sources(bench_peers INTERFACE peers/mkl.cpp)
add_library(bench_mkl MODULE peers/mkl.cpp)  # which Python preloads
if(ONEDNN_LIBRARY)
  target_compile_definitions(bench_peers PRIVATE RANKOPS_BENCH_ONEDNN)
  target_link_libraries(bench_peers PRIVATE ${ONEDNN_LIBRARY})
endif()

add_executable(bench_operators main.cpp batch_fc.cpp c_embedding.cpp embedding_bag.cpp rank_attention.cpp unzip.cpp
  keyed.cpp keyed_life.cpp memory.cpp packed_fc.cpp quantized.cpp serving.cpp update.cpp)
target_sources(bench_operators PRIVATE attention.cpp layers.cpp)
target_include_directories(bench_operators SYSTEM PRIVATE ${RANKOPS_PEERS}/include)
target_link_libraries(bench_operators PRIVATE bench_peers ${TORCH_LIBRARY} ${C10_LIBRARY})

add_executable(bench_checkpoint checkpoint.cpp)
target_link_libraries(bench_checkpoint PRIVATE bench_race rankops::checkpoint)

add_executable(bench_feed feed.cpp)
target_link_libraries(bench_feed PRIVATE bench_peers rankops::checkpoint)

add_library(bench_step MODULE step_library.cpp)
target_link_libraries(bench_step PRIVATE rankops::dispatch)

add_library(bench_models MODULE models/library.cpp)
target_compile_options(bench_models PRIVATE -Wall -Wextra -Werror)
target_link_libraries(bench_models PRIVATE rankops::dispatch)

if(TARGET rankops::mpi)
  add_executable(bench_collectives collectives.cpp)
  target_link_libraries(bench_collectives PRIVATE bench_race rankops::mpi)
endif()
