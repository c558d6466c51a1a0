// Moves the codes of quantised rows between memory and lanes.
#pragma once

#include "rankops/cpu/detail/kernels/lanes.hpp"
#include "rankops/ops/row_format.hpp"

#if defined(RANKOPS_DETAIL_SIMD)
#include "rankops/cpu/detail/kernels/instructions/simd_codes.hpp"
#endif

namespace rankops::detail::inline RANKOPS_ISA {

/// The codes of L::width columns. `column` is the first of them, and lies in the byte pointed at.
template <class L, int Bits>
struct CodeLanes;

template <class T, int Bits>
struct CodeLanes<Scalar<T>, Bits> {
  using Format = RowFormat<Bits>;
  using Ints = std::int32_t;

  static T load(const std::uint8_t* from, Index column) {
    return static_cast<T>(Format::code_in(*from, column));
  }

  /// Columns must come in order.
  static void store(std::uint8_t* to, Ints code, Index column) {
    const unsigned shift = Format::shift_of(column);
    *to = static_cast<std::uint8_t>((shift == 0 ? 0 : *to) | (code << shift));
  }

  static RowScale scale_at(const std::uint8_t* trailer, Index stride) {
    return Format::scale_in(Format::read_trailer(trailer, stride));
  }
};

}  // namespace rankops::detail
