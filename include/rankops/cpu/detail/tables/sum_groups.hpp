// The third stage: sums each group's terms, and hands the sums to a sink.
//
// One task adds a group's terms, in the order of their ids, so threads do not change bits.
#pragma once

#include "rankops/cpu/detail/tables/row_groups.hpp"
#include "rankops/cpu/detail/tensors/copy.hpp"

namespace rankops::detail {

/// What a backward pass adds to a table: each resolved id adds its term to its row.
template <class S>
struct TableGradient {
  ResolvedIds ids{};
  Terms<S> terms{};
  Index term_rows = 0;
  Index columns = 0;
};

/// Each id adds its own row of grad_output.
template <class U>
TableGradient<Stored<U>> lookup_gradient(Workspace& work, const ResolvedIds& ids,
                                         const View<const U>& grad_output) {
  return {.ids = ids,
          .terms = {.rows = matrix_of(staged_input<U>(work, grad_output, Need::even_rows))},
          .term_rows = ids.count,
          .columns = grad_output.shape().back()};
}

/// Each id adds its bag's row of grad_output, times its weight and the bag's scale.
template <class U>
TableGradient<Stored<U>> bag_gradient(Workspace& work, const Bags<SumType<U>>& bags,
                                      const View<const U>& grad_output) {
  using Sum = SumType<U>;
  Index* const bag_at = work.take<Index>(bags.ids.count);
  Sum* const scaled = bags.mean ? work.take<Sum>(bags.ids.count) : nullptr;
  bags.for_each(work, [&bags, bag_at, scaled](Index bag, Range own) {
    for (Index at = own.begin; at < own.end; ++at) bag_at[at] = bag;
    if (scaled == nullptr) return;
    const Sum divisor = bags.divisor(bag);
    for (Index at = own.begin; at < own.end; ++at) {
      scaled[at] = (bags.weights != nullptr ? bags.weights[at] : 1) / divisor;
    }
  });
  return {.ids = bags.ids,
          .terms = {.rows = matrix_of(staged_input<U>(work, grad_output, Need::even_rows)),
                    .row_at = bag_at,
                    .weights = bags.mean ? scaled : bags.weights},
          .term_rows = bags.runs.count,
          .columns = grad_output.shape().back()};
}

/// Groups whose members are rows of `terms`, each with its entry of `weights`.
template <class S>
struct GroupedTerms {
  RowGroups groups{};
  Matrix<const S> terms{};
  const Computed<S>* weights = nullptr;
  Index columns = 0;

  /// The job that writes the sum of group part.begin + i to target[i], rounded once. It needs
  /// `groups.starts`.
  PoolRows<S> sums(Range part, Matrix<S> target) const {
    return {.segments = part.size(),
            .columns = columns,
            .source = {.table = terms,
                       .ids = groups.members,
                       .rules = {.rows = max_index},
                       .all_held = true,
                       .known = groups.starts[part.end]},
            .weights = weights,
            .starts = groups.starts + part.begin,
            .target = target};
  }
};

/// Unweighted terms go through the sort as their rows' numbers. Weighted ones go as positions, at
/// which both are then looked up.
template <class S>
GroupedTerms<S> group_terms(Workspace& work, const TableGradient<S>& gradient) {
  const auto& [terms, row_at, weights] = gradient.terms;
  if (weights == nullptr) {
    return {group_rows(work, gradient.ids, row_at, gradient.term_rows), terms, nullptr,
            gradient.columns};
  }
  RowGroups groups = group_rows(work, gradient.ids);
  const Index kept = groups.starts[groups.count];
  const auto in_sorted_order = [&, positions = groups.members]<class T>(const T* values) {
    T* const ordered = work.take<T>(gradient.ids.count);
    work.for_ranges(kept, 4 * static_cast<Cycles>(kept), [&](Range range) {
      for (Index k = range.begin; k < range.end; ++k) ordered[k] = values[positions[k]];
    });
    return ordered;
  };
  if (row_at != nullptr) groups.members = in_sorted_order(row_at);
  return {groups, terms, in_sorted_order(weights), gradient.columns};
}

/// Where sums go. `begin` comes first, once all scratch is taken. Then `take` gets each range of
/// groups, in parallel, and asks for their sums in the place where it wants them. `write_cost` is
/// what it spends on a group, in rows read.
template <class Sink, class S>
concept SinkOf = requires(const Sink& sink, Workspace& work, const GroupedTerms<S>& grouped) {
  sink.begin(work, grouped.groups);
  sink.take(grouped, Range{}, /*worker=*/0);
  { Sink::write_cost } -> std::convertible_to<Index>;
};

template <class S, SinkOf<S> Sink>
void sum_groups(Workspace& work, const GroupedTerms<S>& grouped, const Sink& sink) {
  const RowGroups& groups = grouped.groups;
  sink.begin(work, groups);
  if (grouped.columns == 0) return;
  for_runs_of_rows(work, {groups.starts, groups.count}, grouped.columns * bytes_of<S>,
                   Sink::write_cost,
                   [&](Range part, int worker) { sink.take(grouped, part, worker); });
}

}  // namespace rankops::detail
