// A layer whose weights were laid out beforehand: its precisions and its shape rules.
#pragma once

#include "rankops/ops/batch_fc.hpp"

namespace rankops {

/// The arithmetic of a product whose tensors hold floats.
enum class Precision : std::uint8_t {
  float32,
  float16,   ///< the weights are rounded to fp16
  bfloat16,  ///< weights and inputs are rounded to bf16, and summed in float
  int8       ///< each column of weights, and each row of input, has 255 levels and its own scale
};

/// The output's shape, [S, N, O].
constexpr Shape packed_fc_shape(const Shape& input, const Shape& weight) {
  return detail::slot_product_shape("packed_fc", input, weight);
}

namespace detail {

template <class Args>
void check_packed_fc(const char* op, const Args& args, const Shape& weight) {
  check_activation(op, args.activation);
  check_operands(op, {{Role::input, "input", args.input},
                      {Role::optional_input, "bias", args.bias},
                      {Role::output, "output", args.output},
                      {Role::optional_input, "gate", args.gate},
                      {Role::optional_input, "residual", args.residual}});
  const Shape output = packed_fc_shape(args.input.shape(), weight);
  check_shape(op, "bias", args.bias, {output[0], output[2]});
  check_shape(op, "output", args.output, output);
  check_shape(op, "gate", args.gate, output);
  check_shape(op, "residual", args.residual, output);
}

}  // namespace detail
}  // namespace rankops
