// The gradient of a table, dense or sparse, for plain and for pooled lookups.
//
// Every form adds a row's contributions in the order of their ids, so threads do not change bits.
#pragma once

#include "rankops/core/grad.hpp"
#include "rankops/cpu/detail/tables/sort.hpp"
#include "rankops/cpu/detail/tensors/copy.hpp"
#include "rankops/cpu/detail/tensors/indices.hpp"

namespace rankops::detail::inline RANKOPS_ISA {

/// The id at each position in `used` adds its addend to its row of the table.
template <class S>
struct TableGradient {
  const Index* ids = nullptr;
  Index id_count = 0;
  Range used{};
  IdRules rules{};
  Index columns = 0;
  Addends<S> addends{};
};

/// Sorts the ids, and returns the job that sums each touched row's addends, less its target.
template <class S>
PoolRows<S> sum_by_row(Workspace& work, const TableGradient<S>& gradient) {
  IdSort sort(work, gradient.id_count, gradient.rules);
  const SortedIds sorted = sort(gradient.ids, gradient.used);
  const Index kept = sorted.starts[sorted.count];
  const auto in_sorted_order = [&]<class T>(const T* values) -> const T* {
    T* const ordered = work.take<T>(gradient.id_count);
    work.for_ranges(kept, 4 * static_cast<Cycles>(kept), [&](Range range) {
      for (Index k = range.begin; k < range.end; ++k) ordered[k] = values[sorted.positions[k]];
    });
    return ordered;
  };
  const auto& [sources, row_at, weights] = gradient.addends;
  return {.end = sorted.count,
          .columns = gradient.columns,
          .source = sources,
          .ids = row_at != nullptr ? in_sorted_order(row_at) : sorted.positions,
          .rules = {.rows = max_index},
          .weights = weights != nullptr ? in_sorted_order(weights) : nullptr,
          .starts = sorted.starts,
          .target_rows = sorted.rows};
}

/// Runs a job's segments [0, end) in parallel.
template <class S>
void pool_rows(Workspace& work, const PoolRows<S>& job) {
  if (job.columns == 0) return;
  for_segments(work, job.starts, job.end, job.columns * bytes_of<S>, [&](Range segments) {
    PoolRows<S> part = job;
    part.begin = segments.begin;
    part.end = segments.end;
    run_kernel(part);
  });
}

/// Needs no sort: each worker reads all ids, and adds those whose rows hash to it.
template <class T>
void scatter_add(Workspace& work, const TableGradient<T>& gradient, Matrix<T> table) {
  const int workers =
      work.workers_for(2 * cycles_to_move(gradient.used.size(), gradient.columns * bytes_of<T>));
  work.for_each(workers, workers, [&](Index owner, int /*worker*/) {
    const IdRules rules = gradient.rules;
    const auto owner_of = [workers](Index row) {
      // 16 rows at a time, so that few cache lines have two owners.
      const std::uint32_t hash = static_cast<std::uint32_t>(row >> 4) * 0x9E3779B9U;
      return (Index{hash} * workers) >> 32;
    };
    in_index_blocks(gradient.used, [&, ids = gradient.ids](Range block) {
      Index rows[index_block];
      Index positions[index_block];
      Index count = 0;
      for (Index at = block.begin; at < block.end; ++at) {
        const Index row = rules.row_of(ids[at]);
        rows[count] = row;
        positions[count] = at;
        count += static_cast<Index>(row >= 0) &
                 static_cast<Index>(workers == 1 || owner_of(row) == owner);
      }
      run_kernel(ScatterAdd<T>{count, gradient.columns, rows, positions, gradient.addends, table});
    });
  });
}

template <class T>
void write_dense_gradient(Workspace& work, const TableGradient<Stored<T>>& gradient,
                          const Grad<T>& grad_table) {
  const View<T>& table = grad_table.view();
  if (table.size() == 0) return;
  if constexpr (HalfElement<T>) {  // a row's sum has to be complete before it is rounded
    PoolRows<Stored<T>> sums = sum_by_row(work, gradient);
    sums.target = matrix_of(table);
    sums.accumulate = grad_table.accumulates();
    if (!grad_table.accumulates()) zero_view(work, table);
    pool_rows(work, sums);
  } else {
    if (!grad_table.accumulates()) zero_view(work, table);
    scatter_add(work, gradient, matrix_of(table));
  }
}

/// Writes the `rows`, `grad_rows` and `count` of `args`, and returns the count.
template <class S, class Args>
Index write_sparse_gradient(Workspace& work, const TableGradient<S>& gradient, const Args& args) {
  PoolRows<S> sums = sum_by_row(work, gradient);
  const Index count = sums.end;
  const Index* const touched = std::exchange(sums.target_rows, nullptr);
  sums.target = matrix_of(args.grad_rows);
  pool_rows(work, sums);
  work.for_ranges(args.rows.size(), static_cast<Cycles>(args.rows.size()), [&](Range range) {
    Index* const rows = args.rows.data();
    const Index stride = args.rows.stride(0);
    for (Index at = range.begin; at < range.end; ++at) {
      rows[at * stride] = at < count ? touched[at] : -1;
    }
  });
  if (args.count.present()) *args.count.data() = count;
  return count;
}

}  // namespace rankops::detail::inline RANKOPS_ISA
