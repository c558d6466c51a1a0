// 16-bit floats: which types are one, and their exact conversions.
#pragma once

#include <cstdint>
#include <limits>

#include "rankops/core/host_device.hpp"
#include "rankops/core/isa.hpp"

namespace rankops {

namespace detail::inline RANKOPS_ISA {

// Each conversion serves scalars and compiler vectors alike: Bits is one or more uint32, holding a
// 16-bit pattern in the low half, and Floats is as many floats. Narrowing rounds to nearest even.

template <class Floats, class Bits>
constexpr Floats widen_bf16(Bits bits) {
  return __builtin_bit_cast(Floats, static_cast<Bits>(bits << 16U));
}

template <class Bits, class Floats>
constexpr Bits narrow_bf16(Floats value) {
  const Bits bits = __builtin_bit_cast(Bits, value);
  const Bits rounded = (bits + 0x7FFFU + ((bits >> 16U) & 1U)) >> 16U;
  const Bits quiet_nan = (bits >> 16U) | 0x40U;
  return (bits & 0x7FFFFFFFU) > 0x7F800000U ? quiet_nan : rounded;
}

template <class Floats, class Bits>
RANKOPS_HOST_DEVICE constexpr Floats widen_fp16(Bits bits) {
  const Bits shifted = (bits & 0x7FFFU) << 13U;
  const Bits normal = shifted + (112U << 23U);
  const Bits not_finite = shifted | 0x7F800000U;
  // Give a subnormal the smallest normal exponent, then take the implied leading one off again.
  const Floats lifted = __builtin_bit_cast(Floats, static_cast<Bits>(shifted + (113U << 23U)));
  const Bits subnormal = __builtin_bit_cast(Bits, static_cast<Floats>(lifted - 0x1p-14F));
  const Bits exponent = bits & 0x7C00U;
  const Bits magnitude = exponent == 0U ? subnormal : exponent == 0x7C00U ? not_finite : normal;
  return __builtin_bit_cast(Floats, static_cast<Bits>(magnitude | ((bits & 0x8000U) << 16U)));
}

template <class Bits, class Floats>
constexpr Bits narrow_fp16(Floats value) {
  const Bits bits = __builtin_bit_cast(Bits, value);
  const Bits magnitude = bits & 0x7FFFFFFFU;
  const Bits normal = (magnitude - (112U << 23U) + 0xFFFU + ((magnitude >> 13U) & 1U)) >> 13U;
  // A float's last place at 0.5 is 2⁻²⁴, the step of subnormals, so this addition does the
  // rounding.
  const Floats aligned = __builtin_bit_cast(Floats, magnitude) + 0.5F;
  const Bits subnormal = __builtin_bit_cast(Bits, aligned) - 0x3F000000U;
  const Bits quiet_nan =
      0x7E00U | ((magnitude >> 13U) & 0x3FFU);  // keeps its payload, as hardware does
  const Bits too_large = magnitude > 0x7F800000U ? quiet_nan : Bits{} + 0x7C00U;
  const Bits finite = magnitude < (113U << 23U) ? subnormal : normal;
  return (magnitude >= (143U << 23U) ? too_large : finite) | ((bits >> 16U) & 0x8000U);
}

}  // namespace detail

/// IEEE binary16: the compiler's own type, where it has one.
#if defined(__aarch64__)
using Float16 = __fp16;  // GCC 12 has no _Float16 in C++ here
#elif defined(__FLT16_MAX__)
using Float16 = _Float16;
#endif

/// Storage for bfloat16, for compilers that have no such type. Computes as a float.
class BFloat16 {
 public:
  BFloat16() = default;

  /// Rounds to nearest even.
  constexpr explicit BFloat16(float value)
      : bits_(static_cast<std::uint16_t>(detail::narrow_bf16<std::uint32_t>(value))) {}

  constexpr operator float() const { return detail::widen_bf16<float>(std::uint32_t{bits_}); }

 private:
  std::uint16_t bits_;
};

enum class HalfFormat : std::uint8_t { none, fp16, bf16 };

/// How T's two bytes are to be read. A type that specialises `std::numeric_limits` is recognised
/// by its precision; specialise this for any other.
template <class T>
inline constexpr HalfFormat half_format = [] {
  if constexpr (sizeof(T) == 2) {
    using Limits = std::numeric_limits<T>;
    if (!Limits::is_integer && Limits::digits == 11) return HalfFormat::fp16;
    if (!Limits::is_integer && Limits::digits == 8) return HalfFormat::bf16;
  }
  return HalfFormat::none;
}();

template <>
inline constexpr HalfFormat half_format<BFloat16> = HalfFormat::bf16;

#if defined(__aarch64__) || defined(__FLT16_MAX__)
template <>
inline constexpr HalfFormat half_format<Float16> = HalfFormat::fp16;
#endif

}  // namespace rankops
