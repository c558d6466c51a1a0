// Products with a B whose columns have adjacent elements, as dot products that read it in place.
#pragma once

#include "rankops/cpu/detail/kernels/product.hpp"
#include "rankops/cpu/detail/kernels/squares.hpp"

namespace rankops::detail::inline RANKOPS_ISA {

/// A tile has this many columns, and as many rows as leave a register for each and one for B.
inline constexpr int dot_columns = 4;
inline constexpr int dot_rows = (vector_registers - 1) / (dot_columns + 1);

/// A band of rows of C = bias + A·B, or of C += A·B. Rows of C may repeat.
template <class S>
struct Dots {
  Index depth;
  AdjacentRows<const Computed<S>> a;
  const S* b;
  Index b_stride;  // from column to column
  AdjacentRows<Computed<S>> c;
  const Computed<S>* bias;
  Ending ending;
};

/// Each lane of sums[row · Width + column] adds up every `Lanes::width`-th term of that element.
template <int Height, int Width, class S, class T>
[[gnu::always_inline]] inline void add_dots(typename Lanes<T>::Vector (&sums)[Height * Width],
                                            const T* const (&a)[Height], const S* const (&b)[Width],
                                            Index depth, const void* from, Ahead ahead) {
  using L = Lanes<T>;
  constexpr Index read = greater(Width, dot_columns);  // a single column comes with four rows of A
  const auto add_terms = [&](auto lanes, Index k) __attribute__((always_inline)) {
    typename L::Vector a_terms[Height];
    RANKOPS_UNROLL
    for (int row = 0; row < Height; ++row) a_terms[row] = lanes.load(a[row] + k);
    RANKOPS_UNROLL
    for (int column = 0; column < Width; ++column) {
      const typename L::Vector b_terms = lanes.load(b[column] + k);
      RANKOPS_UNROLL
      for (int row = 0; row < Height; ++row) {
        auto& sum = sums[row * Width + column];
        sum = L::multiply_add(a_terms[row], b_terms, sum);
      }
    }
  };
  RANKOPS_UNROLL
  for (int at = 0; at < Height * Width; ++at) sums[at] = L::splat(0);
  Index k = 0;
  for (; k + L::width <= depth; k += L::width, ahead.bytes += ahead.step) {
    RANKOPS_UNROLL
    for (Index at = 0; at < read * L::width * bytes_of<S>; at += cache_line) {
      prefetch_past(from, ahead.bytes + at);
    }
    add_terms(L{}, k);
  }
  if (k < depth) add_terms(FirstLanes<L>{{}, depth - k}, k);
}

/// `Height` rows from `first` on, across columns [begin, end). Prefetches from each of them on.
template <int Height, int Width, class S>
[[gnu::noinline]] void dot_tiles(const Dots<S>& dots, Index first, Index begin, Index end,
                                 Ahead ahead) {
  using T = Computed<S>;
  using Square = Squares<T>;
  const T* a[Height];
  T* c[Height];
  dots.a.locate(first, a);
  dots.c.locate(first, c);
  const Index stride = dots.b_stride;
  for (Index column = begin; column < end; column += Width) {
    const S* b[Width];
    AdjacentRows<const S>{dots.b, stride}.locate(column, b);
    typename Lanes<T>::Vector sums[Height * Width];
    add_dots(sums, a, b, dots.depth, b[0], ahead);
    RANKOPS_UNROLL
    for (int at = 0; at < Height * Width; at += Square::side) {
      const Index own = column + at % Width;
      T* const out = c[at / Width] + own;
      auto totals = Square::totals(sums + at);
      if (dots.bias != nullptr) totals += Square::load(dots.bias + own);
      totals = dots.ending(totals, [out] { return Square::load(out); });
      __builtin_memcpy(out, &totals, sizeof totals);
    }
  }
}

/// One column, with the bits that a tile would give it.
template <class S>
[[gnu::noinline]] void dot_column(const Dots<S> dots, Index rows, Index column) {
  using T = Computed<S>;
  using Square = Squares<T>;
  constexpr int height = 4;
  const S* const b[1] = {dots.b + column * dots.b_stride};
  for (Index first = 0; first < rows; first += height) {
    const T* a[height];
    RANKOPS_UNROLL
    for (int row = 0; row < height; ++row) a[row] = dots.a[lesser(first + row, rows - 1)];
    typename Lanes<T>::Vector sums[height];
    add_dots(sums, a, b, dots.depth, a[height - 1],
             {dots.depth * bytes_of<T>, height * Lanes<T>::width * bytes_of<S>});
    RANKOPS_UNROLL
    for (int at = 0; at < height; at += Square::side) {
      auto totals = Square::totals(sums + at);
      if (dots.bias != nullptr) totals += dots.bias[column];
      RANKOPS_UNROLL
      for (int lane = 0; lane < Square::side; ++lane) {
        if (first + at + lane >= rows) return;
        T& out = dots.c[first + at + lane][column];
        out = dots.ending(T{totals[lane]}, [&] { return out; });
      }
    }
  }
}

/// Takes as many columns at a time as stay in the first cache, beside the next ones. The tiles take
/// turns to prefetch those: if each fetched them all, it would evict the present ones.
template <class S>
void dot_band(const Dots<S>& dots, Index rows, Index columns) {
  constexpr Index lanes = Lanes<Computed<S>>::width;
  const Index tiled = columns - columns % dot_columns;
  const Index column_bytes = dots.b_stride * bytes_of<S>;
  Index begin = 0;
  if constexpr (HalfBits<S>) {
    // 16 bits arrive so quickly that one row would wait for the latency of its four sums.
    constexpr int wide = 2 * dot_columns;
    for (; rows == 1 && begin + wide <= tiled; begin += wide) {
      dot_tiles<1, wide>(dots, 0, begin, begin + wide,
                         {wide * column_bytes, wide * lanes * bytes_of<S>});
    }
  }
  const Index group = round_up(ceil_div(first_cache_room<S> / 2, dots.depth), dot_columns);
  const Index step = dot_columns * lanes * bytes_of<S> / ceil_div(rows, dot_rows);
  for (; begin < tiled; begin += group) {
    const Index end = lesser(begin + group, tiled);
    Ahead ahead{(end - begin) * column_bytes, step};
    for (Index row = 0, height = 0; row < rows; row += height) {
      // A single row has too few sums to hide their latency, so it shares a full tile's rows.
      height = rows - row == dot_rows + 1 ? (dot_rows + 1) / 2 : lesser(dot_rows, rows - row);
      with_constant<dot_rows>(height, [&]<int Height>() {
        dot_tiles<Height, dot_columns>(dots, row, begin, end, ahead);
      });
      ahead.bytes += step * (dots.depth / lanes);
    }
  }
  for (Index column = tiled; column < columns; ++column) dot_column(dots, rows, column);
}

/// A B of one element, for which a vector would hold one term.
template <class S, class W>
void scale_column(const Multiply<S, W> job) {
  using One = Scalar<Computed<S>>;
  const auto factor = One::load(job.b.data);
  const auto bias = job.bias != nullptr ? One::load(job.bias) : 0;
  ending_of(job, 0, 1).unswitch([&](Ending ending) __attribute__((always_inline)) {
    for (Index row = 0; row < job.m; ++row) {
      auto& c = *job.c[row];
      c = ending(One::load(job.a[row]) * factor + bias, [&] { return c; });
    }
  });
}

template <class S, class W>
void multiply_as_dots(const Multiply<S, W>& job) {
  using T = Computed<S>;
  if (job.k == 1) return scale_column(job);
  T bias[HalfBits<S> ? gemm_width<T> : 1];
  for (Index term = 0; term < job.k; term += dot_depth) {
    const Index depth = lesser(dot_depth, job.k - term);
    for (Index first = 0; first < job.n; first += gemm_width<T>) {
      const Index columns = lesser(gemm_width<T>, job.n - first);
      for (Index band = 0; band < job.m; band += band_rows) {
        const Index rows = lesser(band_rows, job.m - band);
        const Dots<W> dots{depth,
                           widened(job.a.from(band, term), rows, depth, job.pack),
                           job.b.at(term, first),
                           job.b.column_stride,
                           job.c.from(band, first),
                           bias_of(job, term, first, columns, bias),
                           ending_of(job, term, depth)};
        dot_band(dots, rows, columns);
      }
    }
  }
}

}  // namespace rankops::detail
