// The sinks that store a table's gradient: dense, or for the touched rows alone.
#pragma once

#include "rankops/core/grad.hpp"
#include "rankops/cpu/detail/tables/lookup.hpp"
#include "rankops/cpu/detail/tables/sum_groups.hpp"

namespace rankops::detail {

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

/// The rows that hash to one of several owners: 16 at a time, so that few cache lines have two.
class OwnedRows {
 public:
  OwnedRows(Index owner, Index owners)
      : first_(static_cast<std::uint32_t>(hashes * owner / owners)),
        last_(static_cast<std::uint32_t>(hashes * (owner + 1) / owners - 1)) {}

  bool has(Index row) const {
    return static_cast<std::uint32_t>(to_size(row) / 16) * golden_ratio - first_ <= last_ - first_;
  }

 private:
  static constexpr Index hashes = Index{1} << 32U;
  std::uint32_t first_;
  std::uint32_t last_;
};

/// Adds the terms of one owner's rows, in the order of their ids.
template <class T>
void scatter_owned(const TableGradient<T>& gradient, Matrix<T> table, const OwnedRows owned) {
  const auto [ids, id_count, used, rules] = gradient.ids;
  Index rows[rows_ahead + index_block];
  Index positions[rows_ahead + index_block];
  Index waiting = 0;
  for (Index first = used.begin; first < used.end; first += index_block) {
    const Index end = lesser(first + index_block, used.end);
    Index known = waiting;
    for (Index at = first; at < end; ++at) {
      const auto row = static_cast<Index>(to_size(ids[at]) - to_size(rules.start));
      rows[known] = row;
      positions[known] = at;
      known += static_cast<Index>(is_below(row, rules.rows)) & static_cast<Index>(owned.has(row));
    }
    // The last few wait for the next block, so that they too are prefetched in time.
    waiting = end < used.end ? lesser(known, rows_ahead) : 0;
    const Index count = known - waiting;
    run_kernel(
        ScatterAdd<T>{count, known, gradient.columns, rows, positions, gradient.terms, table});
    for (Index at = 0; at < waiting; ++at) {
      rows[at] = rows[count + at];
      positions[at] = positions[count + at];
    }
  }
}

/// Adds all terms on one thread. If each id is its row, none has to be picked out.
template <class T>
void scatter_alone(const TableGradient<T>& gradient, Matrix<T> table) {
  const Range used = gradient.ids.used;
  if (gradient.ids.rules.start != 0 || !holds_all(gradient.ids.rules, gradient.ids.values, used)) {
    return scatter_owned(gradient, table, OwnedRows(0, 1));
  }
  in_index_blocks(used, [&](Range block) {
    Terms<T> terms = gradient.terms;
    if (terms.weights != nullptr) terms.weights += block.begin;
    if (terms.row_at != nullptr) {
      terms.row_at += block.begin;
    } else {
      terms.rows = terms.rows.from(block.begin, 0);
    }
    run_kernel(ScatterAdd<T>{block.size(), used.end - block.begin, gradient.columns,
                             gradient.ids.values + block.begin, counting.values, terms, table});
  });
}

/// Groups without a sort: each worker reads all ids, and adds those whose rows it owns. Adding the
/// narrowest rows costs less than picking them out, so one worker does it all.
template <class T>
void scatter_add(Workspace& work, const TableGradient<T>& gradient, Matrix<T> table) {
  const Cycles cost = 2 * cycles_to_move(gradient.ids.used.size(), gradient.columns * bytes_of<T>);
  const int workers = gradient.columns < fewest_masked ? 1 : work.workers_for(cost);
  if (workers == 1) return scatter_alone(gradient, table);
  work.for_each(workers, workers, [&](Index owner, int /*worker*/) {
    scatter_owned(gradient, table, OwnedRows(owner, workers));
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
