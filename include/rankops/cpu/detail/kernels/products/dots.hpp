// Products with a B whose columns have adjacent elements, as dot products that read it in place.
#pragma once

#include "rankops/cpu/detail/kernels/products/float_kernel.hpp"
#include "rankops/cpu/detail/kernels/products/lookahead.hpp"
#include "rankops/cpu/detail/kernels/products/squares.hpp"

namespace rankops::detail::inline RANKOPS_ISA {

/// A tile has this many columns, and as many rows as leave a register for each and one for B.
inline constexpr int dot_columns = 4;
template <ProductKernel K>
inline constexpr int dot_rows = (K::L::registers - 1) / (dot_columns + 1);

/// A band of rows of C = bias + A·B, or of C += A·B. Rows of C may repeat.
template <ProductKernel K, class S>
struct Dots {
  using T = typename K::Left;

  Index terms;
  AdjacentRows<const T> a;  // words
  const S* b;
  Index b_stride;  // from column to column
  AdjacentRows<T> c;
  const T* bias;
  Store store;
};

/// Each lane of sums[row · Width + column] adds up every `Lanes::width`-th word of that element.
template <class K, int Height, int Width, class S, class T>
[[gnu::always_inline]] inline void add_dots(typename K::Sums (&sums)[Height * Width],
                                            const T* const (&a)[Height], const S* const (&b)[Width],
                                            Index terms, const void* from, Ahead ahead) {
  using L = typename K::L;
  constexpr Index step = K::terms * L::width;
  constexpr Index read = greater(Width, dot_columns);  // a single column comes with four rows of A
  // `count` words, and `rest` terms if they do not fill a vector.
  const auto add_terms = [&](Index k, Index count, auto... rest) __attribute__((always_inline)) {
    typename L::Vector a_words[Height];
    RANKOPS_UNROLL
    for (int row = 0; row < Height; ++row) {
      const T* const words = a[row] + k / K::terms;
      a_words[row] = count == L::width ? L::load(words) : L::load_first(words, count);
    }
    RANKOPS_UNROLL
    for (int column = 0; column < Width; ++column) {
      const typename L::Vector b_words = K::along(b[column] + k, rest...);
      RANKOPS_UNROLL
      for (int row = 0; row < Height; ++row) {
        sums[row * Width + column] = K::dot(sums[row * Width + column], a_words[row], b_words);
      }
    }
  };
  RANKOPS_UNROLL
  for (int at = 0; at < Height * Width; ++at) sums[at] = L::splat(0);
  Index k = 0;
  for (; k + step <= terms; k += step, ahead.bytes += ahead.step) {
    RANKOPS_UNROLL
    for (Index at = 0; at < read * step * bytes_of<S>; at += cache_line) {
      prefetch_past(from, ahead.bytes + at);
    }
    add_terms(k, L::width);
  }
  if (k < terms) add_terms(k, ceil_div(terms - k, K::terms), terms - k);
}

/// `Height` rows from `first` on, across columns [begin, end). Prefetches from each of them on.
template <int Height, int Width, class K, class S>
[[gnu::noinline]] void dot_tiles(const Dots<K, S>& dots, Index first, Index begin, Index end,
                                 Ahead ahead) {
  using T = typename K::Left;
  using Square = Squares<T>;
  const T* a[Height];
  T* c[Height];
  dots.a.locate(first, a);
  dots.c.locate(first, c);
  const Index stride = dots.b_stride;
  for (Index column = begin; column < end; column += Width) {
    const S* b[Width];
    AdjacentRows<const S>{dots.b, stride}.locate(column, b);
    typename K::Sums sums[Height * Width];
    add_dots<K>(sums, a, b, dots.terms, b[0], ahead);
    RANKOPS_UNROLL
    for (int at = 0; at < Height * Width; at += Square::side) {
      const Index own = column + at % Width;
      T* const out = c[at / Width] + own;
      auto totals = Square::totals(sums + at);
      if (dots.bias != nullptr) totals += Square::load(dots.bias + own);
      totals = dots.store(Square{}, totals, [out] { return Square::load(out); });
      __builtin_memcpy(out, &totals, sizeof totals);
    }
  }
}

/// One column, with the bits that a tile would give it.
template <class K, class S>
[[gnu::noinline]] void dot_column(const Dots<K, S> dots, Index rows, Index column) {
  using T = typename K::Left;
  using Square = Squares<T>;
  constexpr int height = 4;
  const S* const b[1] = {dots.b + column * dots.b_stride};
  for (Index first = 0; first < rows; first += height) {
    const T* a[height];
    RANKOPS_UNROLL
    for (int row = 0; row < height; ++row) a[row] = dots.a[lesser(first + row, rows - 1)];
    typename K::Sums sums[height];
    add_dots<K>(sums, a, b, dots.terms, a[height - 1],
                {dots.terms / K::terms * bytes_of<T>, height * K::L::width * bytes_of<T>});
    RANKOPS_UNROLL
    for (int at = 0; at < height; at += Square::side) {
      auto totals = Square::totals(sums + at);
      if (dots.bias != nullptr) totals += dots.bias[column];
      RANKOPS_UNROLL
      for (int lane = 0; lane < Square::side; ++lane) {
        if (first + at + lane >= rows) return;
        T& out = dots.c[first + at + lane][column];
        out = dots.store(Scalar<T>{}, totals[lane], [&] { return out; });
      }
    }
  }
}

/// Takes as many columns at a time as stay in the first cache, beside the next ones. The tiles take
/// turns to prefetch those: if each fetched them all, it would evict the present ones.
template <class K, class S>
void dot_band(const Dots<K, S>& dots, Index rows, Index columns) {
  constexpr Index terms = K::terms * K::L::width;  // in a vector
  constexpr int tallest = dot_rows<K>;
  const Index tiled = columns - columns % dot_columns;
  const Index column_bytes = dots.b_stride * bytes_of<S>;
  Index begin = 0;
  if constexpr (HalfBits<S>) {
    // 16 bits arrive so quickly that one row would wait for the latency of its four sums.
    constexpr int wide = 2 * dot_columns;
    for (; rows == 1 && begin + wide <= tiled; begin += wide) {
      dot_tiles<1, wide>(dots, 0, begin, begin + wide,
                         {wide * column_bytes, wide * terms * bytes_of<S>});
    }
  }
  const Index group = round_up(ceil_div(first_cache_room<S> / 2, dots.terms), dot_columns);
  const Index step = dot_columns * terms * bytes_of<S> / ceil_div(rows, tallest);
  for (; begin < tiled; begin += group) {
    const Index end = lesser(begin + group, tiled);
    Ahead ahead{(end - begin) * column_bytes, step};
    for (Index row = 0, height = 0; row < rows; row += height) {
      // A single row has too few sums to hide their latency, so it shares a full tile's rows.
      height = rows - row == tallest + 1 ? (tallest + 1) / 2 : lesser(tallest, rows - row);
      with_constant<tallest>(height, [&]<int Height>() {
        dot_tiles<Height, dot_columns>(dots, row, begin, end, ahead);
      });
      ahead.bytes += step * (dots.terms / terms);
    }
  }
  for (Index column = tiled; column < columns; ++column) dot_column(dots, rows, column);
}

}  // namespace rankops::detail
