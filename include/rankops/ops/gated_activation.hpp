// An activation as an operator of its own, with a gate and a residual: arguments and rules.
#pragma once

#include "rankops/core/element.hpp"
#include "rankops/ops/in_place.hpp"

namespace rankops {

/// output = activation(input) · gate + residual, element by element.
template <class T = float, MemorySpace Space = Host>
struct ActivationForwardArgs {
  View<const T, Space> input{};     ///< any shape
  View<const T, Space> gate{};      ///< the same shape, optional
  View<const T, Space> residual{};  ///< the same shape, optional
  View<T, Space> output{};          ///< the same shape; may be exactly `input` or `residual`
  Activation activation = Activation::none;
};

/// The residual's gradient is `grad_output` itself.
template <class T = float, MemorySpace Space = Host>
struct ActivationBackwardArgs {
  View<const T, Space> input{};        ///< any shape
  View<const T, Space> gate{};         ///< the same shape, optional
  View<const T, Space> grad_output{};  ///< the same shape
  Grad<T, Space> grad_input{};         ///< the same shape, optional
  Grad<T, Space> grad_gate{};          ///< the same shape, optional; it needs `gate`
  Activation activation = Activation::none;
};

/// The output's shape. Leave out the shapes of tensors that the call leaves out.
constexpr Shape activation_shape(const Shape& input) { return input; }

constexpr Shape activation_shape(const Shape& input, const Shape& gate_or_residual) {
  detail::require(detail::matches(gate_or_residual, input), "activation",
                  "gate and residual must have the shape of input", "input", input, "other",
                  gate_or_residual);
  return detail::known(input, gate_or_residual);
}

constexpr Shape activation_shape(const Shape& input, const Shape& gate, const Shape& residual) {
  return activation_shape(activation_shape(input, gate), residual);
}

/// The shape of both gradients.
constexpr Shape activation_grad_shape(const Shape& input, const Shape& grad_output) {
  return detail::require_grad_output("activation", grad_output, input);
}

namespace detail {
inline namespace RANKOPS_ISA {

/// Both gradients of activation(x) · gate, in lanes L.
template <class Rule, class L, class V = typename L::Vector>
struct GatedGradients {
  [[gnu::always_inline]] RANKOPS_HOST_DEVICE GatedGradients(V x, V gate, V grad_output) {
    const V value = Rule::template value<L>(x);
    of_input =
        Rule::template gradient<L>(grad_output * gate, Rule::kept == Kept::output ? value : x);
    of_gate = grad_output * value;
  }

  V of_input;
  V of_gate;
};

}  // namespace

template <class T, class Space>
void check(const ActivationForwardArgs<T, Space>& args) {
  constexpr const char* op = "activation_forward";
  check_activation(op, args.activation);
  check_operands(op, {{Role::input, "input", args.input}});
  check_operands(op,
                 {{Role::optional_input, "input", unless_replaced(args.input, args.output)},
                  {Role::optional_input, "gate", args.gate},
                  {Role::optional_input, "residual", unless_replaced(args.residual, args.output)},
                  {Role::output, "output", args.output}});
  check_shape(op, "gate", args.gate, args.input.shape());
  check_shape(op, "residual", args.residual, args.input.shape());
  check_shape(op, "output", args.output, args.input.shape());
}

template <class T, class Space>
void check(const ActivationBackwardArgs<T, Space>& args) {
  constexpr const char* op = "activation_backward";
  check_activation(op, args.activation);
  check_operands(op, {{Role::input, "input", args.input},
                      {Role::optional_input, "gate", args.gate},
                      {Role::input, "grad_output", args.grad_output},
                      {Role::optional_output, "grad_input", args.grad_input},
                      {Role::optional_output, "grad_gate", args.grad_gate}});
  if (args.grad_gate.present() && !args.gate.present()) {
    fail<ShapeError>(op, "grad_gate needs gate, which is absent");
  }
  check_shape(op, "gate", args.gate, args.input.shape());
  check_shape(op, "grad_output", args.grad_output, args.input.shape());
  check_shape(op, "grad_input", args.grad_input.view(), args.input.shape());
  check_shape(op, "grad_gate", args.grad_gate.view(), args.input.shape());
}

}  // namespace detail
}  // namespace rankops
