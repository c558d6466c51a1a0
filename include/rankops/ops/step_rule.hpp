// What an optimiser's rule is written with, for host and device. The rules are in optimizers.hpp.
#pragma once

#include <cmath>
#include <limits>

#include "rankops/core/index.hpp"

namespace rankops::detail {

inline constexpr double not_given = std::numeric_limits<double>::quiet_NaN();

/// The range of Real, as far as settings, which are doubles, can reach it.
template <class Real>
struct RealLimits {
  static constexpr bool is_float = sizeof(Real) == sizeof(float);
  static constexpr double largest = is_float ? 0x1.FFFFFEp127 : 0x1.FFFFFFFFFFFFFp1023;
  static constexpr double smallest = is_float ? 0x1p-126 : 0x1p-1022;
  static constexpr double smallest_root = is_float ? 0x1p-63 : 0x1p-511;
};

/// The first setting that breaks its rule, in a chain of checks.
template <class Real>
struct SettingCheck {
  const char* name = nullptr;  // null while all is well
  const char* rule = nullptr;
  double value = 0;

  RANKOPS_HOST_DEVICE constexpr SettingCheck that(bool holds, const char* its_name,
                                                  const char* its_rule, double its_value) const {
    return holds || name != nullptr ? *this : SettingCheck{its_name, its_rule, its_value};
  }

  RANKOPS_HOST_DEVICE constexpr SettingCheck amount(const char* its_name, double its_value) const {
    return that(its_value >= 0 && its_value <= RealLimits<Real>::largest, its_name,
                RealLimits<Real>::is_float ? "must be at least 0, and finite as a float"
                                           : "must be at least 0, and finite",
                its_value);
  }

  RANKOPS_HOST_DEVICE constexpr SettingCheck fraction(const char* its_name,
                                                      double its_value) const {
    return that(its_value >= 0 && its_value < 1, its_name, "must lie in [0, 1)", its_value);
  }
};

/// What an optimiser keeps for a table [V, D], and whether it needs the step's number.
template <int ElementStates, bool RowState = false, bool CountsSteps = false>
struct RuleTraits {
  static constexpr int element_states = ElementStates;  // 1 is [V, D], and k > 1 is [V, k, D]
  static constexpr bool has_row_state = RowState;       // [V]
  static constexpr bool counts_steps = CountsSteps;

  static_assert(ElementStates == 0 || !RowState, "there is one state tensor");
};

/// One step of an optimiser, with that step's constants in Real. Each specialisation derives from
/// `RuleTraits`, and has these members:
///
///   name                      static: the optimiser's, for messages and files
///   check(optimizer)          static: the `SettingCheck` of all but `learning_rate`'s own range
///   at(optimizer, t)          static: the rule for step t, for settings that passed
///   step<L>(w, g, state)      the new weights, in lanes L; updates state[0 .. element_states)
///   row_scale<L>(state, s)    with row state: takes the row's mean of g² into it, and gives the
///                             factor by which g is multiplied before `step`
template <class Optimizer, class Real>
struct StepRule;

inline namespace RANKOPS_ISA {

/// The arithmetic that rules may use beside + − · /, on one value. The CPU's vectors have the same.
template <class T>
struct OneLane {
  using Real = T;
  using Vector = T;
  static constexpr Index width = 1;

  RANKOPS_HOST_DEVICE static T splat(T value) { return value; }
  RANKOPS_HOST_DEVICE static T multiply_add(T a, T b, T c) { return a * b + c; }
  RANKOPS_HOST_DEVICE static T divide(T a, T b) { return a / b; }
  RANKOPS_HOST_DEVICE static T root(T value) { return std::sqrt(value); }
  RANKOPS_HOST_DEVICE static T exp(T value) { return std::exp(value); }
  RANKOPS_HOST_DEVICE static T if_zero(T value, T then, T otherwise) {
    return value == 0 ? then : otherwise;
  }
  RANKOPS_HOST_DEVICE static T clamp(T value, T low, T high) {
    return value < low ? low : value > high ? high : value;
  }
  RANKOPS_HOST_DEVICE static T if_positive(T value, T then, T otherwise) {
    return value > 0 ? then : otherwise;
  }
  /// A NaN stays one.
  RANKOPS_HOST_DEVICE static T not_negative(T value) { return value < 0 ? 0 : value; }
  RANKOPS_HOST_DEVICE static T size(T value) { return std::fabs(value); }
  /// The lesser of |value| and `limit`, and `limit` for a NaN.
  RANKOPS_HOST_DEVICE static T size_up_to(T value, T limit) {
    return size(value) < limit ? size(value) : limit;
  }
};

RANKOPS_HOST_DEVICE constexpr double at_least(double value, double floor) {
  return value < floor ? floor : value;
}

/// What is added to the root of a sum of squares. Below the floor those squares underflow, and a
/// gradient of zero would give 0 / 0.
template <class Real>
RANKOPS_HOST_DEVICE constexpr double root_guard(double epsilon) {
  return at_least(epsilon, RealLimits<Real>::smallest_root);
}

/// By squaring, which needs no library and so gives every back end the same bits.
RANKOPS_HOST_DEVICE constexpr double whole_power(double base, std::uint64_t exponent) {
  double result = 1;
  for (; exponent > 0; exponent /= 2, base *= base) {
    if (exponent % 2 == 1) result *= base;
  }
  return result;
}

}  // namespace
}  // namespace rankops::detail
