// A quick mix of integers, for tables of ids and for comparing them. It is not cryptographic.
#pragma once

#include <cstdint>

#include "rankops/core/index.hpp"

namespace rankops::detail {

/// Depends on all bits of both. Summed over a list, it tells lists apart in any order of adding.
RANKOPS_HOST_DEVICE constexpr std::uint64_t id_hash(Index id, Index position) {
  constexpr std::uint64_t golden = 0x9E3779B97F4A7C15U;
  std::uint64_t mixed = static_cast<std::uint64_t>(id) + golden * to_size(position + 1);
  mixed = (mixed ^ (mixed >> 32U)) * 0xD6E8FEB86659FD93U;
  return mixed ^ (mixed >> 29U);
}

/// A bijection in which every bit of the result depends on every bit of `value`, with SplitMix64's
/// constants. Twice the work of `id_hash`, for results that must look independent.
constexpr std::uint64_t mixed_bits(std::uint64_t value) {
  value = (value ^ (value >> 30U)) * 0xBF58476D1CE4E5B9U;
  value = (value ^ (value >> 27U)) * 0x94D049BB133111EBU;
  return value ^ (value >> 31U);
}

/// The high half of a hash, spread evenly over [0, count), for count <= 2³².
constexpr Index hash_below(std::uint64_t hash, Index count) {
  return static_cast<Index>(((hash >> 32U) * static_cast<std::uint64_t>(count)) >> 32U);
}

}  // namespace rankops::detail
