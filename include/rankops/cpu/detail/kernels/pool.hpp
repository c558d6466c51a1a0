// Sums segments of picked rows in registers: bags of a table, and gradients of repeated ids.
#pragma once

#include "rankops/cpu/detail/kernels/row_reader.hpp"
#include "rankops/ops/id_rules.hpp"

namespace rankops::detail {

/// Segment s is the sum, in order and rounded once, of weights[k] · source[rules.row_of(ids[k])]
/// for k in [starts[s], starts[s + 1]). It goes to target[target_rows[s]], or to target[s].
template <class S, class To = S>
struct PoolRows {
  Index begin = 0;  // the segments to sum
  Index end = 0;
  Index columns = 0;
  Matrix<const S> source{};
  const Index* ids = nullptr;
  IdRules rules{};
  const Computed<To>* weights = nullptr;
  const Index* starts = nullptr;
  Index known_ids = 0;  // how far `ids` may be read ahead: at least starts[end]
  Matrix<To> target{};
  const Index* target_rows = nullptr;
  bool mean = false;
  const Index* lengths = nullptr;  // what a mean divides by, if not the segments' own lengths
  Computed<To> zero = 0;           // sums start from it; −0 keeps the sign of a single term
  bool accumulate = false;
};

inline namespace RANKOPS_ISA {

/// Where the rows of the next ids start, and their weights. Finding these apart leaves the loop
/// that sums them few instructions, and no branch on whether a row is missing.
template <class Sum>
class PoolWindow {
 public:
  explicit PoolWindow(Index position) : first(position), end(position) {}

  /// Moves on to the ids after `end`, up to `stop` at most.
  template <class S, class To>
  [[gnu::noinline]] void advance(const PoolRows<S, To>& job,
                                 const AdjacentRows<const std::byte> source, Index stop) {
    first = end;
    end = lesser(first + length, stop);
    const Index known = lesser(end + rows_ahead, job.known_ids) - first;
    find_rows(source, job.ids + first, job.rules, known, rows);
    for (Index at = known; at < end - first + rows_ahead; ++at) rows[at] = zero_row;
    for (Index at = 0; job.weights != nullptr && at < end - first; ++at) {
      weights[at] = rows[at] != zero_row ? job.weights[first + at] : 0;
    }
  }

  static constexpr Index length = 256;
  Index first;
  Index end;
  const std::byte* rows[length + rows_ahead];
  Sum weights[length];
};

/// Columns [first, first + columns) of segments [begin, end). The last vector ends where the
/// columns end, and so may overlap the one before it; only `Partial` rows are shorter than one.
template <class L, int Vectors, bool Partial, class S, class To>
[[gnu::noinline]] void pool_columns(const PoolRows<S, To>& shared_job, Index begin, Index end,
                                    Index first, Index columns) {
  using Vector = typename L::Vector;
  const PoolRows<S, To> job = shared_job;
  const auto offset = [&](int v) __attribute__((always_inline)) {
    return v + 1 < Vectors || Partial ? v * L::width : columns - L::width;
  };
  const RowReader<L, Partial, S> reader(job.source, job.columns, first, columns);
  PoolWindow<Computed<To>> window(job.starts[begin]);

  for (Index segment = begin; segment < end; ++segment) {
    Vector sums[Vectors];
    RANKOPS_UNROLL
    for (int v = 0; v < Vectors; ++v) sums[v] = L::splat(job.zero);

    const Index stop = job.starts[segment + 1];
    for (Index k = job.starts[segment]; k < stop;) {
      if (k == window.end) [[unlikely]] {
        window.advance(shared_job, reader.rows, job.starts[end]);
      }
      Index at = k - window.first;
      k = lesser(stop, window.end);
      for (const Index last = k - window.first; at < last; ++at) {
        reader.template prefetch<Vectors>(window.rows[at + rows_ahead]);
        const auto row = reader.open(window.rows[at]);
        if (job.weights == nullptr) {
          RANKOPS_UNROLL
          for (int v = 0; v < Vectors; ++v) sums[v] += row(offset(v));
        } else {
          const Vector weight = L::splat(window.weights[at]);
          RANKOPS_UNROLL
          for (int v = 0; v < Vectors; ++v) {
            sums[v] = L::multiply_add(weight, row(offset(v)), sums[v]);
          }
        }
      }
    }

    if (job.mean) {
      const Index length =
          greater(job.lengths != nullptr ? job.lengths[segment] : stop - job.starts[segment], 1);
      RANKOPS_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[v] /= L::splat(static_cast<Computed<To>>(length));
    }
    if (job.target_rows != nullptr && segment + rows_ahead < job.end) {
      constexpr Index bytes = Vectors * L::width * bytes_of<To>;
      prefetch_lines<ceil_div(bytes, cache_line)>(
          job.target.at(job.target_rows[segment + rows_ahead], first), columns * bytes_of<To>,
          true);
    }
    To* const to =
        job.target.at(job.target_rows != nullptr ? job.target_rows[segment] : segment, first);
    if (job.accumulate) {
      RANKOPS_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        sums[v] += Partial ? L::load_first(to, columns) : L::load(to + offset(v));
      }
    }
    if constexpr (Partial) {
      L::store_first(to, sums[0], columns);
    } else {
      RANKOPS_UNROLL
      for (int v = 0; v < Vectors; ++v) L::store(to + offset(v), sums[v]);
    }
  }
}

/// Wide rows take several passes over a few segments at a time, whose pages are then still mapped.
template <class L, int MostVectors, class S, class To>
void pool_in_passes(const PoolRows<S, To>& job) {
  constexpr Index most = MostVectors * L::width;
  const Index step = job.columns <= most ? job.end - job.begin : 16;
  for (Index begin = job.begin; begin < job.end; begin += step) {
    for (Index first = 0; first < job.columns;) {
      const Index rest = job.columns - first;
      const Index columns = rest <= most ? rest : rest < most + L::width ? most / 2 : most;
      with_constant<MostVectors>(ceil_div(columns, L::width), [&]<int Vectors>() {
        pool_columns<L, Vectors, false>(job, begin, lesser(begin + step, job.end), first, columns);
      });
      first += columns;
    }
  }
}

template <class S, class To>
void execute(const PoolRows<S, To>& job) {
  using L = Lanes<Computed<To>>;
  if (job.source.column_stride != 1 || job.target.column_stride != 1) {
    pool_in_passes<Scalar<Computed<To>>, 1>(job);
  } else if (job.columns < L::width) {
    pool_columns<L, 1, true>(job, job.begin, job.end, 0, job.columns);
  } else {
    pool_in_passes<L, most_summed_vectors>(job);
  }
}

}  // namespace
}  // namespace rankops::detail
