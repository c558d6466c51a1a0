// Products of a few rows with a large B, which is read once and in the order of its memory.
//
// The tile walks down B's columns, and waits for memory unless B is packed first. Here the roles
// are swapped: a few rows of B are in registers, and the sums pass by from the first cache. Each is
// the same chain of multiply-adds as in the tile, and so has the same bits.
#pragma once

#include "rankops/cpu/detail/kernels/tile.hpp"

namespace rankops::detail::inline RANKOPS_ISA {

/// Up to here this is quicker than packing. Tuned on a Zen 3.
inline constexpr Index most_few_rows = 16;

template <class S>
class FewRows {
  using T = Computed<S>;
  using L = Lanes<T>;

 public:
  /// The widest strip of columns whose sums fit.
  static Index widest(Index rows) { return most_few_rows / rows * gemm_width<T>; }

  /// For at least a vector of columns. A line between the rows of sums keeps them in different sets
  /// of the cache.
  FewRows(Index rows, Index columns, const S* bias)
      : rows_(rows), columns_(columns), stride_(round_up(columns, line) + line) {
    for (Index column = 0; column < columns; column += L::width) {
      const auto start = bias != nullptr ? L::load(bias + start_of(column)) : L::splat(0);
      for (Index row = 0; row < rows; ++row) L::store(sums_ + row * stride_ + column, start);
    }
  }

  void add_products(AdjacentRows<const T> a, AdjacentRows<const S> b, Index depth) {
    constexpr int terms = 4;
    for (Index row = 0; row < rows_; ++row) a_[row] = a[row];
    Index k = 0;
    for (; k + terms <= depth; k += terms) add_terms<terms>(b[k], b.stride, k);
    for (; k < depth; ++k) add_terms<1>(b[k], b.stride, k);
  }

  /// Rows of C may repeat.
  void store(AdjacentRows<T> c, bool accumulate) {
    for (Index row = 0; row < rows_; ++row) {
      const T* const sums = sums_ + row * stride_;
      T* const out = c[row];
      const auto result = [&](Index column) {
        const auto sum = L::load(sums + column);
        return accumulate ? sum + L::load(out + start_of(column)) : sum;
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
  static constexpr int vectors = vector_registers / 8;

  Index start_of(Index column) const { return vector_start<T>(column, columns_); }

  /// Adds `Terms` rows of B, and meanwhile asks for as many more, one after the other.
  template <int Terms>
  [[gnu::noinline]] void add_terms(const S* b, Index b_stride, Index k) {
    constexpr Index panel = vectors * L::width;
    constexpr Index panel_bytes = Terms * panel * bytes_of<S>;
    const Index columns = columns_;
    const Index run_bytes = (b_stride == columns ? Terms : 1) * columns * bytes_of<S>;
    Index next_run = Terms * b_stride * bytes_of<S>;
    Index column = 0;
    for (Index asked = 0; column + panel <= columns; column += panel) {
      RANKOPS_UNROLL
      for (Index at = 0; at < panel_bytes; at += cache_line)
        prefetch_past(b, next_run + asked + at);
      asked += panel_bytes;
      if (asked >= run_bytes) {
        asked = 0;
        next_run += b_stride * bytes_of<S>;
      }
      add_panel<Terms, vectors>(b + column, b_stride, k, sums_ + column);
    }
    for (; column < columns; column += L::width) {
      add_panel<Terms, 1>(b + start_of(column), b_stride, k, sums_ + column);
    }
  }

  template <int Terms, int Vectors>
  [[gnu::always_inline]] void add_panel(const S* b, Index b_stride, Index k, T* sums) const {
    typename L::Vector held[Terms][Vectors];
    RANKOPS_UNROLL
    for (int at = 0; at < Terms * Vectors; ++at) {
      held[at / Vectors][at % Vectors] =
          L::load(b + at / Vectors * b_stride + at % Vectors * L::width);
    }
    for (Index row = 0, rows = rows_, stride = stride_; row < rows; ++row, sums += stride) {
      const T* const a = a_[row] + k;
      typename L::Vector own[Vectors];
      RANKOPS_UNROLL
      for (int v = 0; v < Vectors; ++v) own[v] = L::load(sums + v * L::width);
      RANKOPS_UNROLL
      for (int term = 0; term < Terms; ++term) {
        const typename L::Vector element = L::splat(a[term]);
        RANKOPS_UNROLL
        for (int v = 0; v < Vectors; ++v) own[v] = L::multiply_add(element, held[term][v], own[v]);
      }
      RANKOPS_UNROLL
      for (int v = 0; v < Vectors; ++v) L::store(sums + v * L::width, own[v]);
    }
  }

  alignas(cache_line) T sums_[most_few_rows * (gemm_width<T> + 2 * line)];
  const T* a_[most_few_rows];
  Index rows_;
  Index columns_;
  Index stride_;
};

/// Whether B is too large for the tile to read in place, and has too few uses to pay for packing.
template <class S>
bool has_few_rows(const Multiply<S>& job) {
  return job.m <= most_few_rows && job.b.column_stride == 1 &&
         job.n >= max_tile_vectors * Lanes<Computed<S>>::width &&
         !is_compact<Computed<S>>(lesser(job.k, gemm_depth), job.b.row_stride);
}

template <class S>
[[gnu::noinline]] void multiply_few_rows(const Multiply<S>& job) {
  constexpr Index line = cache_line / bytes_of<Computed<S>>;
  const Index strips = ceil_div(job.n, FewRows<S>::widest(job.m));
  for (Index strip = 0, first = 0, end = 0; strip < strips; ++strip, first = end) {
    // Even strips, so that none is narrower than a vector.
    end = strip + 1 == strips ? job.n : round_up(job.n * (strip + 1) / strips, line);
    for (Index term = 0; term < job.k; term += gemm_depth) {
      const Index depth = lesser(gemm_depth, job.k - term);
      FewRows<S> sums(job.m, end - first,
                      job.bias != nullptr && term == 0 ? job.bias + first : nullptr);
      sums.add_products(widened(job.a.from(0, term), job.m, depth, job.pack),
                        {job.b.at(term, first), job.b.row_stride}, depth);
      sums.store(job.c.from(0, first), job.accumulate || term > 0);
    }
  }
}

}  // namespace rankops::detail
