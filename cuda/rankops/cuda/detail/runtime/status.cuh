// Turns the statuses of CUDA and cuBLAS into exceptions.
#pragma once

#include <cublas_v2.h>
#include <cuda_runtime.h>

#include "rankops/core/error.hpp"

#if defined(__NVCC__) && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ < 1204
#error "rankops needs nvcc 12.4 or later: earlier ones garble C++20's designated initialisers"
#endif

namespace rankops::detail::on_gpu {

inline void check_status(const char* op, const char* step, cudaError_t status) {
  if (status == cudaSuccess) return;
  // The exception reports the error, so the caller's next check must not find it again.
  static_cast<void>(cudaGetLastError());
  fail<CudaError>(op, step, " failed: ", cudaGetErrorString(status));
}

inline void check_status(const char* op, const char* step, cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  fail<CudaError>(op, step, " failed: ", cublasGetStatusString(status));
}

}  // namespace rankops::detail::on_gpu
