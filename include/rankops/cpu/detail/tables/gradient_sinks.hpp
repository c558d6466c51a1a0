// The sinks that store a table's gradient: dense, or for the touched rows alone.
#pragma once

#include "rankops/core/grad.hpp"
#include "rankops/cpu/detail/tables/sum_groups.hpp"

namespace rankops::detail::inline RANKOPS_ISA {

template <class T>
struct DenseGradient {
  static constexpr Index write_cost = 1;
  const Grad<T>& grad_table;

  void begin(Workspace& work, const RowGroups& /*groups*/) const {
    if (!grad_table.accumulates()) zero_view(work, grad_table.view());
  }

  void take(const GroupedTerms<Stored<T>>& grouped, Range part, int /*worker*/) const {
    PoolRows<Stored<T>> sums = grouped.sums(part, matrix_of(grad_table.view()));
    sums.target_rows = grouped.groups.rows + part.begin;
    sums.accumulate = grad_table.accumulates();
    run_kernel(sums);
  }
};

template <class T>
struct SparseGradient {
  static constexpr Index write_cost = 1;
  const View<Index>& rows;
  const View<T>& grad_rows;
  const View<Index>& count;

  void begin(Workspace& work, const RowGroups& groups) const {
    work.for_ranges(rows.size(), static_cast<Cycles>(rows.size()), [&](Range range) {
      const RowGroups touched = groups;
      Index* const listed = rows.data();
      const Index stride = rows.stride(0);
      for (Index at = range.begin; at < range.end; ++at) {
        listed[at * stride] = at < touched.count ? touched.rows[at] : -1;
      }
    });
    if (count.present()) *count.data() = groups.count;
  }

  void take(const GroupedTerms<Stored<T>>& grouped, Range part, int /*worker*/) const {
    run_kernel(grouped.sums(part, matrix_of(grad_rows).from(part.begin, 0)));
  }
};

/// Groups without a sort: each worker reads all ids, and adds those whose rows hash to it.
template <class T>
void scatter_add(Workspace& work, const TableGradient<T>& gradient, Matrix<T> table) {
  const Range used = gradient.ids.used;
  const int workers =
      work.workers_for(2 * cycles_to_move(used.size(), gradient.columns * bytes_of<T>));
  work.for_each(workers, workers, [&](Index owner, int /*worker*/) {
    const IdRules rules = gradient.ids.rules;
    const auto owner_of = [workers](Index row) {
      // 16 rows at a time, so that few cache lines have two owners.
      const std::uint32_t hash = static_cast<std::uint32_t>(row >> 4) * golden_ratio;
      return (Index{hash} * workers) >> 32;
    };
    in_index_blocks(used, [&, ids = gradient.ids.values](Range block) {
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
      run_kernel(ScatterAdd<T>{count, gradient.columns, rows, positions, gradient.terms, table});
    });
  });
}

/// A float or double gradient can hold its own partial sums, and so needs no groups.
template <class T>
void write_dense_gradient(Workspace& work, const TableGradient<Stored<T>>& gradient,
                          const Grad<T>& grad_table) {
  if (grad_table.view().size() == 0) return;
  const DenseGradient<T> sink{grad_table};
  if constexpr (HalfElement<T>) {
    sum_groups(work, group_terms(work, gradient), sink);
  } else {
    sink.begin(work, {});
    scatter_add(work, gradient, matrix_of(grad_table.view()));
  }
}

/// Returns how many rows are touched.
template <class T>
Index write_sparse_gradient(Workspace& work, const TableGradient<Stored<T>>& gradient,
                            const SparseGradient<T>& sink) {
  const GroupedTerms<Stored<T>> grouped = group_terms(work, gradient);
  sum_groups(work, grouped, sink);
  return grouped.groups.count;
}

}  // namespace rankops::detail
