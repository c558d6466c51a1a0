// SGD, Adagrad and row-wise Adagrad from a sparse gradient, on the CPU.
#pragma once

#include "rankops/cpu/detail/tables/sort.hpp"
#include "rankops/cpu/detail/tensors/copy.hpp"
#include "rankops/cpu/detail/tensors/indices.hpp"
#include "rankops/ops/sparse_update.hpp"

namespace rankops {

namespace detail::inline RANKOPS_ISA {

/// How many rows there are if they ascend and only −1 follows, as a sparse backward pass leaves
/// them; else −1.
inline Index ascending_count(const Index* rows, Index count) {
  while (count > 0 && rows[count - 1] < 0) --count;
  for (Index at = 0, previous = -1; at < count; previous = rows[at++]) {
    if (rows[at] <= previous) return -1;
  }
  return count;
}

template <class T, class Args>
void update_table(Cpu& cpu, const char* op, const Args& args, Optimizer optimizer,
                  Matrix<SumType<T>> accumulator = {}, double epsilon = 0) {
  const auto update = row_update(args);
  check<decltype(update.optimizer)>(update.args, update.names);
  step_settings(update.names, update.args, update.optimizer);
  Workspace work(cpu);
  const Index table_rows = args.table.shape()[0];
  const Index capacity = args.rows.size();
  const Index* const rows = read_indices(work, args.rows);
  const Index bad = first_outside(work, rows, capacity, -1, table_rows - 1);
  if (bad >= 0) refuse_row(op, value_at(args.rows, bad), bad, table_rows);
  if (args.table.size() == 0) return;

  // Rows in order need no sort. It still takes its scratch, for a later call whose rows are not.
  const Index ascending = ascending_count(rows, capacity);
  IdSort sort(work, capacity, {.rows = table_rows});
  const SortedIds sorted =
      ascending >= 0 ? SortedIds{.count = ascending, .rows = rows} : sort(rows, {0, capacity});
  const Index columns = args.table.shape()[1];
  const Cycles cost = 4 * cycles_to_move(sorted.count, columns * bytes_of<T>);
  work.for_ranges(sorted.count, cost, [&](Range range) {
    run_kernel(UpdateRows<Stored<T>>{.begin = range.begin,
                                     .end = range.end,
                                     .columns = columns,
                                     .optimizer = optimizer,
                                     .rows = sorted.rows,
                                     .starts = sorted.starts,
                                     .positions = sorted.positions,
                                     .gradients = matrix_of(args.grad_rows),
                                     .table = matrix_of(args.table),
                                     .accumulator = accumulator,
                                     .learning_rate = static_cast<SumType<T>>(args.learning_rate),
                                     .epsilon = static_cast<SumType<T>>(epsilon)});
  });
}

}  // namespace detail::inline RANKOPS_ISA

inline namespace RANKOPS_ISA {

/// table[row] −= learning_rate · g
template <RealElement T = float>
void sgd_update(Cpu& cpu, const SgdUpdateArgs<T, Host>& args) {
  detail::update_table<T>(cpu, "sgd_update", args, detail::Optimizer::sgd);
}

/// accumulator[row] += g²; table[row] −= learning_rate · g / (√accumulator[row] + epsilon)
template <RealElement T = float>
void adagrad_update(Cpu& cpu, const AdagradUpdateArgs<T, Host>& args) {
  detail::update_table<T>(cpu, "adagrad_update", args, detail::Optimizer::adagrad,
                          detail::matrix_of(args.accumulator), args.epsilon);
}

/// accumulator[row] += mean(g²); table[row] −= learning_rate · g / (√accumulator[row] + epsilon)
template <RealElement T = float>
void rowwise_adagrad_update(Cpu& cpu, const RowwiseAdagradUpdateArgs<T, Host>& args) {
  detail::update_table<T>(cpu, "rowwise_adagrad_update", args, detail::Optimizer::rowwise_adagrad,
                          {args.accumulator.data(), args.accumulator.stride(0)}, args.epsilon);
}

}  // namespace RANKOPS_ISA
}  // namespace rankops
