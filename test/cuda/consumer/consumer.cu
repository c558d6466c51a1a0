// Passes with a GPU if the result is right, and without one if rankops says that there is none.
#include <iostream>
#include <string_view>

#include "rankops/cuda/batch_fc.cuh"
#include "rankops/cuda/nccl.cuh"

int main() try {
  int nccl_version = 0;
  if (ncclGetVersion(&nccl_version) != ncclSuccess) return 1;
  rankops::Cuda gpu;
  double* values = nullptr;
  double on_host[3] = {6, 7, 0};
  if (cudaMalloc(&values, sizeof on_host) != cudaSuccess) return 1;
  if (cudaMemcpy(values, on_host, sizeof on_host, cudaMemcpyDefault) != cudaSuccess) return 1;
  const auto at = [&](int i) { return rankops::DeviceView<double>(values + i, {1, 1, 1}); };
  rankops::batch_fc_forward<double>(gpu, {.input = at(0), .weight = at(1), .output = at(2)});
  gpu.synchronize();
  if (cudaMemcpy(on_host, values, sizeof on_host, cudaMemcpyDefault) != cudaSuccess) return 1;
  return on_host[2] == 42 ? 0 : 1;
} catch (const rankops::CudaError& error) {
  std::cout << error.what() << '\n';
  return std::string_view(error.what()).starts_with("Cuda: no GPU is available") ? 0 : 1;
}
