// The optimisers: each one's settings and its rule, written once for host and device.
//
// r is `learning_rate`, which is required, and t the step. State starts at zero. `weight_decay` λ
// is decoupled: w is first multiplied by 1 − r·λ.
#pragma once

#include <concepts>

#include "rankops/core/shape.hpp"
#include "rankops/ops/step_rule.hpp"

namespace rankops {

/// w −= r·g
struct Sgd {
  double learning_rate = detail::not_given;
  double weight_decay = 0;
};

/// a += g²; w −= r·g / (√a + ε). The state is a, [V, D].
struct Adagrad {
  double learning_rate = detail::not_given;
  double epsilon = 1e-10;
  double weight_decay = 0;
};

/// a += the row's mean of g²; w −= r·g / (√a + ε). The state is a, [V].
struct RowwiseAdagrad {
  double learning_rate = detail::not_given;
  double epsilon = 1e-8;
  double weight_decay = 0;
};

/// m = β₁m + (1 − β₁)g; v = β₂v + (1 − β₂)g²; w −= r·(m / (1 − β₁ᵗ)) / (√(v / (1 − β₂ᵗ)) + ε).
/// The state is m and v, [V, 2, D].
struct Adam {
  double learning_rate = detail::not_given;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double weight_decay = 0;
};

/// FTRL-Proximal: z += g − w·(√(n + g²) − √n) / r; n += g²; w = 0 if |z| <= l1, and else
/// −(z − sign(z)·l1) / ((β + √n) / r + l2). The state is n and z, [V, 2, D]. A step first sets z
/// to the value that gives the present weight at the present rate, so a change of rate moves no
/// weight. Where n and z are both 0, it sets z = −w·β / r.
struct Ftrl {
  double learning_rate = detail::not_given;
  double l1 = 0;
  double l2 = 0;
  double beta = 1;
};

namespace detail {

template <class... Each>
struct OptimizerList {
  template <class T>
  static constexpr bool holds = (std::same_as<T, Each> || ...);

  template <template <class...> class Target>
  using Into = Target<Each...>;
};

using Optimizers = OptimizerList<Sgd, Adagrad, RowwiseAdagrad, Adam, Ftrl>;

template <class T>
concept KnownOptimizer = Optimizers::holds<T>;

/// w = (1 − r·λ)·w − r·direction, with which most rules end.
template <class Real>
struct Descent {
  Real kept;
  Real rate;

  template <class Optimizer>
  RANKOPS_HOST_DEVICE static constexpr auto check(const Optimizer& optimizer) {
    return SettingCheck<Real>{}
        .amount("weight_decay", optimizer.weight_decay)
        .amount("learning_rate * weight_decay", optimizer.learning_rate * optimizer.weight_decay);
  }

  template <class Optimizer>
  RANKOPS_HOST_DEVICE static constexpr Descent of(const Optimizer& optimizer) {
    return {static_cast<Real>(1 - optimizer.learning_rate * optimizer.weight_decay),
            static_cast<Real>(optimizer.learning_rate)};
  }

  template <class L, class V>
  RANKOPS_HOST_DEVICE V along(V w, V direction) const {
    return L::multiply_add(L::splat(-rate), direction, L::splat(kept) * w);
  }
};

template <class Real>
struct StepRule<Sgd, Real> : RuleTraits<0> {
  static constexpr const char* name = "Sgd";

  Descent<Real> descent;

  RANKOPS_HOST_DEVICE static constexpr auto check(const Sgd& sgd) {
    return Descent<Real>::check(sgd);
  }

  RANKOPS_HOST_DEVICE static StepRule at(const Sgd& sgd, std::uint64_t /*t*/) {
    return {{}, Descent<Real>::of(sgd)};
  }

  template <class L, class V>
  RANKOPS_HOST_DEVICE V step(V w, V g, V* /*state*/) const {
    return descent.template along<L>(w, g);
  }
};

template <class Real>
struct StepRule<Adagrad, Real> : RuleTraits<1> {
  static constexpr const char* name = "Adagrad";

  Descent<Real> descent;
  Real epsilon;

  RANKOPS_HOST_DEVICE static constexpr auto check(const Adagrad& adagrad) {
    return Descent<Real>::check(adagrad).amount("epsilon", adagrad.epsilon);
  }

  RANKOPS_HOST_DEVICE static StepRule at(const Adagrad& adagrad, std::uint64_t /*t*/) {
    return {{}, Descent<Real>::of(adagrad), static_cast<Real>(root_guard<Real>(adagrad.epsilon))};
  }

  template <class L, class V>
  RANKOPS_HOST_DEVICE V step(V w, V g, V* state) const {
    V& a = state[0];
    a = L::multiply_add(g, g, a);
    return descent.template along<L>(w, L::divide(g, L::root(a) + L::splat(epsilon)));
  }
};

template <class Real>
struct StepRule<RowwiseAdagrad, Real> : RuleTraits<0, /*RowState=*/true> {
  static constexpr const char* name = "RowwiseAdagrad";

  Descent<Real> descent;
  Real epsilon;

  RANKOPS_HOST_DEVICE static constexpr auto check(const RowwiseAdagrad& rowwise) {
    return Descent<Real>::check(rowwise).amount("epsilon", rowwise.epsilon);
  }

  RANKOPS_HOST_DEVICE static StepRule at(const RowwiseAdagrad& rowwise, std::uint64_t /*t*/) {
    return {{}, Descent<Real>::of(rowwise), static_cast<Real>(root_guard<Real>(rowwise.epsilon))};
  }

  template <class L>
  RANKOPS_HOST_DEVICE Real row_scale(Real& a, Real mean_square) const {
    a += mean_square;
    return 1 / (L::root(a) + epsilon);
  }

  template <class L, class V>
  RANKOPS_HOST_DEVICE V step(V w, V scaled_g, V* /*state*/) const {
    return descent.template along<L>(w, scaled_g);
  }
};

template <class Real>
struct StepRule<Adam, Real> : RuleTraits<2, /*RowState=*/false, /*CountsSteps=*/true> {
  static constexpr const char* name = "Adam";

  /// A running mean, and the factor that makes up for its start at zero.
  struct Moment {
    Real kept;
    Real taken;
    Real correction;
  };

  Descent<Real> descent;
  Moment first;
  Moment second;  // its correction is for the root
  Real epsilon;

  RANKOPS_HOST_DEVICE static constexpr auto check(const Adam& adam) {
    return Descent<Real>::check(adam)
        .fraction("beta1", adam.beta1)
        .fraction("beta2", adam.beta2)
        .amount("epsilon", adam.epsilon);
  }

  RANKOPS_HOST_DEVICE static StepRule at(const Adam& adam, std::uint64_t t) {
    return {{},
            Descent<Real>::of(adam),
            {static_cast<Real>(adam.beta1), static_cast<Real>(1 - adam.beta1),
             static_cast<Real>(1 / (1 - whole_power(adam.beta1, t)))},
            {static_cast<Real>(adam.beta2), static_cast<Real>(1 - adam.beta2),
             static_cast<Real>(1 / std::sqrt(1 - whole_power(adam.beta2, t)))},
            static_cast<Real>(root_guard<Real>(adam.epsilon))};
  }

  template <class L, class V>
  RANKOPS_HOST_DEVICE V step(V w, V g, V* state) const {
    V& m = state[0];
    V& v = state[1];
    m = L::multiply_add(L::splat(first.taken), g, L::splat(first.kept) * m);
    v = L::multiply_add(L::splat(second.taken) * g, g, L::splat(second.kept) * v);
    const V divisor = L::multiply_add(L::root(v), L::splat(second.correction), L::splat(epsilon));
    return descent.template along<L>(w, L::divide(L::splat(first.correction) * m, divisor));
  }
};

template <class Real>
struct StepRule<Ftrl, Real> : RuleTraits<2> {
  static constexpr const char* name = "Ftrl";

  Real inverse_rate;
  Real l1;
  Real l2;
  Real least_divisor;  // β / r + l2, and above 0

  RANKOPS_HOST_DEVICE static constexpr auto check(const Ftrl& ftrl) {
    const bool positive = ftrl.learning_rate > 0;
    const double rate = positive ? ftrl.learning_rate : 1;
    return SettingCheck<Real>{}
        .that(positive, "learning_rate", "must be above 0 for Ftrl", ftrl.learning_rate)
        .amount("l1", ftrl.l1)
        .amount("l2", ftrl.l2)
        .amount("beta", ftrl.beta)
        .amount("1 / learning_rate", 1 / rate)
        .amount("beta / learning_rate + l2", ftrl.beta / rate + ftrl.l2);
  }

  RANKOPS_HOST_DEVICE static StepRule at(const Ftrl& ftrl, std::uint64_t /*t*/) {
    const double divisor = root_guard<Real>(ftrl.beta) / ftrl.learning_rate;
    return {{},
            static_cast<Real>(1 / ftrl.learning_rate),
            static_cast<Real>(ftrl.l1),
            static_cast<Real>(ftrl.l2),
            static_cast<Real>(at_least(divisor + ftrl.l2, RealLimits<Real>::smallest))};
  }

  template <class L, class V>
  RANKOPS_HOST_DEVICE V step(V w, V g, V* state) const {
    V& n = state[0];
    V& z = state[1];
    const V zero = L::splat(0);
    const V low = L::splat(-l1);
    const V high = L::splat(l1);
    // The part of z that the weight does not account for: z = −w·divisor + excess.
    const V against_w = L::if_zero(L::clamp(w, zero, L::splat(1)), high, low);
    const V if_trained = L::if_zero(w, L::clamp(z, low, high), against_w);
    const V excess = L::if_zero(n, L::if_zero(z, L::splat(l2) * w, if_trained), if_trained);
    n = L::multiply_add(g, g, n);
    const V divisor = L::multiply_add(L::root(n), L::splat(inverse_rate), L::splat(least_divisor));
    z = L::multiply_add(-w, divisor, excess + g);
    // The new weight is (clamped − z) / divisor. Written as a change, a gradient of 0 keeps its
    // bits.
    const V clamped = L::clamp(z, low, high);
    return L::if_zero(clamped - z, zero, w + L::divide(clamped - excess - g, divisor));
  }
};

}  // namespace detail

/// The shape of an optimiser's state. The table's last axis is D, and its others make the V rows.
template <detail::KnownOptimizer Optimizer>
constexpr Shape state_shape(const Optimizer& /*optimizer*/, const Shape& table) {
  using Rule = detail::StepRule<Optimizer, float>;
  Index rows = 1;
  for (int axis = 0; axis + 1 < table.ndim(); ++axis) {
    rows = detail::times("state_shape", rows, table[axis]);
  }
  const Index width = table.ndim() == 0 ? 1 : table.back();
  if (Rule::has_row_state) return {rows};
  if (Rule::element_states > 1) return {rows, Rule::element_states, width};
  return {rows, Rule::element_states == 1 ? width : 0};
}

}  // namespace rankops
