// The arithmetic of one example of the log loss and the AUC, for host and device.
#pragma once

#include <cstdint>
#include <limits>
#include <type_traits>

#include "rankops/core/index.hpp"

namespace rankops::detail {

enum class Labels : std::uint8_t {
  chances,  // anything in [0, 1], for the loss
  binary    // 0 or 1, with a logit that is not NaN, for counts
};

inline namespace RANKOPS_ISA {

/// A weight must be finite and at least 0. It compares bits, which -ffast-math cannot reason away,
/// and has no branch, so loops vectorise.
template <class Real>
[[gnu::always_inline]] RANKOPS_HOST_DEVICE inline bool is_valid_example(Labels allowed, Real logit,
                                                                        Real label,
                                                                        Real weight = 1) {
  constexpr bool is_float = sizeof(Real) == sizeof(float);
  using Plain = std::conditional_t<is_float, float, double>;
  using Bits = std::conditional_t<is_float, std::uint32_t, std::uint64_t>;
  constexpr auto one = static_cast<Bits>(is_float ? 0x3F800000U : 0x3FF0000000000000U);
  constexpr auto infinity = static_cast<Bits>(is_float ? 0x7F800000U : 0x7FF0000000000000U);
  const auto label_bits = __builtin_bit_cast(Bits, static_cast<Plain>(label));
  const auto logit_bits = __builtin_bit_cast(Bits, static_cast<Plain>(logit));
  const auto weight_bits = __builtin_bit_cast(Bits, static_cast<Plain>(weight));
  const int is_zero = label_bits << 1U == 0;
  const int has_valid_weight = int{weight_bits << 1U == 0} | int{weight_bits < infinity};
  if (allowed == Labels::chances) {
    return ((is_zero | int{label_bits <= one}) & has_valid_weight) != 0;
  }
  return ((is_zero | int{label_bits == one}) & int{logit_bits << 1U <= infinity << 1U}) != 0;
}

/// For a logit that is not NaN, and up to 2³¹ − 1 bins.
[[gnu::always_inline]] RANKOPS_HOST_DEVICE inline int bin_of(double logit, int bins) {
  constexpr double widest_logit = 16;
  const double place = (logit + widest_logit) * (bins / (2 * widest_logit));
  const double last = bins - 1;
  const double below_last = place < last ? place : last;
  return static_cast<int>(below_last > 0 ? below_last : 0);
}

/// 1 / K + x / (K + 4) + x² / (K + 8) + ..., up to the divisor `Last`.
template <class Real, class L, int K, int Last, class Vector>
[[gnu::always_inline]] RANKOPS_HOST_DEVICE inline Vector half_series(Vector x) {
  if constexpr (K + 4 > Last) {
    return L::splat(Real{1} / K);
  } else {
    return L::multiply_add(half_series<Real, L, K + 4, Last>(x), x, L::splat(Real{1} / K));
  }
}

/// log(1 + x) for x in [0, 1], as 2·atanh(x / (2 + x)), whose series gains three bits with each
/// term. Its even and odd terms are summed apart, which halves the chain of dependent steps.
/// xsimd's own function divides inexactly on NEON.
template <class Real, class L, class Vector>
[[gnu::always_inline]] RANKOPS_HOST_DEVICE inline Vector log_of_one_plus(Vector x) {
  constexpr int last = 2 * (std::numeric_limits<Real>::digits / 3 - 1) - 1;
  const Vector ratio = L::divide(x, L::splat(2) + x);
  const Vector square = ratio * ratio;
  return (ratio + ratio) * L::multiply_add(half_series<Real, L, 3, last>(square * square), square,
                                           half_series<Real, L, 1, last>(square * square));
}

/// The cross-entropy of sigmoid(logit) with the label, and its derivative by the logit, in lanes L.
/// Both are still to be multiplied by the weight, and are finite if that is 0. It never takes the
/// exponential of a positive number, so nothing overflows.
template <class Real, class L, class Vector = typename L::Vector>
struct CrossEntropy {
  [[gnu::always_inline]] RANKOPS_HOST_DEVICE CrossEntropy(Vector logit, Vector label,
                                                          Vector weight) {
    const Vector zero = L::splat(0);
    logit = L::if_zero(weight, zero, logit);
    const Vector one = L::splat(1);
    const Vector if_negative = L::clamp(logit, -one, zero);
    const Vector size = L::if_zero(if_negative, logit, -logit);
    // `predicted` is sigmoid(−|logit|), which is at most 1/2 and so loses no digits. It is the
    // chance of a click for a negative logit, and else of no click. `observed` is the label,
    // flipped alike.
    const Vector odds = L::exp(-size);
    const Vector predicted = L::divide(odds, one + odds);
    const Vector observed = L::if_zero(if_negative, one - label, label);
    value = L::if_zero(observed, zero, observed * size) + log_of_one_plus<Real, L>(odds);
    slope = L::if_zero(if_negative, observed - predicted, predicted - observed);
  }

  Vector value;
  Vector slope;
};

}  // namespace
}  // namespace rankops::detail
