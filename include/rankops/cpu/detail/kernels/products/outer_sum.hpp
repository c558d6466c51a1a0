// OuterSum on one thread: the gradient of a weight matrix, through the register tile.
#pragma once

#include "rankops/cpu/detail/kernels/products/bf16_kernel.hpp"
#include "rankops/cpu/detail/kernels/products/block.hpp"

namespace rankops::detail::inline RANKOPS_ISA {

/// Multiplies the `m` columns of A with the block. Walking down the columns of a wide A would miss
/// the cache at every term, and again for every panel, so bands of them are first packed. So are
/// rows that are picked by an index or have 16 bits. AMD's processors with AVX-512 hide those
/// misses: on a Zen 5, the copies took up to a tenth of the time and gained nothing.
template <class K, class S, class T>
[[gnu::always_inline]] inline void multiply_columns(Block<K>& block, const AdjacentRows<const S>& a,
                                                    const AdjacentRows<T>& c, Index terms, Index m,
                                                    bool many_panels, T* buffer) {
  if constexpr (std::same_as<S, T>) {
    const bool hides_misses = loads_whole_lines<K> && !is_intel_avx512();
    if (a.index == nullptr &&
        (!many_panels || hides_misses || suits_reading_in_place<T>(terms, a.stride))) {
      block.a = {a.data, 1};
      block.a_step = a.stride;
      block.c = c;
      return block.multiply(m);
    }
  }
  for (Index first = 0; first < m; first += band_rows) {
    const Index rows = lesser(band_rows, m - first);
    pack_rows<K>(a.from(0, first), terms, rows, rows, buffer);
    block.a = {buffer, 1};
    block.a_step = rows;
    block.c = c.from(first, 0);
    block.multiply(rows);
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
template <ProductKernel K, class S>
Index outer_depth(const OuterSum<S>& job) {
  const Index widest = greater(job.m, job.n);
  Index terms = gemm_depth;
  while (terms > least_outer_depth * K::terms &&
         !is_compact<Computed<S>>(terms / K::terms, widest)) {
    terms /= 2;
  }
  return terms;
}

template <ProductKernel K, class S>
void sum_in_blocks(const OuterSum<S>& job) {
  using T = Computed<S>;
  const Series& series = job.series;
  T* const spare = job.pack + packed_size<T>(job.k, job.n);
  const Index deepest = outer_depth<K>(job);
  Index term = 0;
  do {
    const Index terms = lesser(deepest, job.k - term);
    for (Index first = 0; first < job.n; first += gemm_width<T>) {
      const Index columns = lesser(gemm_width<T>, job.n - first);
      Block<K> block(terms, columns);
      block.bias = nullptr;
      block.store = {job.accumulate || term > 0, false};
      Lookahead next;
      const Index next_terms = lesser(deepest, job.k + job.later_terms - term - terms);
      if (job.cold && next_terms > 0 && first + columns == job.n) {
        next.add(job.b.from(term + terms, 0), next_terms, lesser(gemm_width<T>, job.n));
        next.add(job.a.from(term + terms, 0), next_terms, job.m);
        block.look_ahead(next, job.m);
      }
      for (Index at = 0; at < series.count; ++at) {
        block.read(job.b.from(term, at * series.b + first), job.m, job.pack);
        if (job.b_total != nullptr) {
          block.sum_rows(job.b_total + at * series.bias + first, job.accumulate_total || term > 0);
        }
        if (job.m == 0) continue;
        multiply_columns(block, job.a.from(term, at * series.a),
                         job.c.from(0, at * series.c + first), terms, job.m,
                         columns >= 4 * K::L::width, spare);
      }
    }
    term += terms;
  } while (term < job.k);
}

template <class S>
void execute(const OuterSum<S>& job) {
  const auto in_blocks = [](const OuterSum<S>& any) {
    with_kernel<S, S>([&]<class K>(K) { sum_in_blocks<K>(any); });
  };
  if (job.n != 1) return in_blocks(job);
  // A single column would fill one lane of each vector, so it is summed as a row instead.
  OuterSum<S> rest = job;
  if (job.m >= 2 && job.c.stride == 1) {
    const Series& series = job.series;
    in_blocks({.m = 1,
               .n = job.m,
               .k = job.k,
               .a = job.b,
               .b = job.a,
               .c = job.c,
               .accumulate = job.accumulate,
               .pack = job.pack,
               .series = {series.count, series.b, series.a, series.c, 0}});
    if (job.b_total == nullptr) return;
    rest.m = 0;
  }
  const bool as_dots =
      rest.b.is_one_run(1) && (rest.m == 0 || (rest.m == 1 && rest.a.is_one_run(1)));
  as_dots ? sum_as_dots(rest) : in_blocks(rest);
}

}  // namespace rankops::detail
