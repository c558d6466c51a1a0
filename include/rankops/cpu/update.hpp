// Optimiser steps on the CPU. A refused call changes neither the table nor the state.
#pragma once

#include "rankops/cpu/detail/tables/check_gradient.hpp"
#include "rankops/cpu/detail/tables/optimizer_step.hpp"
#include "rankops/ops/update.hpp"

namespace rankops {

namespace detail {

/// The settings of this very step, with those of the call's `schedule`.
template <class Args, class Optimizer>
auto current_settings(const char* op, const Args& args, const Optimizer& optimizer) {
  auto settings = step_settings(op, args, optimizer);
  if (!args.schedule.present()) return settings;
  const double* const values = args.schedule.data();
  settings = settings.scheduled(values[0], values[args.schedule.stride(0)]);
  if (settings.is_bad()) settings.refuse(op);
  return settings;
}

/// Steps the `table` and `state` of `args`, with groups that were made from `terms` terms.
template <class Args, class Optimizer, class Real, class U>
void step_table(Workspace& work, const Args& args, Index start_index,
                const StepSettings<Optimizer, Real>& settings, const GroupedTerms<U>& grouped,
                Index terms) {
  using T = typename decltype(args.table)::element_type;
  if (args.table.size() == 0) return;
  const OptimizerStep<Optimizer, Stored<T>, TensorRows<T>> sink(
      work, settings, {args.table, args.state, start_index}, terms, grouped.columns);
  sum_groups(work, grouped, sink);
}

}  // namespace detail

/// One step on the rows that a sparse gradient names. The cost does not depend on the table's size,
/// and rows that ascend need no sort. An entry of `rows` outside [−1, V) is an `IndexError`, a
/// wrong shape or setting a `ShapeError`, and a gradient that is NaN or huge a `ValueError`.
template <RealElement T = float, detail::SameOrSumOf<T> U = T, detail::KnownOptimizer Optimizer>
void update_rows(Cpu& cpu, const UpdateRowsArgs<T, Host, U>& args, const Optimizer& optimizer) {
  using namespace detail;
  constexpr const char* op = "update_rows";
  const IdRules rules = check<Optimizer>(args);
  const auto settings = current_settings(op, args, optimizer);
  Workspace work(cpu);
  const Index count = args.rows.size();
  const Index* const rows = read_indices(work, args.rows);
  const Index bad = first_outside(work, rows, count, no_row, rules.rows - 1);
  if (bad >= 0) refuse_row(op, value_at(args.rows, bad), bad, rules.rows);

  Index listed = count;
  while (listed > 0 && rows[listed - 1] == no_row) --listed;
  const TableGradient<Stored<U>> gradient{.ids = {rows, count, {0, listed}, rules},
                                          .terms = {.rows = matrix_of(args.grad_rows)},
                                          .term_rows = listed,
                                          .columns = args.table.shape()[1]};
  if (cpu.strict()) check_gradient(work, op, "grad_rows", gradient);
  const GroupedTerms<Stored<U>> grouped{.groups = group_listed_rows(work, gradient.ids),
                                        .terms = gradient.terms.rows,
                                        .columns = gradient.columns};
  step_table(work, args, args.start_index, settings, grouped, count);
}

/// One step on every row of a tensor of any shape, such as a dense layer's weights. A wrong shape
/// or setting is a `ShapeError`, and a gradient that is NaN or huge a `ValueError`.
template <RealElement T = float, detail::SameOrSumOf<T> U = T, detail::KnownOptimizer Optimizer>
void update_dense(Cpu& cpu, const UpdateDenseArgs<T, Host, U>& args, const Optimizer& optimizer) {
  using namespace detail;
  constexpr const char* op = "update_dense";
  check<Optimizer>(args);
  const auto settings = current_settings(op, args, optimizer);
  Workspace work(cpu);
  const Index rows = row_count(args.table.shape());
  const GroupedTerms<Stored<U>> grouped{
      .groups = {.count = rows},
      .terms = matrix_of(staged_input<U>(work, args.grad, Need::even_rows)),
      .columns = last_extent(layout_of(args.table))};
  if (cpu.strict() && !all_safe(work, grouped.terms, rows, grouped.columns)) {
    for (Index row = 0; row < rows; ++row) {
      if (const auto bad = first_unsafe(grouped.terms, row, grouped.columns))
        bad->refuse(op, "grad");
    }
  }
  step_table(work, args, 0, settings, grouped, rows);
}

/// One step on the rows of these ids. In float and double it gives the bits of
/// `c_embedding_backward_sparse` and `update_rows`. A bad id is an `IndexError`, a wrong shape or
/// setting a `ShapeError`, and a gradient that is NaN or huge a `ValueError`.
template <RealElement T = float, detail::SameOrSumOf<T> U = T, detail::KnownOptimizer Optimizer>
void c_embedding_update(Cpu& cpu, const CEmbeddingUpdateArgs<T, Host, U>& args,
                        const Optimizer& optimizer) {
  using namespace detail;
  constexpr const char* op = "c_embedding_update";
  const IdRules rules = check<Optimizer>(args, cpu.strict());
  const auto settings = current_settings(op, args, optimizer);
  Workspace work(cpu);
  const ResolvedIds ids = resolve_ids(work, op, args.ids, rules);
  const auto gradient = lookup_gradient(work, ids, args.grad_output);
  if (cpu.strict()) check_gradient(work, op, "grad_output", gradient);
  step_table(work, args, args.start_index, settings, group_terms(work, gradient), ids.count);
}

/// One step on the rows of these bags. In float and double it gives the bits of
/// `embedding_bag_backward_sparse` and `update_rows`. A bad id, offset or feature is an
/// `IndexError`, a wrong shape or setting a `ShapeError`, and a gradient that is NaN or huge, alone
/// or times its weight, a `ValueError`.
template <RealElement T = float, detail::SameOrSumOf<T> U = T, detail::KnownOptimizer Optimizer>
void embedding_bag_update(Cpu& cpu, const EmbeddingBagUpdateArgs<T, Host, U>& args,
                          const Optimizer& optimizer) {
  using namespace detail;
  constexpr const char* op = "embedding_bag_update";
  const BagRules rules = check<Optimizer>(args, cpu.strict());
  const auto settings = current_settings(op, args, optimizer);
  Workspace work(cpu);
  const auto bags = resolve_bags<SumType<T>>(work, op, args, rules);
  const auto gradient = bag_gradient(work, bags, args.grad_output);
  if (cpu.strict()) check_gradient(work, op, "grad_output", gradient, bags.weights);
  step_table(work, args, args.start_index, settings, group_terms(work, gradient), bags.ids.count);
}

}  // namespace rankops
