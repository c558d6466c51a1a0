// batch_fc on CUDA: cuBLAS for wide slots, and for narrow ones our kernels, which apply the bias
// and a ReLU as they store.
#pragma once

#include "rankops/cuda/detail/products/activation.cuh"
#include "rankops/cuda/detail/products/blas.cuh"
#include "rankops/cuda/detail/products/gemm.cuh"
#include "rankops/ops/batch_fc.hpp"

namespace rankops {
namespace detail::on_gpu {

template <class T>
std::optional<BlasProduct<T>> blas_if_best(const Call& call, const EvenProduct<T>& product) {
  const Tuning& tuning = call.tuning();
  Index least = std::same_as<T, double> ? tuning.blas_extent_double : tuning.blas_extent_float;
  if (uses_tensor_cores<T>(call)) {
    if (std::same_as<T, float> && call.gpu().options().tf32x3) return std::nullopt;
    least = tuning.blas_extent_tensor_cores;
  }
  const Index narrowest = lesser(product.rows, lesser(product.columns, product.depth));
  if (product.groups == 0 || narrowest < least) return std::nullopt;
  return BlasProduct<T>::of(product);
}

template <class T>
Product<T> in_pieces(const EvenProduct<T>& product, bool cuts_depth) {
  const auto& [a, b, c, groups, rows, columns, depth] = product;
  return {.a = {a, false},
          .b = {b, true},
          .c = c,
          .pieces = {.groups = groups, .extent = cuts_depth ? depth : rows},
          .cuts_depth = cuts_depth,
          .uncut = cuts_depth ? rows : depth,
          .columns = columns};
}

/// A small result with a long sum fills the GPU only if the sum is cut.
template <class T>
bool has_long_sum(const Tuning& tuning, const EvenProduct<T>& product) {
  const Index jobs = product.groups * ceil_div(product.rows * product.columns, elements_in_a_job);
  return product.depth > greater(longest_uncut_sum, product.rows) && jobs < tuning.depth_jobs;
}

/// A view [S, O] as one line for each slot.
template <class T>
Lines<Stored<T>> slot_lines(const DeviceView<T>& view) {
  return {stored(view.data()), view.stride(0), 0, view.stride(1)};
}

template <class T>
EvenProduct<Stored<T>> product_into(const Grad<T, Device>& gradient,
                                    const Lines<const Stored<T>>& a,
                                    const Lines<const Stored<T>>& b, const Shape& shape,
                                    Index depth) {
  Result<Stored<T>> c{.adds = gradient.accumulates()};
  if (gradient.present()) c.lines = matrices_of(gradient.view());
  return {a, b, c, shape[0], gradient.present() ? shape[1] : 0, shape[2], depth};
}

template <class T>
void write_input_gradient(Call& call, const BatchFcBackwardArgs<T, Device>& args) {
  const auto product = product_into(args.grad_input, matrices_of(args.grad_output),
                                    matrices_of(args.weight).transposed(), args.input.shape(),
                                    args.weight.shape()[2]);
  if (const auto blas = blas_if_best(call, product)) {
    blas->run(call, product.c.adds);
  } else {
    multiply(call, in_pieces(product, has_long_sum(call.tuning(), product)));
  }
}

/// The bias's gradient is the sum of grad_output's rows, which the weight's product reads anyway.
template <class T>
void write_weight_gradients(Call& call, const BatchFcBackwardArgs<T, Device>& args) {
  const auto even =
      product_into(args.grad_weight, matrices_of(args.input).transposed(),
                   matrices_of(args.grad_output), args.weight.shape(), args.input.shape()[1]);
  Product<Stored<T>> product = in_pieces(even, true);
  product.column_sums.lines = slot_lines(args.grad_bias.view());
  product.column_sums.adds = args.grad_bias.accumulates();
  if (const auto blas = blas_if_best(call, even)) {
    blas->run(call, even.c.adds);
    sum_columns(call, product);
  } else {
    multiply(call, product);
  }
}

}  // namespace detail::on_gpu

/// Queues output[s] = activation(input[s] · weight[s] + bias[s]) for each slot s.
///
/// All tensors must lie on the context's device until the work has run. A missing tensor or a wrong
/// shape is a `ShapeError`, and nothing is queued.
template <RealElement T = float>
void batch_fc_forward(Cuda& gpu, const BatchFcForwardArgs<T, Device>& args) {
  using namespace detail::on_gpu;
  detail::check(args);
  Call call(gpu, "batch_fc_forward");
  const auto& [input, weight, bias, output, activation, pre_activation] = args;
  const DeviceView<T>& sums = pre_activation.present() ? pre_activation : output;
  const bool rectifies = detail::tiles_rectify(activation, pre_activation.present());
  const Shape& shape = output.shape();
  const EvenProduct<Stored<T>> product{
      .a = matrices_of(input),
      .b = matrices_of(weight),
      .c = {.lines = matrices_of(sums), .bias = slot_lines(bias), .rectifies = rectifies},
      .groups = shape[0],
      .rows = shape[1],
      .columns = shape[2],
      .depth = input.shape()[2]};
  if (const auto blas = blas_if_best(call, product)) {
    if (bias.present()) {
      const DeviceView<const T> for_each_row(bias.data(), shape,
                                             {bias.stride(0), 0, bias.stride(1)});
      copy_rows(call, rows_of(for_each_row), rows_of(sums));
    }
    blas->run(call, bias.present());
  } else {
    multiply(call, in_pieces(product, has_long_sum(call.tuning(), product)));
    if (rectifies) return;
  }
  activate(call, rows_of(sums), rows_of(output), activation);
}

/// Queues the gradients that are asked for. An activation needs scratch of the output's size,
/// and the forward pass's `output` for relu and sigmoid, or its `pre_activation` for gelu and silu.
///
/// All tensors must lie on the context's device until the work has run. A missing tensor or a wrong
/// shape is a `ShapeError`, and nothing is queued.
template <RealElement T = float>
void batch_fc_backward(Cuda& gpu, const BatchFcBackwardArgs<T, Device>& args) {
  using namespace detail::on_gpu;
  detail::check(args);
  Call call(gpu, "batch_fc_backward");
  BatchFcBackwardArgs<T, Device> linear = args;
  linear.grad_output = gradient_of_sums<T>(call, args);
  write_input_gradient(call, linear);
  write_weight_gradients(call, linear);
}

}  // namespace rankops
