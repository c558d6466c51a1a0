# Uses rankops as any project would, so these also serve as the packaging tests' consumer.
add_library(click_log STATIC clicks/click_log.cpp)
target_link_libraries(click_log PUBLIC rankops::rankops)

add_executable(train_clicks clicks/on_threads.cpp)
target_link_libraries(train_clicks PRIVATE click_log rankops::dispatch)

add_executable(train_keyed clicks/keyed.cpp)
target_link_libraries(train_keyed PRIVATE click_log rankops::checkpoint rankops::dispatch)

add_executable(live_clicks EXCLUDE_FROM_ALL clicks/live.cpp)
target_link_libraries(live_clicks PRIVATE click_log rankops::checkpoint rankops::dispatch)

add_executable(train_sequences EXCLUDE_FROM_ALL sequences/main.cpp)
target_link_libraries(train_sequences PRIVATE rankops::checkpoint rankops::dispatch)

add_executable(own_communicator own_communicator.cpp)
target_link_libraries(own_communicator PRIVATE rankops::dispatch)

add_executable(score_pytorch_model EXCLUDE_FROM_ALL pytorch/score.cpp)
target_link_libraries(score_pytorch_model PRIVATE rankops::checkpoint rankops::dispatch)

if(TARGET rankops::mpi)
  add_executable(train_clicks_mpi clicks/on_mpi.cpp)
  target_link_libraries(train_clicks_mpi PRIVATE click_log rankops::mpi rankops::dispatch)
  target_link_libraries(train_keyed PRIVATE rankops::mpi)
  target_compile_definitions(train_keyed PRIVATE CLICKS_HAS_MPI)
endif()

if(CMAKE_CUDA_COMPILER_LOADED AND TARGET rankops::nccl)
  add_executable(train_clicks_cuda clicks/on_cuda.cu)
  target_link_libraries(train_clicks_cuda PRIVATE click_log rankops::nccl)

  add_executable(cuda_training_step cuda_training_step.cu)
  target_link_libraries(cuda_training_step PRIVATE rankops::cuda)

  add_executable(keyed_gpu keyed_gpu/main.cpp keyed_gpu/gpu_bags.cu)
  target_link_libraries(keyed_gpu PRIVATE rankops::cuda)
endif()
