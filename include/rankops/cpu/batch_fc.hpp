// batch_fc on the CPU.
#pragma once

#include "rankops/cpu/detail/products/differentiate_slots.hpp"
#include "rankops/cpu/detail/products/multiply_slots.hpp"

namespace rankops {

/// output[s] = activation(input[s] · weight[s] + bias[s]). A row's bits do not depend on the other
/// rows. `pre_activation`, if it is given, gets the sums before the activation. Outputs must not
/// overlap other tensors.
///
/// Throws a `ShapeError` for a missing tensor or a wrong shape, and has then written nothing.
template <RealElement T = float, detail::SameOrSumOf<T> U = T>
void batch_fc_forward(Cpu& cpu, const BatchFcForwardArgs<T, Host, U>& args) {
  using namespace detail;
  check(args);
  if (args.output.size() == 0) return;
  Workspace work(cpu);
  multiply_slots(work, args);
}

/// grad_input[s] = grad_output[s] · weight[s]ᵀ; grad_weight[s] = input[s]ᵀ · grad_output[s];
/// grad_bias[s] = the sum of the rows of grad_output[s]. An activation first multiplies
/// grad_output by its derivative. Gradients must not overlap other tensors.
///
/// Throws a `ShapeError` for a missing tensor or a wrong shape, and has then written nothing.
/// relu and sigmoid require `output`, and gelu and silu require `pre_activation`.
template <RealElement T = float>
void batch_fc_backward(Cpu& cpu, const BatchFcBackwardArgs<T, Host>& args) {
  using namespace detail;
  check(args);
  if (args.grad_input.view().size() == 0 && args.grad_weight.view().size() == 0 &&
      args.grad_bias.view().size() == 0) {
    return;
  }
  Workspace work(cpu);
  differentiate_slots(work, args);
}

}  // namespace rankops
