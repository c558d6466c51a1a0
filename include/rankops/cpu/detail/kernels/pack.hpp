// Copies B into the order in which the tile reads it: panel by panel, and row by row within each.
#pragma once

#include "rankops/cpu/detail/kernels/squares.hpp"
#include "rankops/cpu/detail/kernels/tile.hpp"

namespace rankops::detail::inline RANKOPS_ISA {

/// From a B whose rows are adjacent, a row at a time so that memory is read in order.
template <int Vectors, class S, class T>
void pack_rows(const AdjacentRows<const S> from, Index depth, Index columns, T* to) {
  using L = Lanes<T>;
  constexpr Index width = Vectors * L::width;
  for (Index row = 0; row < depth; ++row, to += width) {
    if (from.index != nullptr && row + packed_rows_ahead < depth) {
      prefetch(from[row + packed_rows_ahead], columns * bytes_of<S>);
    }
    const S* const source = from[row];
    if (Vectors == 1 && columns < L::width) {
      L::store(to, L::load_first(source, columns));
      continue;
    }
    for (Index column = 0; column < columns; column += width) {
      RANKOPS_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const Index start = v + 1 < Vectors ? column + v * L::width
                                            : vector_start<T>(column + v * L::width, columns);
        L::store(to + column * depth + v * L::width, L::load(source + start));
      }
    }
  }
}

/// From a B whose column c starts at from + c · stride.
template <class S, class T>
void pack_columns(const S* from, Index stride, Index depth, Index columns, Index vectors, T* to) {
  using L = Lanes<T>;
  constexpr Index side = Squares<T>::side;
  T copies[HalfBits<S> ? L::width * gemm_depth : 1];
  const Index width = vectors * L::width;
  const Index lanes = lesser(columns, L::width);
  for (Index panel = 0; panel < columns; panel += width) {
    for (Index offset = 0; offset < width; offset += L::width) {
      const S* const first = from + vector_start<T>(panel + offset, columns) * stride;
      const auto source = widened(AdjacentRows<const S>{first, stride}, lanes, depth, copies);
      T* const out = to + panel * depth + offset;
      if (lanes == L::width && depth >= side) {
        for (Index next = 0; next < depth; next += side) {
          const Index row = lesser(next, depth - side);  // the last square repeats some rows
          Squares<T>::transpose(source.data + row, source.stride, out + row * width, width);
        }
        continue;
      }
      for (Index row = 0; row < depth; ++row) {
        L::store(out + row * width, L::splat(0));
        for (Index lane = 0; lane < lanes; ++lane) out[row * width + lane] = source[lane][row];
      }
    }
  }
}

}  // namespace rankops::detail
