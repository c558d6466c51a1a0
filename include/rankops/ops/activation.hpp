// The activations. Each is one rule, written once for the CPU's vectors and a GPU's threads.
#pragma once

#include <concepts>
#include <cstdint>

#include "rankops/ops/normal_pieces.hpp"
#include "rankops/ops/step_rule.hpp"

namespace rankops {

/// A NaN stays one in each of them.
enum class Activation : std::uint8_t {
  none,
  relu,    ///< max(x, 0)
  gelu,    ///< x · Φ(x), where Φ is the normal distribution function
  silu,    ///< x · sigmoid(x)
  sigmoid  ///< 1 / (1 + e⁻ˣ)
};

namespace detail {

/// The tensor of a forward pass from which a backward pass takes an activation's derivative.
enum class Kept : std::uint8_t { nothing, output, pre_activation };

inline namespace RANKOPS_ISA {

// A rule has these static members. L is `OneLane` or a vector with the same arithmetic.
//
//   name                      for messages and for Python
//   kept                      what `gradient` needs of the forward pass
//   value<L>(x)
//   gradient<L>(grad, kept)   `grad` times the derivative

struct IdentityRule {
  static constexpr const char* name = "none";
  static constexpr Kept kept = Kept::nothing;

  template <class L, class V>
  RANKOPS_HOST_DEVICE static V value(V x) {
    return x;
  }

  template <class L, class V>
  RANKOPS_HOST_DEVICE static V gradient(V grad, V /*nothing*/) {
    return grad;
  }
};

struct ReluRule {
  static constexpr const char* name = "relu";
  static constexpr Kept kept = Kept::output;

  template <class L, class V>
  [[gnu::always_inline]] RANKOPS_HOST_DEVICE static V value(V x) {
    return L::not_negative(x);
  }

  /// Zero where the output is not above 0, even if `grad` is not finite.
  template <class L, class V>
  [[gnu::always_inline]] RANKOPS_HOST_DEVICE static V gradient(V grad, V output) {
    return L::if_positive(output, grad, L::splat(0));
  }
};

template <class L>
[[gnu::always_inline]] RANKOPS_HOST_DEVICE inline typename L::Vector constant_in(double value) {
  return L::splat(static_cast<typename L::Real>(value));
}

/// lowest + x · (next + x · (...))
template <class L, class V, std::same_as<double>... Higher>
[[gnu::always_inline]] RANKOPS_HOST_DEVICE inline V polynomial([[maybe_unused]] V x, double lowest,
                                                               Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return constant_in<L>(lowest);
  } else {
    return L::multiply_add(polynomial<L>(x, higher...), x, constant_in<L>(lowest));
  }
}

/// With a = |x|, GELU is max(x, 0) − a · Φ(−a).
struct GeluRule {
  static constexpr const char* name = "gelu";
  static constexpr Kept kept = Kept::pre_activation;

  template <class L, class V>
  [[gnu::always_inline]] RANKOPS_HOST_DEVICE static V value(V x) {
    const V size = bounded_size<L>(x);
    return L::multiply_add(-size, tail<L>(size), L::not_negative(x));
  }

  template <class L, class V>
  [[gnu::always_inline]] RANKOPS_HOST_DEVICE static V gradient(V grad, V x) {
    const V below = slope_below<L>(bounded_size<L>(x));
    const V zero_or_nan = L::not_negative(x);
    return grad * L::if_positive(x, L::splat(1) - below, below + zero_or_nan);
  }

 private:
  /// Past the bound, Φ(−a) is far below the rounding error.
  template <class L, class V>
  [[gnu::always_inline]] RANKOPS_HOST_DEVICE static V bounded_size(V x) {
    constexpr double bound = sizeof(typename L::Real) == sizeof(float) ? 7.5 : 20;
    return L::size_up_to(x, constant_in<L>(PicksFromTables<L> ? Cubics::reach : bound));
  }

  /// The derivative at −a.
  template <class L, class V>
  [[gnu::always_inline]] RANKOPS_HOST_DEVICE static V slope_below(V a) {
    if constexpr (PicksFromTables<L>) {
      return NormalPieces<typename L::Real>::slope.template at<L>(a);
    } else {
      return L::multiply_add(-a, bell<L>(a) * constant_in<L>(0.3989422804014327), tail<L>(a));
    }
  }

  template <class L, class V>
  [[gnu::always_inline]] RANKOPS_HOST_DEVICE static V bell(V a) {
    return L::exp(a * a * constant_in<L>(-0.5));
  }

  /// Φ(−a). The polynomials are fits that minimise the error of max(1, a) · Φ(−a), which is 5·10⁻⁷
  /// in float and 5·10⁻¹⁵ in double. The first needs neither an exponential nor a division.
  template <class L, class V>
  [[gnu::always_inline]] RANKOPS_HOST_DEVICE static V tail(V a) {
    if constexpr (PicksFromTables<L>) {
      return NormalPieces<typename L::Real>::tail.template at<L>(a);
    } else if constexpr (sizeof(typename L::Real) == sizeof(float)) {
      V root = polynomial<L>(a, 0.957603335, -0.0477567278, -0.0178372990, -0.00130436278,
                             0.000634455180, -2.84325142e-5, -1.89742070e-6);
      root = root * root;
      root = root * root;
      root = root * root;
      return root * root;
    } else {
      const V u = L::divide(L::splat(8), a + L::splat(4)) - L::splat(1.25);
      return bell<L>(a) *
             polynomial<L>(u, 0.14603314436044185, 0.24812919775424097, 0.1910764805524426,
                           0.10794193888230634, 0.04156217975792688, 0.008279969227353086,
                           -0.0008575886222005093, -0.0008657753526287292, -2.306580051459131e-5,
                           8.987027581247326e-5, 4.262635243348044e-6, -1.2794611567801175e-5,
                           2.640722417230571e-6);
    }
  }
};

/// The sigmoid of x and its derivative, from e^−|x|, which neither overflows nor cancels.
template <class L>
struct Logistic {
  typename L::Vector value;
  typename L::Vector slope;

  [[gnu::always_inline]] RANKOPS_HOST_DEVICE static Logistic of(typename L::Vector x) {
    const auto odds = L::exp(-L::size(x));
    const auto larger = L::divide(L::splat(1), L::splat(1) + odds);
    const auto smaller = odds * larger;
    return {L::if_positive(x, larger, smaller), smaller * larger};
  }
};

struct SiluRule {
  static constexpr const char* name = "silu";
  static constexpr Kept kept = Kept::pre_activation;

  template <class L, class V>
  [[gnu::always_inline]] RANKOPS_HOST_DEVICE static V value(V x) {
    return x * Logistic<L>::of(x).value;
  }

  template <class L, class V>
  [[gnu::always_inline]] RANKOPS_HOST_DEVICE static V gradient(V grad, V x) {
    const auto sigmoid = Logistic<L>::of(x);
    return grad * L::multiply_add(x, sigmoid.slope, sigmoid.value);
  }
};

struct SigmoidRule {
  static constexpr const char* name = "sigmoid";
  static constexpr Kept kept = Kept::output;

  template <class L, class V>
  [[gnu::always_inline]] RANKOPS_HOST_DEVICE static V value(V x) {
    return Logistic<L>::of(x).value;
  }

  template <class L, class V>
  [[gnu::always_inline]] RANKOPS_HOST_DEVICE static V gradient(V grad, V output) {
    return grad * (output * (L::splat(1) - output));
  }
};

/// Calls use(rule), or returns false for a value that is no enumerator. An enumerator without a
/// case here does not compile in our builds.
template <class Use>
[[gnu::always_inline]] RANKOPS_HOST_DEVICE constexpr bool with_rule(Activation activation,
                                                                    const Use& use) {
  switch (activation) {
    case Activation::none:
      return use(IdentityRule()), true;
    case Activation::relu:
      return use(ReluRule()), true;
    case Activation::gelu:
      return use(GeluRule()), true;
    case Activation::silu:
      return use(SiluRule()), true;
    case Activation::sigmoid:
      return use(SigmoidRule()), true;
  }
  return false;
}

/// Null for a value that is no enumerator.
RANKOPS_HOST_DEVICE constexpr const char* name_of(Activation activation) {
  const char* name = nullptr;
  with_rule(activation, [&](auto rule) { name = decltype(rule)::name; });
  return name;
}

RANKOPS_HOST_DEVICE constexpr Kept kept_by(Activation activation) {
  Kept kept = Kept::nothing;
  with_rule(activation, [&](auto rule) { kept = decltype(rule)::kept; });
  return kept;
}

/// Whether a product's tiles apply the activation in their registers. Only the ReLU is short enough
/// to be compiled into each tile, and only if the sums before it are not wanted.
constexpr bool tiles_rectify(Activation activation, bool keeps_sums) {
  return activation == Activation::relu && !keeps_sums;
}

}  // namespace
}  // namespace detail
}  // namespace rankops
