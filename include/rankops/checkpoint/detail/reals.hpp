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
  // Cut towards zero and made odd, an inexact float cannot be mistaken for a tie.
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

/// The first element in [first, end) whose bits include all of `mask`, or `end`.
template <class Bits>
Index first_with_bits(const void* data, Index first, Index end, Bits mask) {
  const auto has_them = [=](Index at) { return (element_at<Bits>(data, at) & mask) == mask; };
  constexpr Index block = 64;  // a fixed length, which -O2 vectorises
  for (; first + block <= end; first += block) {
    Bits any = 0;
    for (Index at = 0; at < block; ++at) any |= has_them(first + at);
    if (any != 0) break;
  }
  while (first < end && !has_them(first)) ++first;
  return first;
}

/// The first element in [first, end) that is infinite or NaN, or `end`. It looks at the exponents,
/// since -ffast-math drops `isfinite`.
inline Index first_not_finite(const void* data, ElementType type, Index first, Index end) {
  if (type.bits == 64) return first_with_bits(data, first, end, std::uint64_t{0x7FF} << 52U);
  if (type.bits == 32) return first_with_bits(data, first, end, std::uint32_t{0xFF} << 23U);
  return first_with_bits<std::uint16_t>(data, first, end,
                                        type.kind == ElementKind::bfloat ? 0x7F80 : 0x7C00);
}

}  // namespace rankops::detail
