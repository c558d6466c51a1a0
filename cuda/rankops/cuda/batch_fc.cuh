// batch_fc on CUDA: cuBLAS for wide slots, and our own tile, with the bias fused, for narrow ones.
#pragma once

#include <cmath>

#include "rankops/cuda/detail/products/blas.cuh"
#include "rankops/cuda/detail/products/gemm.cuh"
#include "rankops/cuda/detail/tensors/move.cuh"
#include "rankops/ops/batch_fc.hpp"

namespace rankops {
namespace detail::on_gpu::inline RANKOPS_ISA {

/// cuBLAS wins once arithmetic outweighs the pass that writes the bias, and sooner where it can use
/// tensor cores. Both bounds are estimates.
template <class T>
std::optional<BlasProduct<T>> blas_if_best(const Call& call, const EvenProduct<T>& product) {
  const bool on_tensor_cores = !std::same_as<T, float> || uses_tf32<T>(call);
  const Index narrowest = lesser(product.rows, lesser(product.columns, product.depth));
  if (product.groups == 0 || narrowest < (on_tensor_cores ? 32 : 128)) return std::nullopt;
  return BlasProduct<T>::of(product);
}

template <class T>
void multiply_in_tiles(Call& call, const EvenProduct<T>& product) {
  const auto& [a, b, c, groups, rows, columns, depth] = product;
  // A small result with a long sum, as a weight gradient is, fills the GPU only if the sum is cut.
  constexpr Index elements_in_a_job = 4096;
  const bool cuts_depth = depth > least_piece_depth &&
                          groups * ceil_div(rows * columns, elements_in_a_job) < plenty_of_jobs / 2;
  multiply<T>(call, {.a = {a, false},
                     .b = {b, true},
                     .c = c,
                     .pieces = {.groups = groups, .extent = cuts_depth ? depth : rows},
                     .cuts_depth = cuts_depth,
                     .uncut = cuts_depth ? rows : depth,
                     .columns = columns});
}

template <class T>
void multiply_into_gradient(Call& call, const Lines<const Stored<T>>& a,
                            const Lines<const Stored<T>>& b, Index depth,
                            const Grad<T, Device>& gradient) {
  if (!gradient.present()) return;
  const Shape& shape = gradient.view().shape();
  const Result<Stored<T>> c{matrices_of(gradient.view()), gradient.accumulates()};
  const EvenProduct<Stored<T>> product{a, b, c, shape[0], shape[1], shape[2], depth};
  if (const auto blas = blas_if_best(call, product)) {
    blas->run(call, c.adds);
  } else {
    multiply_in_tiles(call, product);
  }
}

template <class T>
__global__ void sum_piece_columns(Lines<const T> matrices, Pieces pieces, Index columns,
                                  SumType<T>* partials) {
  for (const Cell cell : ThreadCells(pieces.count(), columns)) {
    const auto [group, rows] = pieces[cell.row];
    const T* const column = matrices.address(group, 0, cell.column);
    SumType<T> sum = 0;
#pragma unroll 8
    for (Index row = rows.begin; row < rows.end; ++row) {
      sum += widen(column[row * matrices.line_stride]);
    }
    partials[cell.row * columns + cell.column] = sum;
  }
}

/// A view [S, O] as one line for each slot.
template <class T>
Lines<Stored<T>> slot_lines(const DeviceView<T>& view) {
  return {stored(view.data()), view.stride(0), 0, view.stride(1)};
}

template <class T>
void sum_bias_gradient(Call& call, const DeviceView<const T>& grad_output,
                       const Grad<T, Device>& grad_bias) {
  const Index rows = grad_output.shape()[1];
  const Index columns = grad_output.shape()[2];
  // Two stages of √N terms each keep the longest chain of additions short.
  const auto length = static_cast<Index>(std::sqrt(static_cast<double>(rows)));
  const Pieces pieces{
      .groups = grad_output.shape()[0], .extent = rows, .length = greater(length, 32)};
  const Result<Stored<T>> result{slot_lines(grad_bias.view()), grad_bias.accumulates()};
  sum_over_pieces(call, pieces, 1, columns, result, [&](const Lines<SumType<T>>& partials) {
    call.launch(sum_piece_columns<Stored<T>>, threads_for(pieces.count() * columns),
                matrices_of(grad_output), pieces, columns, partials.data);
  });
}

}  // namespace detail::on_gpu::inline RANKOPS_ISA

inline namespace RANKOPS_ISA {

template <RealElement T = float>
void batch_fc_forward(Cuda& gpu, const BatchFcForwardArgs<T, Device>& args) {
  using namespace detail::on_gpu;
  detail::check(args);
  Call call(gpu, "batch_fc_forward");
  const auto& [input, weight, bias, output] = args;
  const Shape& shape = output.shape();
  const EvenProduct<Stored<T>> product{
      .a = matrices_of(input),
      .b = matrices_of(weight),
      .c = {.lines = matrices_of(output), .bias = slot_lines(bias)},
      .groups = shape[0],
      .rows = shape[1],
      .columns = shape[2],
      .depth = input.shape()[2]};
  const auto blas = blas_if_best(call, product);
  if (!blas) {
    multiply_in_tiles(call, product);
    return;
  }
  if (bias.present()) {
    const DeviceView<const T> for_each_row(bias.data(), shape, {bias.stride(0), 0, bias.stride(1)});
    copy_rows(call, rows_of(for_each_row), rows_of(output));
  }
  blas->run(call, bias.present());
}

template <RealElement T = float>
void batch_fc_backward(Cuda& gpu, const BatchFcBackwardArgs<T, Device>& args) {
  using namespace detail::on_gpu;
  detail::check(args);
  Call call(gpu, "batch_fc_backward");
  const Shape& shape = args.grad_output.shape();
  const auto grad_output = matrices_of(args.grad_output);
  multiply_into_gradient(call, grad_output, matrices_of(args.weight).transposed(), shape[2],
                         args.grad_input);
  multiply_into_gradient(call, matrices_of(args.input).transposed(), grad_output, shape[1],
                         args.grad_weight);
  if (args.grad_bias.present()) sum_bias_gradient(call, args.grad_output, args.grad_bias);
}

}  // namespace RANKOPS_ISA
}  // namespace rankops
