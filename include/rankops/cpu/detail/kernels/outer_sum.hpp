// OuterSum on one thread: the gradient of a weight matrix, through the register tile.
#pragma once

#include "rankops/cpu/detail/kernels/block.hpp"

namespace rankops::detail::inline RANKOPS_ISA {

/// Copies up to `band_rows` columns of A, in whole vectors. Returns the copy's stride.
template <class S, class T>
[[gnu::noinline]] Index copy_band(const AdjacentRows<const S> a, Index depth, Index columns,
                                  T* to) {
  using L = Lanes<T>;
  const Index whole = columns - columns % L::width;
  const Index stride = round_up(columns, L::width);
  for (Index k = 0; k < depth; ++k, to += stride) {
    const S* const from = a[k];
    if (columns == band_rows) {
      RANKOPS_UNROLL
      for (Index at = 0; at < band_rows; at += L::width) L::store(to + at, L::load(from + at));
      continue;
    }
    for (Index at = 0; at < whole; at += L::width) L::store(to + at, L::load(from + at));
    if (whole < columns) L::store(to + whole, L::load_first(from + whole, columns - whole));
  }
  return stride;
}

/// Multiplies the `m` columns of A with the block. Walking down the columns of a wide A would miss
/// the cache at every term, and again for every panel, so bands of them are first copied. So are
/// rows that are picked by an index or have 16 bits.
template <class S, class T>
[[gnu::always_inline]] inline void multiply_columns(Block<T>& block, const AdjacentRows<const S>& a,
                                                    Index depth, Index m, bool many_panels,
                                                    T* buffer) {
  if constexpr (std::same_as<S, T>) {
    if (a.index == nullptr && (!many_panels || is_compact<T>(depth, a.stride))) {
      return block.multiply(TransposedFactor<T>{a.data, a.stride}, 0, m);
    }
  }
  for (Index first = 0; first < m; first += band_rows) {
    const Index end = lesser(first + band_rows, m);
    const Index stride = copy_band(a.from(0, first), depth, end - first, buffer);
    block.multiply(TransposedFactor<T>{buffer, stride, first}, first, end);
  }
}

/// For a B of one column and an A of at most one, both with adjacent elements.
template <class S>
void sum_as_dots(const OuterSum<S> job) {
  using T = Computed<S>;
  for (Index at = 0; at < job.series.count; ++at) {
    const auto b = [&](auto lanes, Index k) {
      return lanes.load(job.b.data + at * job.series.b + k);
    };
    const auto a_times_b = [&](auto lanes, Index k) {
      return lanes.load(job.a.data + at * job.series.a + k) * b(lanes, k);
    };
    if (job.m == 1) {
      T& c = job.c.data[at * job.series.c];
      c = sum_across_row<T>(job.k, true, a_times_b) + (job.accumulate ? c : 0);
    }
    if (job.b_total != nullptr) {
      T& total = job.b_total[at * job.series.bias];
      total = sum_across_row<T>(job.k, true, b) + (job.accumulate_total ? total : 0);
    }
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
  const Series& series = job.series;
  T* const spare = job.pack + packed_size<T>(job.k, job.n);
  const Index deepest = outer_depth(job);
  Index term = 0;
  do {
    const Index depth = lesser(deepest, job.k - term);
    for (Index first = 0; first < job.n; first += gemm_width<T>) {
      const Index columns = lesser(gemm_width<T>, job.n - first);
      Block<T> block(job.m, depth, columns, nullptr,
                     job.m > 0 ? job.c.from(0, first) : AdjacentRows<T>{job.pack},
                     {job.accumulate || term > 0, false}, false);
      Lookahead next;
      const Index next_depth = lesser(deepest, job.k + job.later_terms - term - depth);
      if (job.cold && next_depth > 0 && first + columns == job.n) {
        next.add(job.b.from(term + depth, 0), next_depth, lesser(gemm_width<T>, job.n));
        next.add(job.a.from(term + depth, 0), next_depth, job.m);
        block.look_ahead(next, job.m);
      }
      AdjacentRows<const S> a = job.a.from(term, 0);
      AdjacentRows<const S> b = job.b.from(term, first);
      for (Index at = 0;; block.move_on(series), a.data += series.a, b.data += series.b) {
        block.read_rows(b, job.m, job.pack);
        if (job.b_total != nullptr) {
          block.sum_rows(job.b_total + at * series.bias + first, job.accumulate_total || term > 0);
        }
        multiply_columns(block, a, depth, job.m, columns >= 4 * Lanes<T>::width, spare);
        if (++at == series.count) break;
      }
    }
    term += depth;
  } while (term < job.k);
}

}  // namespace rankops::detail
