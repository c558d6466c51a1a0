// An activation with a gate and a residual, on CUDA.
#pragma once

#include "rankops/cuda/detail/runtime/call.cuh"
#include "rankops/cuda/detail/tensors/optional.cuh"
#include "rankops/ops/gated_activation.hpp"

namespace rankops {
namespace detail::on_gpu {

template <class T>
__global__ void gate_elements(Index count, Activation activation, InputOr<T> input, InputOr<T> gate,
                              InputOr<T> residual, OptionalOutput<T> output) {
  using L = OneLane<SumType<T>>;
  with_rule(activation, [&](auto rule) {
    for (const Index at : thread_items(count)) {
      const auto value = decltype(rule)::template value<L>(input[at]);
      output.write(at, L::multiply_add(value, gate[at], residual[at]));
    }
  });
}

template <class T>
__global__ void gate_gradients(Index count, Activation activation, InputOr<T> input,
                               InputOr<T> gate, InputOr<T> grad_output,
                               OptionalOutput<T> grad_input, OptionalOutput<T> grad_gate) {
  using L = OneLane<SumType<T>>;
  with_rule(activation, [&](auto rule) {
    for (const Index at : thread_items(count)) {
      const GatedGradients<decltype(rule), L> gradients(input[at], gate[at], grad_output[at]);
      grad_input.write(at, gradients.of_input);
      grad_gate.write(at, gradients.of_gate);
    }
  });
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
  call.launch(gate_elements<Stored<T>>, threads_for(args.input.size()), args.input.size(),
              args.activation, input_or(args.input), input_or(args.gate, 1),
              input_or(args.residual, -0.0F), optional_output<T>(args.output));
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
  call.launch(gate_gradients<Stored<T>>, threads_for(args.input.size()), args.input.size(),
              args.activation, input_or(args.input), input_or(args.gate, 1),
              input_or(args.grad_output), optional_output(args.grad_input),
              optional_output(args.grad_gate));
}

}  // namespace rankops
