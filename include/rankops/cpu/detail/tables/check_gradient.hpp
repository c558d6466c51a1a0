// Finds a gradient that would ruin its row, before an update changes anything.
#pragma once

#include <optional>

#include "rankops/cpu/detail/tables/sum_groups.hpp"
#include "rankops/ops/gradient_rules.hpp"

namespace rankops::detail {

template <class S>
Computed<S> largest_magnitude(Matrix<const S> rows, Index count, Index columns) {
  Computed<S> largest = 0;
  run_kernel(LargestMagnitude<S>{rows, count, columns, &largest});
  return largest;
}

/// Whether all of `count` rows are safe with any weight up to `largest_weight`. This is the whole
/// check of a healthy gradient: one vectorised pass, with no regard for who reads what.
template <class S>
bool all_safe(Workspace& work, Matrix<const S> rows, Index count, Index columns,
              Computed<S> largest_weight = 1) {
  const Cycles cost = cycles_to_move(count, columns * bytes_of<S>) / 2;
  return columns == 0 || !any_range(work, count, cost, [&](Range part) {
           const auto largest = largest_magnitude(rows.from(part.begin, 0), part.size(), columns);
           return !is_safe_gradient(largest, largest_weight);
         });
}

/// The first element of one row that is not safe with this weight.
template <class S>
std::optional<BadGradient<Computed<S>>> first_unsafe(Matrix<const S> rows, Index row, Index columns,
                                                     Computed<S> weight = 1,
                                                     Index weight_position = 0) {
  if (columns == 0 || is_safe_gradient(largest_magnitude(rows.from(row, 0), 1, columns), weight)) {
    return {};
  }
  for (Index column = 0;; ++column) {
    const Computed<S> value = Scalar<Computed<S>>::load(rows.at(row, column));
    if (!is_safe_gradient(value, weight)) {
      return {{value, row * columns + column, weight, weight_position}};
    }
  }
}

/// Throws a `ValueError` for the first element of a gradient of any shape that is not safe.
template <RealElement T>
void check_whole_gradient(Cpu& cpu, const char* op, const char* name,
                          const View<const T>& gradient) {
  Workspace work(cpu);
  const auto rows = matrix_of(staged_input<T>(work, gradient, Need::even_rows));
  const Index count = row_count(gradient.shape());
  const Index columns = last_extent(layout_of(gradient));
  if (all_safe(work, rows, count, columns)) return;
  for (Index row = 0; row < count; ++row) {
    if (const auto bad = first_unsafe(rows, row, columns)) bad->refuse(op, name);
  }
}

/// Throws a `ValueError` for the first id that has a row, and would add a gradient to it that is
/// not safe. `name` is that of the gradient's tensor, and `weights` are the caller's, or null.
template <class S>
void check_gradient(Workspace& work, const char* op, const char* name,
                    const TableGradient<S>& gradient, const Computed<S>* weights = nullptr) {
  using Real = Computed<S>;
  const ResolvedIds& ids = gradient.ids;
  const Index* const row_at = gradient.terms.row_at;
  const Real largest_weight =
      weights == nullptr ? 1
                         : largest_magnitude<Real>({weights + ids.used.begin}, 1, ids.used.size());
  if (all_safe(work, gradient.terms.rows, gradient.term_rows, gradient.columns, largest_weight)) {
    return;
  }
  for (Index at = ids.used.begin; at < ids.used.end; ++at) {
    if (!ids.rules.holds(ids.values[at])) continue;
    const auto bad = first_unsafe(gradient.terms.rows, row_at != nullptr ? row_at[at] : at,
                                  gradient.columns, weights != nullptr ? weights[at] : 1, at);
    if (bad) bad->refuse(op, name);
  }
}

}  // namespace rankops::detail
