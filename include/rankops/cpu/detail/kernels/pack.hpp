// Copies B into the order in which the tile reads it: panel by panel, and row by row within each.
#pragma once

#include "rankops/cpu/detail/kernels/squares.hpp"
#include "rankops/cpu/detail/kernels/tile.hpp"

namespace rankops::detail::inline RANKOPS_ISA {

/// From a B whose rows are adjacent. A few rows at a time read memory in order, and still write
/// whole cache lines: the panels may all fall into one set of the cache, which would evict parts of
/// lines.
template <int Vectors, class S, class T>
void pack_rows(const AdjacentRows<const S> from, Index depth, Index columns, T* to) {
  using L = Lanes<T>;
  constexpr Index width = Vectors * L::width;
  if (Vectors == 1 && columns < L::width) {
    for (Index row = 0; row < depth; ++row)
      L::store(to + row * width, L::load_first(from[row], columns));
    return;
  }
  const auto copy = [&]<int Height>(Index first) __attribute__((always_inline)) {
    const S* sources[Height];
    from.locate(first, sources);
    for (Index column = 0; column < columns; column += width) {
      const Index last = vector_start<T>(column + width - L::width, columns);
      T* const out = to + column * depth + first * width;
      RANKOPS_UNROLL
      for (int at = 0; at < Height * Vectors; ++at) {
        const int v = at % Vectors;
        L::store(out + at * L::width,
                 L::load(sources[at / Vectors] + (v + 1 < Vectors ? column + v * L::width : last)));
      }
    }
  };
  Index row = 0;
  for (; row + 4 <= depth; row += 4) {
    copy.template operator()<4>(row);
  }
  for (; row < depth; ++row) copy.template operator()<1>(row);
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
        Squares<T>::transpose_rows(source.data, source.stride, depth, out, width);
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
