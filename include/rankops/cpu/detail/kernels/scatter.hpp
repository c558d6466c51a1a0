// Kernels that add to one row of a table for each id, or take a dot product with it.
#pragma once

#include "rankops/cpu/detail/kernels/lanes.hpp"
#include "rankops/ops/id_rules.hpp"

namespace rankops::detail {

/// The rows that a list of ids adds: position p adds weights[p] · rows[row_at[p]].
template <class S>
struct Terms {
  Matrix<const S> rows{};
  const Index* row_at = nullptr;         // p itself when null
  const Computed<S>* weights = nullptr;  // 1 when null
};

/// table[rows[k]] += the term at positions[k], in the order of k.
template <class T>
struct ScatterAdd {
  Index count = 0;
  Index known = 0;  // how far `rows` may be read ahead: at least `count`
  Index columns = 0;
  const Index* rows = nullptr;
  const Index* positions = nullptr;
  Terms<T> terms{};
  Matrix<T> table{};
};

/// dots[k] = table[rules.row_of(ids[k])] · others[other_rows[k]], or 0 for an id of no row.
template <class S>
struct DotRows {
  Index begin = 0;
  Index end = 0;
  Index columns = 0;
  Matrix<const S> table{};
  const Index* ids = nullptr;
  IdRules rules{};
  Matrix<const S> others{};
  const Index* other_rows = nullptr;
  Computed<S>* dots = nullptr;
};

inline namespace RANKOPS_ISA {

/// The first `Lines` cache lines of each row are unrolled.
template <int Lines, class T>
void scatter_rows(const ScatterAdd<T> job, bool adjacent) {
  constexpr Index unrolled = Lines * cache_line / bytes_of<T>;
  constexpr Index distance = scattered_rows_ahead(Lines);
  const auto& [sources, row_at, weights] = job.terms;
  const Index bytes = adjacent ? job.columns * bytes_of<T> : 1;
  const bool has_rest = job.columns > unrolled;
  const bool straddles =
      has_rest || may_straddle(job.table.data, job.table.row_stride * bytes_of<T>);
  for (Index k = 0; k < job.count; ++k) {
    if (k + distance < job.known) {
      prefetch_lines<Lines == 0 ? 1 : Lines>(job.table.at(job.rows[k + distance]), bytes,
                                             straddles);
    }
    const Index position = job.positions[k];
    const Matrix<const T> from = sources.from(row_at != nullptr ? row_at[position] : position, 0);
    const Matrix<T> to = job.table.from(job.rows[k], 0);
    const T weight = weights != nullptr ? weights[position] : 1;
    const auto add = [&]<class L>(L lanes, Index column) __attribute__((always_inline)) {
      T* const out = element<L>(to, 0, column);
      lanes.store(out, L::multiply_add(L::splat(weight), lanes.load(element<L>(from, 0, column)),
                                       lanes.load(out)));
    };
    RANKOPS_UNROLL
    for (Index column = 0; column < unrolled; column += Lanes<T>::width) add(Lanes<T>{}, column);
    if (!has_rest) continue;
    across_row<T>(job.columns - unrolled, adjacent,
                  [&](auto lanes, Index column) { add(lanes, unrolled + column); });
  }
}

/// For rows so narrow that walking along one would cost more than its additions.
template <class T>
void scatter_columns(const ScatterAdd<T> job) {
  const auto& [sources, row_at, weights] = job.terms;
  for (Index column = 0; column < job.columns; ++column) {
    for (Index k = 0; k < job.count; ++k) {
      if (k + rows_ahead < job.known) {
        __builtin_prefetch(job.table.at(job.rows[k + rows_ahead], column));
      }
      const Index position = job.positions[k];
      const T term = *sources.at(row_at != nullptr ? row_at[position] : position, column);
      *job.table.at(job.rows[k], column) += weights != nullptr ? weights[position] * term : term;
    }
  }
}

template <class T>
void execute(const ScatterAdd<T>& job) {
  if (job.columns < fewest_masked) return scatter_columns(job);
  const bool adjacent = job.table.column_stride == 1 && job.terms.rows.column_stride == 1;
  const Index lines = adjacent ? job.columns * bytes_of<T> / cache_line : 0;
  with_constant<most_unrolled_lines + 1>(
      lines + 1, [&]<int Count>() { scatter_rows<Count - 1>(job, adjacent); });
}

template <class S>
void execute(const DotRows<S>& shared_job) {
  const DotRows<S> job = shared_job;
  const bool adjacent = job.table.column_stride == 1 && job.others.column_stride == 1;
  const Index row_bytes = adjacent ? job.columns * bytes_of<S> : 1;
  for (Index k = job.begin; k < job.end; ++k) {
    if (k + rows_ahead < job.end) {
      prefetch(job.table.at(greater(job.rules.row_of(job.ids[k + rows_ahead]), 0)), row_bytes);
    }
    const Index row = job.rules.row_of(job.ids[k]);
    const auto product = [&]<class L>(L lanes, Index column) {
      return lanes.load(element<L>(job.table, row, column)) *
             lanes.load(element<L>(job.others, job.other_rows[k], column));
    };
    job.dots[k] = row < 0 ? 0 : sum_across_row<Computed<S>>(job.columns, adjacent, product);
  }
}

}  // namespace
}  // namespace rankops::detail
