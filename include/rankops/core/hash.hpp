// A quick mix of integers, for tables of ids and for comparing them. It is not cryptographic.
#pragma once

#include <cstdint>

#include "rankops/core/index.hpp"

namespace rankops::detail::inline RANKOPS_ISA {

/// Depends on all bits of both. Summed over a list, it tells lists apart in any order of adding.
RANKOPS_HOST_DEVICE constexpr std::uint64_t id_hash(Index id, Index position) {
  constexpr std::uint64_t golden = 0x9E3779B97F4A7C15U;
  std::uint64_t mixed = static_cast<std::uint64_t>(id) + golden * to_size(position + 1);
  mixed = (mixed ^ (mixed >> 32U)) * 0xD6E8FEB86659FD93U;
  return mixed ^ (mixed >> 29U);
}

}  // namespace rankops::detail
