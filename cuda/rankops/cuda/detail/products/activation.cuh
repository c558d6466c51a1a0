// The activation where no product kernel applies it: after cuBLAS, and in the backward passes.
#pragma once

#include "rankops/cuda/detail/products/product.cuh"
#include "rankops/cuda/detail/tensors/move.cuh"

namespace rankops::detail::on_gpu {

template <class T, Form F>
__global__ void activate_cells(RowsIn<T, F> rows, Activation activation) {
  for (const Cell cell : ThreadCells(rows.count, rows.width)) {
    deliver(rows[cell], activated(widen(rows[cell]), activation), false);
  }
}

template <class T>
void activate_in_place(Call& call, const Rows<T>& rows, Activation activation) {
  if (activation == Activation::none) return;
  with_best_form<vector_lanes<T>>(
      [&]<Form F>(F form) {
        call.launch(activate_cells<T, F>, threads_for(rows.size() / F::lanes), rows.in(form),
                    activation);
      },
      rows);
}

template <class T, Form F>
__global__ void gate_cells(RowsIn<const T, F> grad_output, RowsIn<const T, F> output,
                           RowsIn<T, F> grad_sums) {
  for (const Cell cell : ThreadCells(output.count, output.width)) {
    auto grads = widen(grad_output[cell]);
    const auto outputs = widen(output[cell]);
    for (int lane = 0; lane < F::lanes; ++lane) grads[lane] = gated(grads[lane], outputs[lane]);
    deliver(grad_sums[cell], grads, false);
  }
}

/// The gradient before the activation: `grad_output` itself, or a gated copy in scratch. Up to
/// three kernels read it, one of which may be cuBLAS's, so it is gated once for all of them.
template <class T, class Args>
DeviceView<const T> gradient_of_sums(Call& call, const Args& args) {
  if (args.activation == Activation::none || args.output.size() == 0) return args.grad_output;
  const DeviceView<T> copy(call.scratch<T>(args.output.size()), args.output.shape());
  const auto grad_output = rows_of(args.grad_output);
  const auto output = rows_of(args.output);
  const auto grad_sums = rows_of(copy);
  with_best_form<vector_lanes<T>>(
      [&]<Form F>(F form) {
        call.launch(gate_cells<Stored<T>, F>, threads_for(output.size() / F::lanes),
                    grad_output.in(form), output.in(form), grad_sums.in(form));
      },
      grad_output, output, grad_sums);
  return copy;
}

}  // namespace rankops::detail::on_gpu
