// Copies B into the order in which the tile reads it: panel by panel, and row by row within each.
#pragma once

#include "rankops/cpu/detail/kernels/products/squares.hpp"
#include "rankops/cpu/detail/kernels/products/tile.hpp"

namespace rankops::detail::inline RANKOPS_ISA {

/// From `terms` rows of B with adjacent elements, into panels of `width` columns. A few rows at a
/// time read memory in order, and still write whole cache lines: the panels may all fall into one
/// set of the cache, which would evict parts of lines.
template <ProductKernel K, class S, class T>
[[gnu::noinline]] void pack_rows(const AdjacentRows<const S> from, Index terms, Index columns,
                                 Index width, T* to) {
  using L = typename K::L;
  const Index depth = ceil_div(terms, K::terms);
  const auto copy = [&]<int Height>(Index first, Index count) __attribute__((always_inline)) {
    const S* rows[Height * K::terms];
    RANKOPS_UNROLL
    for (int row = 0; row < Height * K::terms; ++row) {
      rows[row] = from[first * K::terms + (Height > 1 ? row : lesser(row, count - 1))];
    }
    for (Index panel = 0; panel < columns; panel += width) {
      const Index own = lesser(width, columns - panel);
      T* const out = to + panel * depth + first * own;
      const auto copy_vector = [&](auto lanes, Index at) __attribute__((always_inline)) {
        RANKOPS_UNROLL
        for (int row = 0; row < Height; ++row) {
          L::store(out + row * own + at,
                   K::across(lanes, rows + row * K::terms, count, panel + at));
        }
      };
      if (own < L::width) {
        copy_vector(FirstLanes<L>{{}, own}, 0);
        continue;
      }
      for (Index at = 0; at < own - L::width; at += L::width) copy_vector(L{}, at);
      copy_vector(L{}, own - L::width);
    }
  };
  Index word = 0;
  for (; (word + 4) * K::terms <= terms; word += 4) copy.template operator()<4>(word, K::terms);
  for (; word < depth; ++word) {
    copy.template operator()<1>(word, lesser(K::terms, terms - word * K::terms));
  }
}

/// The same from a B whose column c starts at from + c · stride.
template <ProductKernel K, class S, class T>
[[gnu::noinline]] void pack_columns(const S* from, Index stride, Index terms, Index columns,
                                    Index width, T* to) {
  using L = typename K::L;
  T copies[HalfBits<S> ? L::width * gemm_depth : 1];
  const Index depth = ceil_div(terms, K::terms);
  for (Index panel = 0; panel < columns; panel += width) {
    const Index own = lesser(width, columns - panel);
    const Index lanes = lesser(own, L::width);
    for (Index column = 0; column < own; column += L::width) {
      const Index at = vector_start<L>(column, own);
      const auto source = as_words<K>(AdjacentRows<const S>{from + (panel + at) * stride, stride},
                                      lanes, terms, copies);
      T* const out = to + panel * depth + at;
      if (lanes == L::width && depth >= Squares<T>::side) {
        Squares<T>::transpose_rows(source.data, source.stride, depth, out, own);
        continue;
      }
      for (Index word = 0; word < depth; ++word) {
        L::store(out + word * own, L::splat(0));
        for (Index lane = 0; lane < lanes; ++lane) {
          __builtin_memcpy(out + word * own + lane, source[lane] + word, sizeof(T));
        }
      }
    }
  }
}

}  // namespace rankops::detail
