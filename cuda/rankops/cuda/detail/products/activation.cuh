// The activations in kernels of their own, for all that the product kernels do not apply.
#pragma once

#include "rankops/cuda/detail/products/product.cuh"
#include "rankops/cuda/detail/tensors/move.cuh"
#include "rankops/ops/operands.hpp"

namespace rankops::detail::on_gpu {

template <class Sum, int N>
__device__ Pack<Sum, N> activated(Pack<Sum, N> sums, Activation activation) {
  with_rule(activation, [&](auto rule) {
    for (int lane = 0; lane < N; ++lane) {
      sums[lane] = decltype(rule)::template value<OneLane<Sum>>(sums[lane]);
    }
  });
  return sums;
}

template <class T, Form F>
__global__ void activate_cells(RowsIn<T, F> sums, RowsIn<T, F> output, Activation activation) {
  for (const Cell cell : ThreadCells(output.count, output.width)) {
    deliver(output[cell], activated(widen(sums[cell]), activation), false);
  }
}

/// output = activation(sums). The two may be the same rows.
template <class T>
void activate(Call& call, const Rows<T>& sums, const Rows<T>& output, Activation activation) {
  if (activation == Activation::none && sums.data == output.data) return;
  with_best_form<vector_lanes<T>>(
      [&]<Form F>(F form) {
        call.launch(activate_cells<T, F>, threads_for(output.size() / F::lanes), sums.in(form),
                    output.in(form), activation);
      },
      sums, output);
}

template <class T, Form F>
__global__ void differentiate_cells(RowsIn<const T, F> grad_output, RowsIn<const T, F> kept,
                                    RowsIn<T, F> grad_sums, Activation activation) {
  using L = OneLane<SumType<T>>;
  for (const Cell cell : ThreadCells(kept.count, kept.width)) {
    auto grads = widen(grad_output[cell]);
    const auto values = widen(kept[cell]);
    with_rule(activation, [&](auto rule) {
      for (int lane = 0; lane < F::lanes; ++lane) {
        grads[lane] = decltype(rule)::template gradient<L>(grads[lane], values[lane]);
      }
    });
    deliver(grad_sums[cell], grads, false);
  }
}

/// The gradient before the activation: `grad_output` itself, or a tensor in scratch. Up to three
/// kernels read it, one of which may be cuBLAS's, so it is worked out once for all of them.
template <class T, class Args>
DeviceView<const T> gradient_of_sums(Call& call, const Args& args) {
  const DeviceView<const T> tensor = kept_tensor(args);
  if (tensor.size() == 0) return args.grad_output;
  const DeviceView<T> copy(call.scratch<T>(tensor.size()), tensor.shape());
  const auto grad_output = rows_of(args.grad_output);
  const auto kept = rows_of(tensor);
  const auto grad_sums = rows_of(copy);
  with_best_form<vector_lanes<T>>(
      [&]<Form F>(F form) {
        call.launch(differentiate_cells<Stored<T>, F>, threads_for(kept.size() / F::lanes),
                    grad_output.in(form), kept.in(form), grad_sums.in(form), args.activation);
      },
      grad_output, kept, grad_sums);
  return copy;
}

}  // namespace rankops::detail::on_gpu
