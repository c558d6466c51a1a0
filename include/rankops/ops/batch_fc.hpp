// batch_fc, one fully connected layer for each slot: arguments and shape rules.
#pragma once

#include "rankops/core/element.hpp"
#include "rankops/ops/operands.hpp"

namespace rankops {

/// output[s] = activation(input[s] · weight[s] + bias[s]). U is T or SumType<T>.
template <class T = float, MemorySpace Space = Host, class U = T>
struct BatchFcForwardArgs {
  View<const U, Space> input{};   ///< [S, N, I]
  View<const T, Space> weight{};  ///< [S, I, O]
  View<const U, Space> bias{};    ///< [S, O], optional
  View<U, Space> output{};        ///< [S, N, O]
  Activation activation = Activation::none;
  View<U, Space> pre_activation{};  ///< [S, N, O], optional: the sums before the activation
};

template <class T = float, MemorySpace Space = Host>
struct BatchFcBackwardArgs {
  View<const T, Space> input{};        ///< [S, N, I]
  View<const T, Space> weight{};       ///< [S, I, O]
  View<const T, Space> grad_output{};  ///< [S, N, O]
  Grad<T, Space> grad_input{};         ///< [S, N, I], optional
  Grad<T, Space> grad_weight{};        ///< [S, I, O], optional
  Grad<T, Space> grad_bias{};          ///< [S, O], optional
  Activation activation = Activation::none;
  View<const T, Space> output{};          ///< [S, N, O], the forward pass's; for relu and sigmoid
  View<const T, Space> pre_activation{};  ///< [S, N, O], the forward pass's; for gelu and silu
};

struct BatchFcGradShapes {
  Shape grad_input{};
  Shape grad_weight{};
  Shape grad_bias{};

  constexpr bool operator==(const BatchFcGradShapes&) const = default;
};

namespace detail {

constexpr Shape slot_product_shape(const char* op, const Shape& input, const Shape& weight) {
  require(input.ndim() == 3, op, "input must have 3 axes, [S, N, I]", "input", input);
  require(weight.ndim() == 3, op, "weight must have 3 axes, [S, I, O]", "weight", weight);
  require(matches(input[0], weight[0]), op, "input and weight must have the same number of slots",
          "input", input, "weight", weight);
  require(matches(input[2], weight[1]), op, "weight must have one row for each column of input",
          "input", input, "weight", weight);
  return {known(input[0], weight[0]), input[1], weight[2]};
}

}  // namespace detail

/// The output's shape, [S, N, O].
constexpr Shape batch_fc_shape(const Shape& input, const Shape& weight) {
  return detail::slot_product_shape("batch_fc", input, weight);
}

constexpr Shape batch_fc_shape(const Shape& input, const Shape& weight, const Shape& bias) {
  using namespace detail;
  const Shape output = batch_fc_shape(input, weight);
  require(matches(bias, {output[0], output[2]}), "batch_fc", "bias must have shape [S, O]", "bias",
          bias, "input", input, "weight", weight);
  return {known(output[0], bias[0]), output[1], known(output[2], bias[1])};
}

constexpr BatchFcGradShapes batch_fc_grad_shape(const Shape& input, const Shape& weight,
                                                const Shape& bias, const Shape& grad_output) {
  const Shape output =
      detail::require_grad_output("batch_fc", grad_output, batch_fc_shape(input, weight, bias));
  const Index inner = detail::known(input[2], weight[1]);
  return {.grad_input = {output[0], output[1], inner},
          .grad_weight = {output[0], inner, output[2]},
          .grad_bias = {output[0], output[2]}};
}

constexpr BatchFcGradShapes batch_fc_grad_shape(const Shape& input, const Shape& weight,
                                                const Shape& grad_output) {
  return batch_fc_grad_shape(input, weight, {dynamic, dynamic}, grad_output);
}

namespace detail {

template <class T, class Space, class U>
void check(const BatchFcForwardArgs<T, Space, U>& args) {
  constexpr const char* op = "batch_fc_forward";
  const auto& [input, weight, bias, output, activation, pre_activation] = args;
  check_activation(op, activation);
  check_operands(op, {{Role::input, "input", input},
                      {Role::input, "weight", weight},
                      {Role::optional_input, "bias", bias},
                      {Role::output, "output", output},
                      {Role::optional_output, "pre_activation", pre_activation}});
  check_shape(op, "output", output,
              bias.present() ? batch_fc_shape(input.shape(), weight.shape(), bias.shape())
                             : batch_fc_shape(input.shape(), weight.shape()));
  check_shape(op, "pre_activation", pre_activation, output.shape());
}

template <class T, class Space>
void check(const BatchFcBackwardArgs<T, Space>& args) {
  constexpr const char* op = "batch_fc_backward";
  check_activation(op, args.activation);
  check_operands(
      op, {{Role::input, "input", args.input},
           {Role::input, "weight", args.weight},
           {Role::input, "grad_output", args.grad_output},
           {role_of(Kept::output, args.activation), "output", args.output},
           {role_of(Kept::pre_activation, args.activation), "pre_activation", args.pre_activation},
           {Role::optional_output, "grad_input", args.grad_input},
           {Role::optional_output, "grad_weight", args.grad_weight},
           {Role::optional_output, "grad_bias", args.grad_bias}});
  const BatchFcGradShapes shapes =
      batch_fc_grad_shape(args.input.shape(), args.weight.shape(), args.grad_output.shape());
  check_shape(op, "output", args.output, args.grad_output.shape());
  check_shape(op, "pre_activation", args.pre_activation, args.grad_output.shape());
  check_shape(op, "grad_input", args.grad_input.view(), shapes.grad_input);
  check_shape(op, "grad_weight", args.grad_weight.view(), shapes.grad_weight);
  check_shape(op, "grad_bias", args.grad_bias.view(), shapes.grad_bias);
}

}  // namespace detail
}  // namespace rankops
