// How an update takes a new weight to 16 bits, for host and device.
#pragma once

#include "rankops/core/half.hpp"

namespace rankops {

/// How an update rounds a new 16-bit weight. It does nothing to float or double.
enum class Rounding : std::uint8_t {
  nearest,
  stochastic  ///< to either neighbour, with the chance that makes the mean exact
};

namespace detail::inline RANKOPS_ISA {

// As in core/half.hpp, Bits is one or more uint32, and Floats is as many floats.

/// The largest finite number of a format.
template <HalfFormat Format>
inline constexpr float largest_half = Format == HalfFormat::fp16 ? 0x1.FFCp15F : 0x1.FEp127F;

/// `value`, or the nearest finite number of the format if it lies beyond those. A NaN stays one,
/// and so does a weight that was infinite `before`, so that a save can still refuse it.
template <HalfFormat Format, class Floats>
RANKOPS_HOST_DEVICE Floats saturated(Floats value, Floats before) {
  const Floats largest = Floats{} + largest_half<Format>;
  const Floats high = before > largest ? before : largest;
  const Floats low = before < -largest ? before : -largest;
  const Floats capped = value > high ? high : value;
  return capped < low ? low : capped;
}

/// A bijection that spreads every bit over the whole word, with MurmurHash3's constants. It keeps
/// to 32 bits because vectors multiply those quickly.
template <class Bits>
RANKOPS_HOST_DEVICE constexpr Bits scrambled(Bits bits) {
  bits = (bits ^ (bits >> 16U)) * 0x85EBCA6BU;
  bits = (bits ^ (bits >> 13U)) * 0xC2B2AE35U;
  return bits ^ (bits >> 16U);
}

inline constexpr std::uint32_t golden_ratio = 0x9E3779B9U;

/// Takes the seed, then the step, then a row's id into the key of that row's random bits.
RANKOPS_HOST_DEVICE constexpr std::uint32_t noise_key(std::uint32_t key, std::uint64_t value) {
  const std::uint32_t low = scrambled(key + static_cast<std::uint32_t>(value) * golden_ratio);
  return scrambled(low + static_cast<std::uint32_t>(value >> 32U) + golden_ratio);
}

/// One of the two 16-bit neighbours of `value`, as a float that then narrows without rounding. The
/// choice depends on `row_key` and `column` alone.
template <HalfFormat Format, class Floats, class Bits>
RANKOPS_HOST_DEVICE Floats round_stochastically(Floats value, std::uint32_t row_key, Bits column) {
  constexpr std::uint32_t dropped = Format == HalfFormat::fp16 ? 0x1FFFU : 0xFFFFU;
  const Bits noise = scrambled<Bits>(column * golden_ratio + row_key) & dropped;
  const Bits bits = __builtin_bit_cast(Bits, value);
  const Bits magnitude = bits & 0x7FFFFFFFU;
  Bits rounded = (magnitude + noise) & ~dropped;
  if constexpr (Format == HalfFormat::fp16) {
    // Subnormals have the spacing of the smallest normal numbers, so they are rounded among those.
    const Floats lifted = __builtin_bit_cast(Floats, magnitude) + 0x1p-14F;
    const Bits chosen = (__builtin_bit_cast(Bits, lifted) + noise) & ~dropped;
    const Floats lowered = __builtin_bit_cast(Floats, chosen) - 0x1p-14F;
    rounded = magnitude < (113U << 23U) ? __builtin_bit_cast(Bits, lowered) : rounded;
  }
  const Bits result = magnitude < 0x7F800000U ? rounded | (bits & 0x80000000U) : bits;
  return __builtin_bit_cast(Floats, result);
}

}  // namespace detail
}  // namespace rankops
