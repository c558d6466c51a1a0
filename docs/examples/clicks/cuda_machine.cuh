// Where the model runs: on the current GPU. cpu_machine.hpp has the same names.
#pragma once

#include <memory>
#include <rankops/cuda/cuda.cuh>

#define CLICKS_ON_MACHINE __device__

namespace clicks {

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw rankops::CudaError(cudaGetErrorString(status));
}

inline std::shared_ptr<CUstream_st> new_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return {stream, cudaStreamDestroy};
}

template <class Step>
__global__ void each_thread(rankops::Index count, Step step) {
  const rankops::Index at = rankops::Index{blockIdx.x} * blockDim.x + threadIdx.x;
  if (at < count) step(at);
}

struct Machine {
  using Context = rankops::Cuda;
  using Space = rankops::Device;

  static std::shared_ptr<void> allocate(std::size_t bytes) {
    void* memory = nullptr;
    check(cudaMalloc(&memory, bytes));
    return {memory, cudaFree};
  }

  /// To or from the host, after all earlier work.
  void copy(void* to, const void* from, std::size_t bytes) {
    context.synchronize();  // throws if a kernel met a bad id, or another rank is gone
    if (bytes > 0) check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, context.stream()));
    check(cudaStreamSynchronize(context.stream()));
  }

  /// Queues step(i) for each i below `count`.
  template <class Step>
  void for_each(rankops::Index count, const Step& step) const {
    cudaLaunchConfig_t config{};
    config.blockDim = 256;
    config.gridDim = static_cast<unsigned>(count / 256 + 1);
    config.stream = context.stream();
    check(cudaLaunchKernelEx(&config, each_thread<Step>, count, step));
  }

  std::shared_ptr<CUstream_st> stream = new_stream();
  Context context{stream.get()};
};

}  // namespace clicks
