// Turns the statuses of CUDA and cuBLAS into exceptions.
#pragma once

#include <cublas_v2.h>
#include <cuda_runtime.h>

#include "rankops/core/error.hpp"

namespace rankops::detail::on_gpu::inline RANKOPS_ISA {

inline void check_status(const char* op, const char* step, cudaError_t status) {
  if (status == cudaSuccess) return;
  // Left in place, the error would also fail the next call into CUB.
  static_cast<void>(cudaGetLastError());
  fail<CudaError>(op, step, " failed: ", cudaGetErrorString(status));
}

inline void check_status(const char* op, const char* step, cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  fail<CudaError>(op, step, " failed: ", cublasGetStatusString(status));
}

}  // namespace rankops::detail::on_gpu::inline RANKOPS_ISA
