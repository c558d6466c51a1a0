// layer_norm, which is also the RMS norm: arguments and rules.
#pragma once

#include "rankops/core/element.hpp"
#include "rankops/ops/in_place.hpp"

namespace rankops {

/// With x = input + residual, output = (x − mean) / √(variance + epsilon) · weight + bias. A row is
/// the last `axes` axes, and has a mean and a variance of its own.
template <class T = float, MemorySpace Space = Host>
struct LayerNormForwardArgs {
  View<const T, Space> input{};     ///< any shape of at least `axes` axes
  View<const T, Space> residual{};  ///< the same shape, optional
  View<const T, Space> weight{};    ///< a row's shape, optional
  View<const T, Space> bias{};      ///< a row's shape, optional
  View<T, Space> output{};          ///< as `input`; may be exactly `input` or `residual`
  View<T, Space> sum{};             ///< as `output`, optional: it gets x
  Index axes = 1;
  double epsilon = 1e-5;
  bool rms = false;  ///< takes the mean to be 0
};

template <class T = float, MemorySpace Space = Host>
struct LayerNormBackwardArgs {
  View<const T, Space> input{};        ///< any shape of at least `axes` axes
  View<const T, Space> residual{};     ///< the same shape, optional
  View<const T, Space> weight{};       ///< a row's shape, optional
  View<const T, Space> grad_output{};  ///< as `input`
  Grad<T, Space> grad_input{};         ///< as `input`, optional; it is the residual's gradient too
  Grad<T, Space> grad_weight{};        ///< a row's shape, optional
  Grad<T, Space> grad_bias{};          ///< a row's shape, optional
  Index axes = 1;
  double epsilon = 1e-5;
  bool rms = false;
};

struct LayerNormShapes {
  Shape output{};  ///< and that of `sum`
  Shape weight{};  ///< and that of `bias`

  constexpr bool operator==(const LayerNormShapes&) const = default;
};

struct LayerNormGradShapes {
  Shape grad_input{};
  Shape grad_weight{};
  Shape grad_bias{};

  constexpr bool operator==(const LayerNormGradShapes&) const = default;
};

constexpr LayerNormShapes layer_norm_shape(const Shape& input, Index axes = 1) {
  detail::require(axes >= 1 && axes <= input.ndim(), "layer_norm",
                  "axes must be at least 1, and at most the number of input's axes", "axes", axes,
                  "input", input);
  Shape row;
  for (Index axis = input.ndim() - axes; axis < input.ndim(); ++axis) row.push_back(input[axis]);
  return {.output = input, .weight = row};
}

constexpr LayerNormGradShapes layer_norm_grad_shape(const Shape& input, const Shape& grad_output,
                                                    Index axes = 1) {
  const LayerNormShapes shapes =
      layer_norm_shape(detail::require_grad_output("layer_norm", grad_output, input), axes);
  return {.grad_input = shapes.output, .grad_weight = shapes.weight, .grad_bias = shapes.weight};
}

namespace detail {

/// What all rows of a call share.
template <class Real>
struct NormSettings {
  Index width = 0;
  Real share = 0;          // 1 / width
  Real share_of_mean = 0;  // the same, or 0 for an RMS norm
  Real epsilon = 0;

  /// For arguments that have passed their checks.
  template <class Args>
  static NormSettings of(const Args& args) {
    const Index width = row_major(layer_norm_shape(args.input.shape(), args.axes).weight).size;
    const Real share = 1 / static_cast<Real>(greater(width, 1));
    return {width, share, args.rms ? 0 : share, static_cast<Real>(args.epsilon)};
  }
};

inline namespace RANKOPS_ISA {

/// Normalises the elements of one row, in lanes L.
///
/// The row's `centre` is its mean as one pass finds it. That is off by a rounding error of the
/// mean's size, which may be as large as the spread. So the second pass sums the distances from the
/// centre as well as their squares, and the first sum corrects both the mean and the variance.
template <class L, class V = typename L::Vector>
struct RowNorm {
  using Real = typename L::Real;

  [[gnu::always_inline]] RANKOPS_HOST_DEVICE static RowNorm of(const NormSettings<Real>& settings,
                                                               V centre, V distances, V squares) {
    const V error = distances * L::splat(settings.share_of_mean);
    const V variance = L::multiply_add(squares, L::splat(settings.share), -error * error);
    const V scale =
        L::divide(L::splat(1), L::root(L::not_negative(variance) + L::splat(settings.epsilon)));
    return {centre, scale, -error * scale};
  }

  [[gnu::always_inline]] RANKOPS_HOST_DEVICE V operator()(V x) const {
    return L::multiply_add(x - centre, scale, shift);
  }

  V centre;
  V scale;
  V shift;
};

/// The gradient of one row's elements. g is grad_output · weight, and n the normalised element.
template <class L, class V = typename L::Vector>
struct RowNormGradient {
  using Real = typename L::Real;

  [[gnu::always_inline]] RANKOPS_HOST_DEVICE static RowNormGradient of(
      const NormSettings<Real>& settings, V scale, Real sum_of_g, Real sum_of_gn) {
    return {scale, L::splat(-sum_of_g * settings.share_of_mean),
            L::splat(-sum_of_gn * settings.share)};
  }

  [[gnu::always_inline]] RANKOPS_HOST_DEVICE V operator()(V grad_output, V weight, V n) const {
    return scale * L::multiply_add(n, slope, L::multiply_add(grad_output, weight, shift));
  }

  V scale;
  V shift;
  V slope;
};

}  // namespace

template <class T>
void check_epsilon(const char* op, double epsilon) {
  const auto broken = SettingCheck<SumType<T>>().amount("epsilon", epsilon);
  if (broken.name != nullptr) fail<ShapeError>(op, "epsilon ", broken.rule, " (got ", epsilon, ')');
}

template <class T, class Space>
void check(const LayerNormForwardArgs<T, Space>& args) {
  constexpr const char* op = "layer_norm_forward";
  check_operands(op, {{Role::input, "input", args.input}});
  check_operands(
      op,
      {{Role::optional_input, "input", unless_replaced(args.input, args.output, args.sum)},
       {Role::optional_input, "residual", unless_replaced(args.residual, args.output, args.sum)},
       {Role::optional_input, "weight", args.weight},
       {Role::optional_input, "bias", args.bias},
       {Role::output, "output", args.output},
       {Role::optional_output, "sum", args.sum}});
  const LayerNormShapes shapes = layer_norm_shape(args.input.shape(), args.axes);
  check_shape(op, "residual", args.residual, shapes.output);
  check_shape(op, "weight", args.weight, shapes.weight);
  check_shape(op, "bias", args.bias, shapes.weight);
  check_shape(op, "output", args.output, shapes.output);
  check_shape(op, "sum", args.sum, shapes.output);
  check_epsilon<T>(op, args.epsilon);
}

template <class T, class Space>
void check(const LayerNormBackwardArgs<T, Space>& args) {
  constexpr const char* op = "layer_norm_backward";
  check_operands(op, {{Role::input, "input", args.input},
                      {Role::optional_input, "residual", args.residual},
                      {Role::optional_input, "weight", args.weight},
                      {Role::input, "grad_output", args.grad_output},
                      {Role::optional_output, "grad_input", args.grad_input},
                      {Role::optional_output, "grad_weight", args.grad_weight},
                      {Role::optional_output, "grad_bias", args.grad_bias}});
  const LayerNormGradShapes shapes =
      layer_norm_grad_shape(args.input.shape(), args.grad_output.shape(), args.axes);
  check_shape(op, "residual", args.residual, shapes.grad_input);
  check_shape(op, "weight", args.weight, shapes.grad_weight);
  check_shape(op, "grad_input", args.grad_input.view(), shapes.grad_input);
  check_shape(op, "grad_weight", args.grad_weight.view(), shapes.grad_weight);
  check_shape(op, "grad_bias", args.grad_bias.view(), shapes.grad_bias);
  check_epsilon<T>(op, args.epsilon);
}

}  // namespace detail
}  // namespace rankops
