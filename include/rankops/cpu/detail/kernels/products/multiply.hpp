// Multiply on one thread: the choice of a strategy, and cache blocking around each.
#pragma once

#include "rankops/cpu/detail/kernels/products/bf16_kernel.hpp"
#include "rankops/cpu/detail/kernels/products/block.hpp"
#include "rankops/cpu/detail/kernels/products/dots.hpp"
#include "rankops/cpu/detail/kernels/products/few_rows.hpp"

namespace rankops::detail::inline RANKOPS_ISA {

enum class Strategy : std::uint8_t {
  scaling,        // B is one element, for which a vector would hold one term
  outer_product,  // there is one term, so all the time goes into storing C
  dots,           // B's columns are read in place, along the sum
  few_rows,       // B is read once, in the order of its memory
  small_series,   // each call of the tile goes through several products
  blocks          // the tile goes through blocks of B that stay in the second cache
};

/// How many products of a series one call of the tile takes. Those that are a single tile each, and
/// are read in place, are never needed again and so take no room in the first cache.
template <ProductKernel K, class S, class W>
Index most_in_series(const Multiply<S, W>& job) {
  using T = Computed<S>;
  const bool one_tile =
      job.m <= tallest_tile<K>(widest_tile<K>) && job.n >= K::L::width && job.n <= panel_columns<K>;
  if (std::same_as<W, T> && one_tile && job.b.column_stride == 1) return job.series.count;
  return first_cache_room<T> / (packed_size<T>(job.k, job.n) + job.n + job.m * job.k);
}

/// The first three sum in orders of their own, so their choice does not depend on this job's rows
/// and columns. The others give the same bits.
template <ProductKernel K, class S, class W>
[[gnu::always_inline]] inline Strategy strategy_for(const Multiply<S, W>& job) {
  using T = Computed<S>;
  if (job.k == 1 && job.all_columns == 1) return Strategy::scaling;
  if (job.k == 1 && job.b.column_stride == 1 && job.all_columns >= 2 * K::L::width &&
      job.destination.ending != nullptr && !job.accumulate) {
    return Strategy::outer_product;
  }
  const Index spare_words = job.k / K::terms - least_dot_words;
  if (job.b.row_stride == 1 && spare_words >= 0 &&
      (job.all_columns < dot_columns || job.usual_rows <= spare_words / dot_words_per_row)) {
    return Strategy::dots;
  }
  // B has too few uses to pay for packing, and is too large for the tile to read in place, unless
  // its loads take whole lines. A single row waits for memory in any tile.
  if (job.m <= most_few_rows && job.b.column_stride == 1) {
    const Index vectors = job.n / K::L::width;
    if (job.m == 1 ? vectors >= least_vectors_for_one_row && job.k >= least_terms_for_one_row
                   : !loads_whole_lines<K, W> && vectors >= least_streamed_vectors &&
                         !is_compact<T>(lesser(job.k, gemm_depth), job.b.row_stride)) {
      return Strategy::few_rows;
    }
  }
  // Setting up each product by itself would take a good part of its time.
  if (std::same_as<S, T> && job.series.count > 1 && job.m <= most_rows_in_series &&
      job.k <= gemm_depth && job.n <= gemm_width<T> && most_in_series<K>(job) > 1) {
    return Strategy::small_series;
  }
  return Strategy::blocks;
}

/// One job with its kernel. Each strategy adds the terms to C a block at a time, and ends the sums
/// after the last block.
template <ProductKernel K, class S, class W>
class Multiplication {
  using T = Computed<S>;

 public:
  [[gnu::always_inline]] explicit Multiplication(const Multiply<S, W>& job)
      : job_(job), finish_(job.destination.ending, true) {}

  [[gnu::always_inline]] void run() {
    switch (strategy_for<K>(job_)) {
      case Strategy::scaling:
        return for_products([&](Index at) { scale(at); });
      case Strategy::outer_product:
        return for_products([&](Index at) { outer_product(at); });
      case Strategy::dots:
        return for_products([&](Index at) { as_dots(at); });
      case Strategy::few_rows:
        return for_products([&](Index at) { few_rows(at); });
      case Strategy::small_series:
        if constexpr (std::same_as<S, T>) small_series();
        return;
      case Strategy::blocks:
        // Products of one block share its set-up.
        if (job_.k <= gemm_depth && job_.n <= gemm_width<T>) return in_blocks(0, job_.series.count);
        return for_products([&](Index at) { in_blocks(at, at + 1); });
    }
  }

 private:
  template <class Body>
  [[gnu::always_inline]] void for_products(const Body& body) const {
    for (Index at = 0; at < job_.series.count; ++at) body(at);
  }

  // The operands of product `at`, from some row, term or column on.

  [[gnu::always_inline]] AdjacentRows<const T> a(Index at, Index row, Index rows, Index term,
                                                 Index terms) const {
    return as_words<K>(job_.a.from(row, at * job_.series.a + term), rows, terms,
                       job_.pack + packed_size<T>(job_.k, job_.n));
  }

  [[gnu::always_inline]] Matrix<const W> b(Index at, Index term, Index column) const {
    return {job_.b.at(term, column) + at * job_.series.b, job_.b.row_stride, job_.b.column_stride};
  }

  [[gnu::always_inline]] AdjacentRows<T> c(Index at, Index row, Index column) const {
    return job_.c.from(row, at * job_.series.c + column);
  }

  /// Null for all sums but those from the first term on.
  [[gnu::always_inline]] const T* bias(Index at, Index term, Index column, Index columns) {
    if (job_.bias == nullptr || term > 0) return nullptr;
    const AdjacentRows<const S> own{job_.bias + at * job_.series.bias + column};
    return as_words<FloatKernel<T>>(own, 1, columns, bias_).data;
  }

  [[gnu::always_inline]] Store store(Index term, Index terms) const {
    return finish_.store(job_.accumulate || term > 0, term + terms == job_.k);
  }

  [[gnu::always_inline]] void end(Index at, Index row, Index rows, Index column, Index columns,
                                  const AdjacentRows<T>& sums) const {
    finish_({rows, columns, sums, job_.destination.from(at, row, column)});
  }

  [[gnu::noinline]] void scale(Index at) {
    const T factor = Scalar<T>::load(b(at, 0, 0).data);
    const T start = job_.bias != nullptr ? *bias(at, 0, 0, 1) : 0;
    const AdjacentRows<const S> from = job_.a.from(0, at * job_.series.a);
    const AdjacentRows<T> to = c(at, 0, 0);
    const bool adjacent = from.is_one_run(1) && to.is_one_run(1);
    across_row<T>(job_.m, adjacent, [=, how = store(0, 1)]<class L>(L lanes, Index row) {
      const auto sums = L::multiply_add(lanes.load(from[row]), L::splat(factor), L::splat(start));
      lanes.store(to[row], how(lanes, sums, [&] { return lanes.load(to[row]); }));
    });
    end(at, 0, job_.m, 0, 1, to);
  }

  [[gnu::noinline]] void outer_product(Index at) {
    using L = Lanes<T>;
    static constexpr T zeros[gemm_width<T>] = {};
    const Finisher<typename K::L, S> finish(job_.destination.ending, false);
    for (Index column = 0; column < job_.n; column += gemm_width<T>) {
      const Index columns = lesser(gemm_width<T>, job_.n - column);
      const W* const factors = b(at, 0, column).data;
      const T* const starts = job_.bias != nullptr ? bias(at, 0, column, columns) : zeros;
      const Index band = rows_to_end<K>(columns);
      for (Index first = 0; first < job_.m; first += band) {
        const Index rows = lesser(band, job_.m - first);
        const AdjacentRows<const S> from = job_.a.from(first, at * job_.series.a);
        const AdjacentRows<T> to = c(at, first, column);
        for (Index row = 0; row < rows; ++row) {
          const auto value = L::splat(Scalar<T>::load(from[row]));
          in_vectors<L>(columns,
                        [=, out = to[row]](auto lanes, Index own) __attribute__((always_inline)) {
                          lanes.store(out + own, L::multiply_add(value, lanes.load(factors + own),
                                                                 lanes.load(starts + own)));
                        });
        }
        finish({rows, columns, to, job_.destination.from(at, first, column)});
      }
    }
  }

  [[gnu::noinline]] void as_dots(Index at) {
    for (Index term = 0; term < job_.k; term += dot_depth) {
      const Index terms = lesser(dot_depth, job_.k - term);
      for (Index column = 0; column < job_.n; column += gemm_width<T>) {
        const Index columns = lesser(gemm_width<T>, job_.n - column);
        const T* const start = bias(at, term, column, columns);
        for (Index row = 0; row < job_.m; row += band_rows) {
          const Index rows = lesser(band_rows, job_.m - row);
          const Dots<K, W> dots{terms,
                                a(at, row, rows, term, terms),
                                b(at, term, column).data,
                                job_.b.column_stride,
                                c(at, row, column),
                                start,
                                store(term, terms)};
          dot_band(dots, rows, columns);
          if (term + terms == job_.k) end(at, row, rows, column, columns, dots.c);
        }
      }
    }
  }

  [[gnu::noinline]] void few_rows(Index at) {
    constexpr Index line = cache_line / bytes_of<T>;
    const Index strips = ceil_div(job_.n, FewRows<K, W>::widest(job_.m));
    for (Index strip = 0, column = 0, next = 0; strip < strips; ++strip, column = next) {
      // Even strips, so that none is narrower than a vector.
      next = strip + 1 == strips ? job_.n : round_up(job_.n * (strip + 1) / strips, line);
      const S* const start =
          job_.bias != nullptr ? job_.bias + at * job_.series.bias + column : nullptr;
      for (Index term = 0; term < job_.k; term += gemm_depth) {
        const Index terms = lesser(gemm_depth, job_.k - term);
        FewRows<K, W> sums(job_.m, next - column, term == 0 ? start : nullptr);
        sums.add_products(a(at, 0, job_.m, term, terms),
                          {b(at, term, column).data, job_.b.row_stride}, terms);
        sums.store(c(at, 0, column), store(term, terms));
      }
      end(at, 0, job_.m, column, next - column, c(at, 0, column));
    }
  }

  void small_series() {
    // Narrow weights whose columns all follow each other are packed as the panels of one matrix.
    const bool as_panels = job_.b.column_stride != 1 && job_.n <= panel_columns<K> &&
                           job_.series.b == job_.n * job_.b.column_stride;
    const Index b_size = as_panels ? job_.k * job_.n : packed_size<T>(job_.k, job_.n);
    const Index most = most_in_series<K>(job_);
    Block<K> block(job_.k, job_.n);
    block.store = store(0, job_.k);
    block.series = job_.series;
    for (Index first = 0; first < job_.series.count; first += most) {
      const Index count = lesser(most, job_.series.count - first);
      if (as_panels) {
        pack_columns<K>(b(first, 0, 0).data, job_.b.column_stride, job_.k, count * job_.n, job_.n,
                        job_.pack);
        block.adopt(job_.pack);
      } else {
        block.read(b(first, 0, 0), job_.m, job_.pack);
        for (Index at = 1; block.packed && at < count; ++at) {
          block.read(b(first + at, 0, 0), job_.m, job_.pack + at * b_size);
        }
      }
      if (block.packed) {
        block.adopt(job_.pack);
        block.series.b = b_size;
      }
      block.series.count = count;
      block.a = a(first, 0, job_.m, 0, job_.k);
      block.c = c(first, 0, 0);
      block.bias = bias(first, 0, 0, job_.n);
      block.multiply_series(job_.m);
      for (Index at = first; finish_.has_work() && at < first + count; ++at) {
        end(at, 0, job_.m, 0, job_.n, c(at, 0, 0));
      }
    }
  }

  void in_blocks(Index first, Index last) {
    // Sums that are complete after one block can all pass through the start of their buffer.
    const bool reuses_buffer = finish_.is_staged() && job_.k <= gemm_depth;
    Index term = 0;
    do {
      const Index terms = lesser(gemm_depth, job_.k - term);
      const bool ends = finish_.has_work() && term + terms == job_.k;
      for (Index column = 0; column < job_.n; column += gemm_width<T>) {
        const Index columns = lesser(gemm_width<T>, job_.n - column);
        const Index band = ends ? rows_to_end<K>(columns) : HalfBits<S> ? band_rows : job_.m;
        Block<K> block(terms, columns);
        block.store = store(term, terms);
        block.prefetch_c = job_.cold && !reuses_buffer && terms >= least_depth_to_prefetch;
        for (Index at = first; at < last; ++at) {
          block.read(b(at, term, column), job_.m, job_.pack);
          block.bias = bias(at, term, column, columns);
          for (Index row = 0; row < job_.m; row += band) {
            const Index rows = lesser(band, job_.m - row);
            block.a = a(at, row, rows, term, terms);
            block.c = reuses_buffer ? AdjacentRows<T>{job_.c.data, columns} : c(at, row, column);
            if (ends) {
              block.multiply_and_end(rows, finish_, job_.destination.from(at, row, column),
                                     job_.cold);
            } else {
              block.multiply(rows);
            }
          }
        }
      }
      term += terms;
    } while (term < job_.k);
  }

  const Multiply<S, W>& job_;
  Finisher<typename K::L, S> finish_;
  T bias_[HalfBits<S> ? gemm_width<T> : 1];
};

template <class S, class W>
void execute(const Multiply<S, W>& job) {
  if (job.m == 0 || job.n == 0) return;
  with_kernel<S, W>([&]<class K>(K) { Multiplication<K, S, W>(job).run(); });
}

}  // namespace rankops::detail
