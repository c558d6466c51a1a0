// Converts and checks elements of the four real types, whose type is known only at run time.
#pragma once

#include <cmath>
#include <cstring>

#include "rankops/core/element_type.hpp"

namespace rankops::detail {

constexpr bool is_real(ElementType type) {
  return type.kind == ElementKind::real || type.kind == ElementKind::bfloat;
}

template <class T>
T element_at(const void* data, Index at) {
  T element;
  std::memcpy(&element, static_cast<const std::byte*>(data) + at * bytes_of<T>, sizeof element);
  return element;
}

template <class T>
void set_element(void* data, Index at, T element) {
  std::memcpy(static_cast<std::byte*>(data) + at * bytes_of<T>, &element, sizeof element);
}

inline double real_at(const void* data, ElementType type, Index at) {
  if (type.bits == 64) return element_at<double>(data, at);
  if (type.bits == 32) return element_at<float>(data, at);
  const std::uint32_t bits = element_at<std::uint16_t>(data, at);
  return type.kind == ElementKind::bfloat ? widen_bf16<float>(bits) : widen_fp16<float>(bits);
}

/// Rounds once, to nearest even.
inline void set_real(void* data, ElementType type, Index at, double value) {
  if (type.bits == 64) return set_element(data, at, value);
  auto single = static_cast<float>(value);
  if (type.bits == 32) return set_element(data, at, single);
  // An inexact float is cut towards zero and made odd, so the second rounding sees no false tie.
  if (std::abs(single - value) > 0) {
    const std::uint32_t past = std::abs(single) > std::abs(value) ? 1 : 0;
    single = __builtin_bit_cast(float, (__builtin_bit_cast(std::uint32_t, single) - past) | 1U);
  }
  set_element(data, at,
              static_cast<std::uint16_t>(type.kind == ElementKind::bfloat
                                             ? narrow_bf16<std::uint32_t>(single)
                                             : narrow_fp16<std::uint32_t>(single)));
}

inline void convert_reals(const void* from, ElementType from_type, void* to, ElementType to_type,
                          Index count) {
  for (Index at = 0; at < count; ++at) set_real(to, to_type, at, real_at(from, from_type, at));
}

/// The first element in [first, end) whose bits, without the sign, are at least `least`; or `end`.
template <std::unsigned_integral Bits>
Index first_from(const void* data, Index first, Index end, Bits least) {
  constexpr Bits sign = Bits{1} << (8 * sizeof(Bits) - 1);
  // This carries into the sign bit exactly for such an element. SSE2 cannot compare 64 bits.
  const auto lifted = [=](Index at) {
    return static_cast<Bits>((element_at<Bits>(data, at) & (sign - 1U)) + (sign - least));
  };
  constexpr Index block = 256;  // a fixed length, which -O2 vectorises
  for (; first + block <= end; first += block) {
    Bits any = 0;
    for (Index at = 0; at < block / 4; ++at) {
      const Index own = first + at;
      any |= static_cast<Bits>(lifted(own) | lifted(own + block / 4) | lifted(own + block / 2) |
                               lifted(own + 3 * block / 4));
    }
    if (any >= sign) break;
  }
  while (first < end && lifted(first) < sign) ++first;
  return first;
}

/// The first element in [first, end) that is NaN, or unless `nan_only` infinite; or `end`. It looks
/// at the bits, since -ffast-math drops `isfinite`. Those of a NaN lie above those of infinity.
inline Index first_not_finite(const void* data, ElementType type, Index first, Index end,
                              bool nan_only = false) {
  const unsigned past = nan_only ? 1 : 0;
  if (type.bits == 64) return first_from(data, first, end, (std::uint64_t{0x7FF} << 52U) + past);
  if (type.bits == 32) return first_from(data, first, end, (std::uint32_t{0xFF} << 23U) + past);
  const unsigned infinity = type.kind == ElementKind::bfloat ? 0x7F80 : 0x7C00;
  return first_from(data, first, end, static_cast<std::uint16_t>(infinity + past));
}

}  // namespace rankops::detail
