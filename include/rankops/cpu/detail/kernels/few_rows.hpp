// Products of a few rows with a large B, which is read once and in the order of its memory.
//
// The tile walks down B's columns, and waits for memory unless B is packed first. Here a few
// elements of A are in registers, while B and the sums pass by, the sums from the first cache. Each
// is the same chain of multiply-adds as in the tile, and so has the same bits.
#pragma once

#include "rankops/cpu/detail/kernels/tile.hpp"

namespace rankops::detail::inline RANKOPS_ISA {

template <class S>
class FewRows {
  using T = Computed<S>;
  using L = Lanes<T>;

 public:
  /// The widest strip of columns whose sums fit.
  static Index widest(Index rows) { return most_few_rows / rows * gemm_width<T>; }

  /// For at least a vector of columns. A line between the rows of sums keeps them in different sets
  /// of the cache.
  template <class Bias>
  FewRows(Index rows, Index columns, const Bias* bias)
      : rows_(rows), columns_(columns), stride_(round_up(columns, line) + line) {
    for (Index column = 0; column < columns; column += L::width) {
      const auto start = bias != nullptr ? L::load(bias + start_of(column)) : L::splat(0);
      for (Index row = 0; row < rows; ++row) L::store(sums_ + row * stride_ + column, start);
    }
  }

  void add_products(AdjacentRows<const T> a, AdjacentRows<const S> b, Index depth) {
    const Index passes = ceil_div(rows_, tallest);
    with_constant<tallest>(ceil_div(rows_, passes), [&]<int Height>() {
      constexpr int terms = static_cast<int>(lesser(8, (vector_registers - 1) / (Height + 1)));
      // If the next terms of B follow on in memory, the passes take turns to prefetch them.
      const Index step = b.stride == columns_ ? terms * L::width * bytes_of<S> / passes : 0;
      const Index share = step * ceil_div(columns_, L::width);
      const Index tall_passes = rows_ - passes * (Height - 1);
      Index k = 0;
      for (; k + terms <= depth; k += terms) {
        Ahead ahead{terms * b.stride * bytes_of<S>, step};
        for (Index pass = 0, row = 0; pass < passes; ++pass, ahead.bytes += share) {
          if (pass < tall_passes) {
            add_terms<Height, terms>(a, row, k, b, ahead);
            row += Height;
          } else if constexpr (Height > 2) {
            add_terms<Height - 1, terms>(a, row, k, b, ahead);
            row += Height - 1;
          }
        }
      }
      for (; k < depth; ++k) {
        for (Index row = 0; row < rows_; ++row) add_terms<1, 1>(a, row, k, b, {0, 0});
      }
    });
  }

  /// Rows of C may repeat.
  void store(AdjacentRows<T> c, Ending ending) {
    for (Index row = 0; row < rows_; ++row) {
      const T* const sums = sums_ + row * stride_;
      T* const out = c[row];
      const auto result = [&](Index column) {
        return ending(L::load(sums + column), [&] { return L::load(out + start_of(column)); });
      };
      const Index last = round_up(columns_, L::width) - L::width;
      const auto overlapping = result(last);  // before the lanes that it repeats are added to
      for (Index column = 0; column < last; column += L::width) {
        L::store(out + column, result(column));
      }
      L::store(out + start_of(last), overlapping);
    }
  }

 private:
  static constexpr Index line = cache_line / bytes_of<T>;
  static constexpr int tallest = loads_whole_lines<S> ? 1 : 4;

  Index start_of(Index column) const { return vector_start<T>(column, columns_); }

  /// One pass along `Terms` rows of B from the `k`-th on, for `Height` rows of A.
  template <int Height, int Terms>
  [[gnu::noinline]] void add_terms(const AdjacentRows<const T>& a, Index first, Index k,
                                   const AdjacentRows<const S>& b, Ahead ahead) {
    typename L::Vector factors[Height][Terms];
    RANKOPS_UNROLL
    for (int row = 0; row < Height; ++row) {
      const T* const own = a[first + row] + k;
      RANKOPS_UNROLL
      for (int term = 0; term < Terms; ++term) factors[row][term] = L::splat(own[term]);
    }
    const Index b_stride = b.stride;
    const S* const b_row = b.data + k * b_stride;
    const Index stride = stride_;
    const Index last = columns_ - L::width;
    T* sums = sums_ + first * stride;
    for (Index column = 0; column < last + L::width; column += L::width, sums += L::width) {
      if constexpr (!loads_whole_lines<S>) {
        RANKOPS_UNROLL
        for (Index at = 0; at < Terms * L::width * bytes_of<S>; at += cache_line) {
          prefetch_past(b_row, ahead.bytes + at);
        }
        ahead.bytes += ahead.step;
      }
      const S* const from = b_row + lesser(column, last);
      typename L::Vector terms[Terms];
      RANKOPS_UNROLL
      for (int term = 0; term < Terms; ++term) terms[term] = L::load(from + term * b_stride);
      RANKOPS_UNROLL
      for (int row = 0; row < Height; ++row) {
        typename L::Vector sum = L::load(sums + row * stride);
        RANKOPS_UNROLL
        for (int term = 0; term < Terms; ++term) {
          sum = L::multiply_add(factors[row][term], terms[term], sum);
        }
        L::store(sums + row * stride, sum);
      }
    }
  }

  alignas(cache_line) T sums_[most_few_rows * (gemm_width<T> + 2 * line)];
  Index rows_;
  Index columns_;
  Index stride_;
};

/// Whether B has too few uses to pay for packing, and is too large for the tile to read in place.
/// A single row would also wait in the tile for the chains of each panel in turn.
template <class S, class W>
bool has_few_rows(const Multiply<S, W>& job) {
  using T = Computed<S>;
  if (job.m > most_few_rows || job.b.column_stride != 1 || job.as_dots) return false;
  const Index vectors = job.n / Lanes<T>::width;
  if (job.m == 1) return vectors >= least_vectors_for_one_row && job.k >= least_terms_for_one_row;
  if (loads_whole_lines<W>) return false;  // the tile then keeps up
  return vectors >= least_streamed_vectors &&
         !is_compact<T>(lesser(job.k, gemm_depth), job.b.row_stride);
}

template <class S, class W>
[[gnu::noinline]] void multiply_few_rows(const Multiply<S, W>& job) {
  constexpr Index line = cache_line / bytes_of<Computed<S>>;
  const Index strips = ceil_div(job.n, FewRows<W>::widest(job.m));
  for (Index strip = 0, first = 0, end = 0; strip < strips; ++strip, first = end) {
    // Even strips, so that none is narrower than a vector.
    end = strip + 1 == strips ? job.n : round_up(job.n * (strip + 1) / strips, line);
    for (Index term = 0; term < job.k; term += gemm_depth) {
      const Index depth = lesser(gemm_depth, job.k - term);
      FewRows<W> sums(job.m, end - first,
                      job.bias != nullptr && term == 0 ? job.bias + first : nullptr);
      sums.add_products(widened(job.a.from(0, term), job.m, depth, job.pack),
                        {job.b.at(term, first), job.b.row_stride}, depth);
      sums.store(job.c.from(0, first), ending_of(job, term, depth));
    }
  }
}

}  // namespace rankops::detail
