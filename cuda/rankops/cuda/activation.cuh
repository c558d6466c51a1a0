// An activation with a gate and a residual, on CUDA.
#pragma once

#include "rankops/cuda/detail/products/activation.cuh"
#include "rankops/cuda/detail/tensors/optional.cuh"
#include "rankops/ops/gated_activation.hpp"

namespace rankops {
namespace detail::on_gpu {

/// Tensors that are all packed make one row, so that their last extent need not be whole packs.
template <class... Views>
Extents common_rows(const auto& first, const Views&... others) {
  const auto rows = rows_of(first);
  const bool packed = (rows.is_packed() && ... && rows_of(others).is_packed());
  return packed ? Extents{1, rows.size()} : Extents{rows.count, rows.width};
}

template <class T, Form F>
__global__ void gate_elements(Extents packs, Activation activation, InputOr<T> input,
                              InputOr<T> gate, InputOr<T> residual, OptionalOutput<T> output) {
  for (const Cell at : ThreadCells(packs.rows, packs.width)) {
    const Loaded<T, F::lanes> loaded[] = {input.load(at, F()), gate.load(at, F()),
                                          residual.load(at, F())};
    const auto values = activated(widen(loaded[0]), activation);
    const auto gates = widen(loaded[1]);
    auto sums = widen(loaded[2]);
    for (int lane = 0; lane < F::lanes; ++lane) {
      sums[lane] = OneLane<SumType<T>>::multiply_add(values[lane], gates[lane], sums[lane]);
    }
    output.write(at, sums, F());
  }
}

template <class T, Form F>
__global__ void gate_gradients(Extents packs, Activation activation, InputOr<T> input,
                               InputOr<T> gate, InputOr<T> grad_output,
                               OptionalOutput<T> grad_input, OptionalOutput<T> grad_gate) {
  for (const Cell at : ThreadCells(packs.rows, packs.width)) {
    const Loaded<T, F::lanes> loaded[] = {input.load(at, F()), gate.load(at, F()),
                                          grad_output.load(at, F())};
    const auto inputs = widen(loaded[0]), gates = widen(loaded[1]), grads = widen(loaded[2]);
    Pack<SumType<T>, F::lanes> of_input{}, of_gate{};
    with_rule(activation, [&](auto rule) {
      for (int lane = 0; lane < F::lanes; ++lane) {
        const GatedGradients<decltype(rule), OneLane<SumType<T>>> gradients(
            inputs[lane], gates[lane], grads[lane]);
        of_input[lane] = gradients.of_input;
        of_gate[lane] = gradients.of_gate;
      }
    });
    grad_input.write(at, of_input, F());
    grad_gate.write(at, of_gate, F());
  }
}

}  // namespace detail::on_gpu

/// Queues output = activation(input) · gate + residual, element by element and rounded once.
/// `output` may be exactly `input` or `residual`, and must not overlap the others.
///
/// All tensors must lie on the context's device until the work has run. A missing tensor or a wrong
/// shape is a `ShapeError`, and nothing is queued.
template <RealElement T = float>
void activation_forward(Cuda& gpu, const ActivationForwardArgs<T, Device>& args) {
  using namespace detail::on_gpu;
  detail::check(args);
  Call call(gpu, "activation_forward");
  const Extents extents = common_rows(args.input, args.gate, args.residual, args.output);
  const Index rows = extents.rows, width = extents.width;
  const auto input = input_or(args.input, width);
  const auto gate = input_or(args.gate, width, 1);
  const auto residual = input_or(args.residual, width, -0.0F);
  const auto output = optional_output<T>(args.output, width);
  with_best_form<vector_lanes<T>>(
      [&]<Form F>(F /*form*/) {
        const Extents packs{rows, width / F::lanes};
        call.launch(gate_elements<Stored<T>, F>, threads_for(rows * packs.width), packs,
                    args.activation, input, gate, residual, output);
      },
      input, gate, residual, output);
}

/// Queues grad_input = grad_output · gate · activation′(input), and grad_gate = grad_output ·
/// activation(input). Gradients must not overlap other tensors.
///
/// All tensors must lie on the context's device until the work has run. A missing tensor or a wrong
/// shape is a `ShapeError`, and nothing is queued.
template <RealElement T = float>
void activation_backward(Cuda& gpu, const ActivationBackwardArgs<T, Device>& args) {
  using namespace detail::on_gpu;
  detail::check(args);
  Call call(gpu, "activation_backward");
  const Extents extents = common_rows(args.input, args.gate, args.grad_output,
                                      args.grad_input.view(), args.grad_gate.view());
  const Index rows = extents.rows, width = extents.width;
  const auto input = input_or(args.input, width);
  const auto gate = input_or(args.gate, width, 1);
  const auto grad_output = input_or(args.grad_output, width);
  const auto grad_input = optional_output(args.grad_input, width);
  const auto grad_gate = optional_output(args.grad_gate, width);
  with_best_form<vector_lanes<T>>(
      [&]<Form F>(F /*form*/) {
        const Extents packs{rows, width / F::lanes};
        call.launch(gate_gradients<Stored<T>, F>, threads_for(rows * packs.width), packs,
                    args.activation, input, gate, grad_output, grad_input, grad_gate);
      },
      input, gate, grad_output, grad_input, grad_gate);
}

}  // namespace rankops
