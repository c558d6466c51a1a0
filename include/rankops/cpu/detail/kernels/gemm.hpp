// Multiply on one thread: the choice of a kernel, and cache blocking around the register tile.
#pragma once

#include "rankops/cpu/detail/kernels/block.hpp"
#include "rankops/cpu/detail/kernels/dots.hpp"
#include "rankops/cpu/detail/kernels/few_rows.hpp"

namespace rankops::detail::inline RANKOPS_ISA {

/// The first `products` of the series share the set-up of each block.
template <class S, class W>
void multiply_in_blocks(const Multiply<S, W>& job, Index products) {
  using T = Computed<S>;
  const Series& series = job.series;
  T bias[HalfBits<S> ? gemm_width<T> : 1];
  T* const spare = job.pack + packed_size<T>(job.k, job.n);
  const Index band = HalfBits<S> ? band_rows : job.m;
  Index term = 0;
  do {
    const Index depth = lesser(gemm_depth, job.k - term);
    for (Index first = 0; first < job.n; first += gemm_width<T>) {
      const Index columns = lesser(gemm_width<T>, job.n - first);
      Block<T> block(job.m, depth, columns, bias_of(job, term, first, columns, bias),
                     job.c.from(0, first), ending_of(job, term, depth), job.cold);
      AdjacentRows<const S> a = job.a.from(0, term);
      Matrix<const W> b = job.b.from(term, first);
      for (Index at = 0;; block.move_on(series), a.data += series.a, b.data += series.b) {
        block.read(b, job.m, job.pack);
        for (Index row = 0; row < job.m; row += band) {
          const Index rows = lesser(band, job.m - row);
          block.multiply(PlainFactor<T>{widened(a.from(row, 0), rows, depth, spare), row}, row,
                         row + rows);
        }
        if (++at == products) break;
      }
    }
    term += depth;
  } while (term < job.k);
}

/// The job for those of a series from the `first` on.
template <class S, class W>
[[gnu::always_inline]] inline Multiply<S, W> series_from(Multiply<S, W> job, Index first) {
  job.a.data += first * job.series.a;
  job.b.data += first * job.series.b;
  job.c.data += first * job.series.c;
  if (job.bias != nullptr) job.bias += first * job.series.bias;
  return job;
}

/// The room that one product of a series takes in the first cache: B, the bias and A.
template <class S, class W>
Index room_in_series(const Multiply<S, W>& job) {
  return (job.k + 1) * round_up(job.n, cache_line / bytes_of<Computed<S>>) + job.m * job.k;
}

/// How many products of a series one call of the tile takes. Those that are a single tile each, and
/// are read in place, are never needed again and so take no room.
template <class S, class W>
Index most_in_series(const Multiply<S, W>& job) {
  using T = Computed<S>;
  const bool one_tile = job.m <= tile_rows(max_tile_vectors) && job.n >= Lanes<T>::width &&
                        job.n <= max_tile_vectors * Lanes<T>::width;
  if (std::same_as<W, T> && one_tile && job.b.column_stride == 1) return job.series.count;
  return first_cache_room<T> / room_in_series(job);
}

/// Whether setting up each product by itself would take a good part of its time.
template <class S, class W>
bool is_small_series(const Multiply<S, W>& job) {
  using T = Computed<S>;
  return job.series.count > 1 && !job.as_dots && !has_few_rows(job) &&
         job.m <= most_rows_in_series && job.k <= gemm_depth && job.n <= gemm_width<T> &&
         most_in_series(job) > 1;
}

/// Each call of the tile goes through several products, as it otherwise goes through panels.
template <class S, class W>
void multiply_small_series(const Multiply<S, W>& whole) {
  using T = Computed<S>;
  const Index b_size = packed_size<T>(whole.k, whole.n);
  const Index most = most_in_series(whole);
  for (Index done = 0; done < whole.series.count; done += most) {
    const Multiply<S, W> job = series_from(whole, done);
    Series series = job.series;
    series.count = lesser(most, series.count - done);
    T* const a_copies = job.pack + (HalfBits<S> ? series.count * b_size : 0);
    T* const bias_copies = a_copies + (HalfBits<S> ? series.count * job.m * job.k : 0);
    Block<T> block(job.m, job.k, job.n, bias_of(job, 0, 0, job.n, bias_copies), job.c,
                   ending_of(job, 0, job.k), job.cold);
    const PlainFactor<T> a{widened(job.a, job.m, job.k, a_copies)};
    if (!block.read(job.b, job.m, job.pack)) {
      for (Index at = 1; at < series.count; ++at) {
        const Multiply<S, W> next = series_from(job, at);
        block.pack(next.b, job.pack + at * b_size);
        widened(next.a, job.m, job.k, a_copies + at * job.m * job.k);
        bias_of(next, 0, 0, job.n, bias_copies + at * job.n);
      }
      series.b = b_size;
    }
    if constexpr (HalfBits<S>) {
      series.a = job.m * job.k;
      series.bias = job.n;
    }
    block.multiply_series(a, job.m, series);
  }
}

template <class S, class W>
void execute(const Multiply<S, W>& job) {
  if (job.m == 0 || job.n == 0) return;
  if (is_small_series(job)) return multiply_small_series(job);
  const bool in_blocks = !job.as_dots && !has_few_rows(job);
  const bool one_block = job.k <= gemm_depth && job.n <= gemm_width<Computed<S>>;
  const bool bias_in_place = job.bias == nullptr || !HalfBits<S>;
  if (in_blocks && one_block && bias_in_place) {
    return multiply_in_blocks(job, job.series.count);
  }
  for (Index at = 0; at < job.series.count; ++at) {
    const Multiply<S, W> one = series_from(job, at);
    if (in_blocks) {
      multiply_in_blocks(one, 1);
    } else if (job.as_dots) {
      multiply_as_dots(one);
    } else {
      multiply_few_rows(one);
    }
  }
}

}  // namespace rankops::detail
