// CUB's calling convention: without scratch an algorithm only says how much it needs. Either
// call fails with the thread's last error, whoever caused it.
#pragma once

#include <cuda_runtime.h>

namespace emulation {

inline cudaError_t two_phase(void* scratch, std::size_t& bytes, std::size_t items,
                             cudaStream_t stream, const std::function<Work()>& plan) {
  const std::size_t needed = 256 + items / 8;
  if (const cudaError_t stale = cudaGetLastError(); stale != cudaSuccess) return stale;
  if (scratch == nullptr) {
    bytes = needed;
    return cudaSuccess;
  }
  if (bytes < needed) return cudaErrorInvalidValue;
  enqueue(stream, [=] { std::memset(scratch, 0xA5, needed); });
  return enqueue(stream, plan());
}

}  // namespace emulation
