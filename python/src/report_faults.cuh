// How a bad index or gradient on a GPU reaches a PyTorch program, which never calls
// `Cuda::synchronize`.
#pragma once

#include <cstdio>
#include <rankops/cuda/detail/runtime/call.cuh>

namespace rankops_torch {

template <std::same_as<rankops::detail::on_gpu::FaultLog> Log>
__global__ void stop_on_fault(const Log* log) {
  if (!log->has_fault()) return;
  printf(
      "rankops: a replayed CUDA graph met a bad index or gradient; "
      "make its calls eagerly to see which\n");
  __trap();
}

/// Waits for the stream, and throws for a fault. A graph is replayed on any stream, and without
/// any call of ours that could throw. So a captured call stops the device instead, as PyTorch's
/// own kernels do, and the program's next wait for the device raises an error.
inline void report_faults(rankops::Cuda& gpu) {
  using rankops::detail::on_gpu::Call;
  using rankops::detail::on_gpu::FaultLog;
  const Call call(gpu, "rankops_torch");
  if (call.is_captured()) {
    call.launch(stop_on_fault<FaultLog>, {.blocks = 1, .threads = 1}, call.fault_log());
  } else {
    gpu.synchronize();
  }
}

}  // namespace rankops_torch
