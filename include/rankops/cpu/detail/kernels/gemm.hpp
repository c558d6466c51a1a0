// Matrix products on one thread: cache blocking and packing around the register tile.
#pragma once

#include "rankops/cpu/detail/kernels/block.hpp"

namespace rankops::detail {

/// A packed block of B is at most this deep and wide: 256 KiB, half of a small L2 cache.
inline constexpr Index gemm_depth = 256;
template <class T>
inline constexpr Index gemm_width = 1024 / bytes_of<T>;

/// Products of one shape, whose operands each lie this far after those of the one before.
struct Series {
  Index count = 1;
  Index a = 0;
  Index b = 0;
  Index c = 0;
  Index bias = 0;
};

/// C [m, n] = bias + A [m, k] · B [k, n], or C += A · B.
template <class T>
struct Multiply {
  Index m = 0;
  Index n = 0;
  Index k = 0;
  AdjacentRows<const T> a{};
  Matrix<const T> b{};  // one of its strides is 1
  AdjacentRows<T> c{};
  const T* bias = nullptr;
  bool accumulate = false;
  T* pack = nullptr;         // pack_size(k, n) elements
  Index depth = gemm_depth;  // terms added at a time; it decides the rounding
  bool as_dots = false;  // for a B with adjacent columns and too little reuse to pay for packing
  Series series{};       // small products share their set-up; not with `as_dots`
};

/// C [m, n] = Aᵀ · B, for A [k, m] and B [k, n], and optionally the sum of B's rows.
template <class T>
struct OuterSum {
  Index m = 0;
  Index n = 0;
  Index k = 0;
  AdjacentRows<const T> a{};
  AdjacentRows<const T> b{};
  AdjacentRows<T> c{};
  bool accumulate = false;
  T* b_total = nullptr;
  bool accumulate_total = false;
  T* pack = nullptr;     // pack_size(k, n) elements
  bool as_dots = false;  // for n = 1 and m ≤ 1, where A and B are each adjacent elements
};

inline namespace RANKOPS_ISA {

/// Enough for every instruction set, and a whole number of cache lines.
template <class T>
constexpr Index pack_size(Index k, Index n) {
  return lesser(k, gemm_depth) *
         (band_rows + round_up(lesser(n, gemm_width<T>), cache_line / bytes_of<T>));
}

template <class T>
void multiply_as_dots(const Multiply<T> job) {
  for (Index column = 0; column < job.n; ++column) {
    const T* const b = job.b.at(0, column);
    const T bias = job.bias != nullptr ? job.bias[column] : 0;
    if (job.k == 1) {
      const T factor = *b;
      for (Index row = 0; row < job.m; ++row) {
        T& c = job.c[row][column];
        c = *job.a[row] * factor + (job.accumulate ? c : bias);
      }
      continue;
    }
    for (Index row = 0; row < job.m; ++row) {
      const T* const a = job.a[row];
      T& c = job.c[row][column];
      const T dot = sum_across_row<T>(
          job.k, true, [&](auto lanes, Index k) { return lanes.load(a + k) * lanes.load(b + k); });
      c = dot + (job.accumulate ? c : bias);
    }
  }
}

template <class T>
void execute(const Multiply<T>& job) {
  if (job.as_dots) return multiply_as_dots(job);
  Index term = 0;
  do {
    const Index depth = lesser(job.depth, job.k - term);
    for (Index first = 0; first < job.n; first += gemm_width<T>) {
      Block<T> block(depth, lesser(gemm_width<T>, job.n - first),
                     term == 0 && job.bias != nullptr ? job.bias + first : nullptr,
                     job.c.from(0, first), job.accumulate || term > 0);
      for (Index done = 0;; block.move_on(job.series.c, job.series.bias)) {
        const T* const b = job.b.at(term, first) + done * job.series.b;
        if (job.b.column_stride == 1) {
          block.read_rows({b, job.b.row_stride}, job.m, job.pack);
        } else {
          block.read_columns(b, job.b.column_stride, job.pack);
        }
        block.multiply(PlainFactor<T>{job.a.from(0, term + done * job.series.a)}, 0, job.m);
        if (++done == job.series.count) break;
      }
    }
    term += depth;
  } while (term < job.k);
}

/// Walking down the columns of a wide A would miss the cache at every term, and again for every
/// panel, so whole bands of them are first copied side by side. Returns how many columns that did.
template <class T>
Index multiply_copied_bands(Block<T>& block, const T* const* terms, Index depth, Index m,
                            T* buffer) {
  constexpr Index ahead = 12;
  const T* copies[gemm_depth];
  for (Index k = 0; k < depth; ++k) copies[k] = buffer + k * band_rows;
  Index first = 0;
  for (; first + band_rows <= m; first += band_rows) {
    for (Index k = 0; k < depth; ++k) {
      if (k + ahead < depth) prefetch(terms[k + ahead] + first, band_rows * bytes_of<T>);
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
template <class T>
void sum_as_dots(const OuterSum<T> job) {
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

template <class T>
void execute(const OuterSum<T>& job) {
  if (job.as_dots) return sum_as_dots(job);
  const T* terms[gemm_depth];
  Index term = 0;
  do {
    const Index depth = lesser(gemm_depth, job.k - term);
    const AdjacentRows<const T> a = job.a.from(term, 0);
    if (a.index == nullptr) {
      RANKOPS_UNROLL
      for (Index k = 0; k < depth; ++k) __builtin_prefetch(terms[k] = a.data + k * a.stride, 0, 2);
    } else {
      for (Index k = 0; k < depth; ++k) __builtin_prefetch(terms[k] = a[k]);
    }
    for (Index first = 0; first < job.n; first += gemm_width<T>) {
      const Index columns = lesser(gemm_width<T>, job.n - first);
      Block<T> block(depth, columns, nullptr,
                     job.m > 0 ? job.c.from(0, first) : AdjacentRows<T>{job.pack},
                     job.accumulate || term > 0);
      block.read_rows(job.b.from(term, first), job.m, job.pack);
      if (job.b_total != nullptr) {
        block.sum_rows(job.b_total + first, job.accumulate_total || term > 0);
      }
      const bool wide =
          depth * magnitude(a.stride) * bytes_of<T> > 64 * 1024 && columns >= 4 * Lanes<T>::width;
      T* const spare = job.pack + pack_size<T>(depth, columns) - depth * band_rows;
      const Index done = wide ? multiply_copied_bands(block, terms, depth, job.m, spare) : 0;
      block.multiply(TransposedFactor<T>{terms}, done, job.m);
    }
    term += depth;
  } while (term < job.k);
}

}  // namespace
}  // namespace rankops::detail
