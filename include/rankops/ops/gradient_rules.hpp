// Which gradients a strict update refuses, for host and device.
#pragma once

#include <cstdint>

#include "rankops/core/error.hpp"
#include "rankops/core/index.hpp"

namespace rankops::detail {

/// A gradient may reach ±2 to this power. Its square then leaves a factor of 2⁴⁸ in float for all
/// the sums that an optimiser takes, so that no state overflows.
template <class Real>
inline constexpr int gradient_exponent = sizeof(Real) == sizeof(float) ? 40 : 400;

/// Not NaN, and within the bound. It compares bits, which -ffast-math cannot reason away.
template <class Real>
RANKOPS_HOST_DEVICE constexpr bool is_safe_gradient(Real value) {
  if constexpr (sizeof(Real) == sizeof(float)) {
    constexpr std::uint32_t bound = std::uint32_t{127 + gradient_exponent<Real>} << 23U;
    return __builtin_bit_cast(std::uint32_t, value) << 1U <= bound << 1U;
  } else {
    constexpr std::uint64_t bound = std::uint64_t{1023 + gradient_exponent<Real>} << 52U;
    return __builtin_bit_cast(std::uint64_t, static_cast<double>(value)) << 1U <= bound << 1U;
  }
}

/// Safe both alone and times the weight of its id, as the caller gave that: a mean's scale does not
/// count.
template <class Real>
RANKOPS_HOST_DEVICE constexpr bool is_safe_gradient(Real value, Real weight) {
  return is_safe_gradient(value) && is_safe_gradient<Real>(value * weight);
}

/// An element of a gradient that is not safe, and the weight of the id that would have read it.
template <class Real>
struct BadGradient {
  Real value = 0;
  Index position = 0;  // in its tensor, in row-major order
  Real weight = 1;
  Index weight_position = 0;

  /// `name` is that of the gradient's tensor.
  [[noreturn]] void refuse(const char* op, const char* name) const {
    if (!is_safe_gradient(value)) {
      fail<ValueError>(op, name, " holds ", value, " at position ", position,
                       ", but a gradient must lie within +-2^", gradient_exponent<Real>);
    }
    fail<ValueError>(op, name, " holds ", value, " at position ", position, " and weights holds ",
                     weight, " at position ", weight_position,
                     ", but their product must lie within +-2^", gradient_exponent<Real>);
  }
};

}  // namespace rankops::detail
