// The integer type of all sizes, and the arithmetic on it that every layer needs.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>

#include "rankops/core/host_device.hpp"
#include "rankops/core/isa.hpp"

namespace rankops {

/// Every extent, stride and offset.
using Index = std::int64_t;

/// An extent that is not known yet, or an option that is not given.
inline constexpr Index dynamic = -1;

namespace detail::inline RANKOPS_ISA {

inline constexpr Index max_index = std::numeric_limits<Index>::max();

template <class T>
inline constexpr Index bytes_of = sizeof(T);

RANKOPS_HOST_DEVICE constexpr std::size_t to_size(Index n) { return static_cast<std::size_t>(n); }
RANKOPS_HOST_DEVICE constexpr Index lesser(Index a, Index b) { return a < b ? a : b; }
RANKOPS_HOST_DEVICE constexpr Index greater(Index a, Index b) { return a < b ? b : a; }
RANKOPS_HOST_DEVICE constexpr Index magnitude(Index n) { return n < 0 ? -n : n; }
RANKOPS_HOST_DEVICE constexpr Index ceil_div(Index n, Index d) { return (n + d - 1) / d; }
RANKOPS_HOST_DEVICE constexpr Index round_up(Index n, Index d) { return ceil_div(n, d) * d; }

/// 0 <= value < limit in one comparison, for limit >= 0.
RANKOPS_HOST_DEVICE constexpr bool is_below(Index value, Index limit) {
  return static_cast<std::uint64_t>(value) < static_cast<std::uint64_t>(limit);
}

/// For a, b >= 0.
constexpr bool product_fits(Index a, Index b) {
  return ((a | b) >> 31) == 0 || b == 0 || a <= max_index / b;
}

}  // namespace detail
}  // namespace rankops
