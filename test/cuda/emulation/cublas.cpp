// A column-major strided-batched GEMM that refuses what cuBLAS's manual refuses.
#include <cublas_v2.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <bit>
#include <cmath>
#include <cstdlib>

struct cublasContext {
  cudaStream_t stream = nullptr;
  void* workspace = nullptr;
  std::size_t workspace_bytes = 0;
  cublasMath_t math = CUBLAS_DEFAULT_MATH;
};

namespace {

struct Operand {
  const void* data;
  cublasOperation_t operation;
  long long leading;
  long long stride;

  bool holds(int rows, int columns) const {
    return leading >= std::max(1, operation == CUBLAS_OP_N ? rows : columns);
  }

  long long offset(int batch, int row, int column) const {
    if (operation == CUBLAS_OP_T) std::swap(row, column);
    return batch * stride + column * leading + row;
  }
};

/// Ten bits of mantissa, rounded to the nearest even.
float to_tf32(float value) {
  if (std::isnan(value)) return value;
  const auto bits = std::bit_cast<std::uint32_t>(value);
  return std::bit_cast<float>((bits + 0xFFFU + (bits >> 13U & 1U)) & 0xFFFFE000U);
}

/// NVIDIA_TF32_OVERRIDE=0 is documented to turn TF32 off, and 1 is reported to turn it on.
bool rounds_to_tf32(cublasComputeType_t compute) {
  const char* const setting = std::getenv("NVIDIA_TF32_OVERRIDE");
  if (compute == CUBLAS_COMPUTE_32F_PEDANTIC) return false;
  return setting != nullptr ? *setting == '1' : compute == CUBLAS_COMPUTE_32F_FAST_TF32;
}

struct Gemm {
  Operand a, b, c;
  int m, n, k, batches;
  bool tf32;

  /// No stride may be zero, and no two results may share an element, though they may interleave.
  bool has_valid_strides() const {
    if (batches > 1 && (a.stride == 0 || b.stride == 0)) return false;
    for (int apart = 1; apart < batches; ++apart) {
      const long long columns = std::abs(apart * c.stride) / c.leading;
      const long long rows = std::abs(apart * c.stride) % c.leading;
      if ((columns < n && rows < m) || (columns + 1 < n && c.leading - rows < m)) return false;
    }
    return true;
  }

  template <class T, class Sum>
  Sum read(const Operand& matrix, long long offset) const {
    const auto value = static_cast<Sum>(static_cast<const T*>(matrix.data)[offset]);
    if constexpr (std::same_as<T, float>) {
      if (tf32) return to_tf32(value);
    }
    return value;
  }

  template <class T, class Sum>
  void run(T* result, Sum alpha, Sum beta) const {
    for (int batch = 0; batch < batches; ++batch) {
      for (int at = 0; at < m * n; ++at) {
        Sum sum = 0;
        for (int term = 0; term < k; ++term) {
          sum += read<T, Sum>(a, a.offset(batch, at % m, term)) *
                 read<T, Sum>(b, b.offset(batch, term, at / m));
        }
        // With beta zero, C need not hold numbers.
        T& target = result[c.offset(batch, at % m, at / m)];
        target = T(alpha * sum + (beta != 0 ? beta * static_cast<Sum>(target) : 0));
      }
    }
  }

  /// The scalars have the compute type, and are read before the call returns.
  template <class T, class Sum>
  emulation::Work work(void* result, const void* alpha, const void* beta) const {
    return [*this, result, scale = *static_cast<const Sum*>(alpha),
            kept = *static_cast<const Sum*>(beta)] { run(static_cast<T*>(result), scale, kept); };
  }
};

}  // namespace

const char* cublasGetStatusString(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_ALLOC_FAILED) return "allocation failed";
  return status == CUBLAS_STATUS_NOT_SUPPORTED ? "not supported" : "invalid value";
}

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  *handle = new cublasContext;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
  delete handle;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  handle->workspace = nullptr;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t handle, void* workspace, std::size_t bytes) {
  if (reinterpret_cast<std::uintptr_t>(workspace) % 256 != 0) return CUBLAS_STATUS_INVALID_VALUE;
  handle->workspace = workspace;
  handle->workspace_bytes = bytes;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
  handle->math = mode;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmStridedBatchedEx(
    cublasHandle_t handle, cublasOperation_t a_operation, cublasOperation_t b_operation, int m,
    int n, int k, const void* alpha, const void* a, cudaDataType a_type, int lda,
    long long a_stride, const void* b, cudaDataType b_type, int ldb, long long b_stride,
    const void* beta, void* c, cudaDataType c_type, int ldc, long long c_stride, int batches,
    cublasComputeType_t compute, cublasGemmAlgo_t /*algorithm*/) {
  const Gemm gemm{.a = {a, a_operation, lda, a_stride},
                  .b = {b, b_operation, ldb, b_stride},
                  .c = {c, CUBLAS_OP_N, ldc, c_stride},
                  .m = m,
                  .n = n,
                  .k = k,
                  .batches = batches,
                  .tf32 = c_type == CUDA_R_32F && rounds_to_tf32(compute)};
  if (std::min({m, n, k, batches}) < 0 || !gemm.a.holds(m, k) || !gemm.b.holds(k, n) ||
      !gemm.c.holds(m, n) || !gemm.has_valid_strides()) {
    return CUBLAS_STATUS_INVALID_VALUE;
  }
  if (a_type != c_type || b_type != c_type ||
      (compute == CUBLAS_COMPUTE_32F_FAST_TF32 && c_type != CUDA_R_32F) ||
      (compute == CUBLAS_COMPUTE_64F) != (c_type == CUDA_R_64F)) {
    return CUBLAS_STATUS_NOT_SUPPORTED;
  }
  if (handle->workspace == nullptr) emulation::die("cuBLAS would allocate its own workspace");
  if (handle->workspace_bytes < std::size_t{16} << 10U) return CUBLAS_STATUS_ALLOC_FAILED;
  if (handle->math == CUBLAS_DEFAULT_MATH) emulation::die("cuBLAS could round partial sums");
  const auto work = c_type == CUDA_R_32F   ? &Gemm::work<float, float>
                    : c_type == CUDA_R_64F ? &Gemm::work<double, double>
                    : c_type == CUDA_R_16F ? &Gemm::work<__half, float>
                                           : &Gemm::work<__nv_bfloat16, float>;
  emulation::enqueue(handle->stream, (gemm.*work)(c, alpha, beta));
  ++emulation::state().blas_products;
  return CUBLAS_STATUS_SUCCESS;
}
