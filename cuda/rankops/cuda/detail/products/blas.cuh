// Batches of equally large products through cuBLAS, where their layouts and sizes allow it.
#pragma once

#include <climits>
#include <optional>

#include "rankops/cuda/detail/products/product.cuh"
#include "rankops/cuda/detail/runtime/call.cuh"

namespace rankops::detail::on_gpu {

/// For each of `groups`, C [rows, columns] = A [rows, depth] · B [depth, columns], all row by row.
template <class T>
struct EvenProduct {
  Lines<const T> a;
  Lines<const T> b;
  Result<T> c;
  Index groups;
  Index rows;
  Index columns;
  Index depth;

  /// Cᵀ = Bᵀ · Aᵀ, without the bias and the ReLU.
  EvenProduct transposed() const {
    return {b.transposed(), a.transposed(), {c.lines.transposed(), c.adds}, groups, columns,
            rows,           depth};
  }
};

/// How cuBLAS, which is column-major, is told of a matrix.
struct BlasMatrix {
  cublasOperation_t operation;
  int leading;
};

template <class T>
std::optional<BlasMatrix> blas_matrix(const Lines<T>& matrix, Index rows, Index columns) {
  const auto fits = [&](Index unit, Index leading, Index least) {
    return unit == 1 && leading >= least && leading <= INT_MAX && matrix.group_stride >= 0;
  };
  if (fits(matrix.line_stride, matrix.step, rows)) {
    return BlasMatrix{CUBLAS_OP_N, static_cast<int>(matrix.step)};
  }
  if (fits(matrix.step, matrix.line_stride, columns)) {
    return BlasMatrix{CUBLAS_OP_T, static_cast<int>(matrix.line_stride)};
  }
  return std::nullopt;
}

inline cublasHandle_t blas_handle(Call& call) {
  Resources& shared = call.resources();
  if (shared.blas) return shared.blas.get();
  shared.blas_workspace = allocate(call.op(), shared.scratch.allocator, blas_workspace_bytes);
  cublasHandle_t handle = nullptr;
  call.check("cublasCreate", cublasCreate(&handle));
  decltype(shared.blas) owner(handle);
  // Setting the stream resets the workspace, so it comes first.
  call.check("cublasSetStream", cublasSetStream(handle, call.stream()));
  call.check("cublasSetWorkspace",
             cublasSetWorkspace(handle, shared.blas_workspace.get(), blas_workspace_bytes));
  call.check("cublasSetMathMode",
             cublasSetMathMode(handle, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION));
  shared.blas = std::move(owner);
  return handle;
}

template <class T>
inline constexpr cudaDataType blas_type = std::same_as<T, float>    ? CUDA_R_32F
                                          : std::same_as<T, double> ? CUDA_R_64F
                                          : std::same_as<T, __half> ? CUDA_R_16F
                                                                    : CUDA_R_16BF;

/// A product with no empty axis, in cuBLAS's terms.
template <class T>
class BlasProduct {
 public:
  /// Nothing if cuBLAS cannot take the layouts, or a size does not fit its `int`.
  static std::optional<BlasProduct> of(EvenProduct<T> product) {
    if (product.c.lines.line_stride != 1) product = product.transposed();
    const auto& [a, b, c, groups, rows, columns, depth] = product;
    const auto blas_a = blas_matrix(a, rows, depth);
    const auto blas_b = blas_matrix(b, depth, columns);
    const auto blas_c = blas_matrix(c.lines, rows, columns);
    if (!blas_a || !blas_b || !blas_c || blas_c->operation != CUBLAS_OP_N) return std::nullopt;
    // cuBLAS's manual rules out a stride of zero between matrices.
    if (groups > 1 && (a.group_stride == 0 || b.group_stride == 0)) return std::nullopt;
    if (greater(greater(groups, rows), greater(columns, depth)) > INT_MAX) return std::nullopt;
    return BlasProduct(product, *blas_a, *blas_b, *blas_c);
  }

  /// Ignores the bias and the ReLU.
  void run(Call& call, bool adds) const {
    const auto& [a, b, c, groups, rows, columns, depth] = product_;
    const SumType<T> one = 1;
    const SumType<T> kept = adds ? 1 : 0;
    // Only the pedantic type promises float's own arithmetic, whatever the environment says.
    const cublasComputeType_t compute = std::same_as<T, double>     ? CUBLAS_COMPUTE_64F
                                        : HalfElement<T>            ? CUBLAS_COMPUTE_32F
                                        : call.gpu().options().tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32
                                                                    : CUBLAS_COMPUTE_32F_PEDANTIC;
    call.check("cublasGemmStridedBatchedEx",
               cublasGemmStridedBatchedEx(
                   blas_handle(call), a_.operation, b_.operation, static_cast<int>(rows),
                   static_cast<int>(columns), static_cast<int>(depth), &one, a.data, blas_type<T>,
                   a_.leading, a.group_stride, b.data, blas_type<T>, b_.leading, b.group_stride,
                   &kept, c.lines.data, blas_type<T>, c_.leading, c.lines.group_stride,
                   static_cast<int>(groups), compute, CUBLAS_GEMM_DEFAULT));
  }

 private:
  BlasProduct(const EvenProduct<T>& product, BlasMatrix a, BlasMatrix b, BlasMatrix c)
      : product_(product), a_(a), b_(b), c_(c) {}

  EvenProduct<T> product_;
  BlasMatrix a_;
  BlasMatrix b_;
  BlasMatrix c_;
};

}  // namespace rankops::detail::on_gpu
