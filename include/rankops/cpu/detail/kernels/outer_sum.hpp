// OuterSum on one thread: the gradient of a weight matrix, through the register tile.
#pragma once

#include "rankops/cpu/detail/kernels/block.hpp"

namespace rankops::detail::inline RANKOPS_ISA {

/// Walking down the columns of a wide A would miss the cache at every term, and again for every
/// panel, so whole bands of them are first copied side by side. Returns how many columns that did.
template <class S, class T>
Index multiply_copied_bands(Block<T>& block, const S* const* terms, Index depth, Index m,
                            T* buffer) {
  const T* copies[gemm_depth];
  for (Index k = 0; k < depth; ++k) copies[k] = buffer + k * band_rows;
  Index first = 0;
  for (; first + band_rows <= m; first += band_rows) {
    for (Index k = 0; k < depth; ++k) {
      if (k + packed_rows_ahead < depth)
        prefetch(terms[k + packed_rows_ahead] + first, band_rows * bytes_of<S>);
      RANKOPS_UNROLL
      for (Index at = 0; at < band_rows; at += Lanes<T>::width) {
        Lanes<T>::store(buffer + k * band_rows + at, Lanes<T>::load(terms[k] + first + at));
      }
    }
    block.multiply(TransposedFactor<T>{copies, -first}, first, first + band_rows);
  }
  return first;
}

/// For a B of one column and an A of at most one, both with adjacent elements.
template <class S>
void sum_as_dots(const OuterSum<S> job) {
  using T = Computed<S>;
  const auto b = [&](auto lanes, Index k) { return lanes.load(job.b.data + k); };
  const auto a_times_b = [&](auto lanes, Index k) {
    return lanes.load(job.a.data + k) * b(lanes, k);
  };
  if (job.m == 1) {
    *job.c[0] = sum_across_row<T>(job.k, true, a_times_b) + (job.accumulate ? *job.c[0] : 0);
  }
  if (job.b_total != nullptr) {
    *job.b_total = sum_across_row<T>(job.k, true, b) + (job.accumulate_total ? *job.b_total : 0);
  }
}

/// Finds each of `depth` rows, and prefetches its start.
template <class S>
[[gnu::always_inline]] inline void locate_terms(const AdjacentRows<const S>& a, Index depth,
                                                const S** terms) {
  if (a.index == nullptr) {
    RANKOPS_UNROLL
    for (Index k = 0; k < depth; ++k) __builtin_prefetch(terms[k] = a.data + k * a.stride, 0, 2);
  } else {
    for (Index k = 0; k < depth; ++k) __builtin_prefetch(terms[k] = a[k]);
  }
}

/// As many terms at a time as keep A and B in the first cache, where each tile reads them again.
template <class S>
Index outer_depth(const OuterSum<S>& job) {
  const Index widest = greater(job.m, job.n);
  Index depth = gemm_depth;
  while (depth > least_outer_depth && !is_compact<Computed<S>>(depth, widest)) depth /= 2;
  return depth;
}

template <class S>
void execute(const OuterSum<S>& job) {
  using T = Computed<S>;
  if (job.as_dots) return sum_as_dots(job);
  const S* terms[gemm_depth];
  T* const spare = job.pack + packed_size<T>(job.k, job.n);
  const Index deepest = outer_depth(job);
  Index term = 0;
  do {
    const Index depth = lesser(deepest, job.k - term);
    const AdjacentRows<const S> a = job.a.from(term, 0);
    locate_terms(a, depth, terms);
    for (Index first = 0; first < job.n; first += gemm_width<T>) {
      const Index columns = lesser(gemm_width<T>, job.n - first);
      Block<T> block(job.m, depth, columns, nullptr,
                     job.m > 0 ? job.c.from(0, first) : AdjacentRows<T>{job.pack},
                     {job.accumulate || term > 0, false});
      block.read_rows(job.b.from(term, first), job.m, job.pack);
      if (job.b_total != nullptr) {
        block.sum_rows(job.b_total + first, job.accumulate_total || term > 0);
      }
      const bool wide = !is_compact<T>(depth, a.stride) && columns >= 4 * Lanes<T>::width;
      const Index done =
          wide || HalfBits<S> ? multiply_copied_bands(block, terms, depth, job.m, spare) : 0;
      if constexpr (HalfBits<S>) {
        const T* copies[gemm_depth];
        locate_terms(widened(a.from(0, done), depth, job.m - done, spare), depth, copies);
        block.multiply(TransposedFactor<T>{copies, -done}, done, job.m);
      } else {
        block.multiply(TransposedFactor<T>{terms}, done, job.m);
      }
    }
    term += depth;
  } while (term < job.k);
}

}  // namespace rankops::detail
