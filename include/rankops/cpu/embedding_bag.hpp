// embedding_bag on the CPU. No direction builds a row for each id.
#pragma once

#include "rankops/cpu/detail/tables/gradient_sinks.hpp"
#include "rankops/cpu/detail/tables/pool_bags.hpp"
#include "rankops/cpu/detail/tensors/staging.hpp"
#include "rankops/ops/embedding_bag.hpp"

namespace rankops {

namespace detail {

/// A weight's gradient is its id's row times its bag's row of grad_output.
template <class Sum, class T>
void differentiate_weights(Workspace& work, const Bags<Sum>& bags, const View<const T>& table,
                           const TableGradient<Stored<T>>& gradient, const View<Sum>& result) {
  zero_view(work, result);
  if (table.size() == 0) return;
  const Range used = bags.ids.used;
  const Cycles cost = 2 * cycles_to_move(used.size(), gradient.columns * bytes_of<T>);
  work.for_ranges(used.size(), cost, [&](Range range) {
    run_kernel(DotRows<Stored<T>>{.begin = used.begin + range.begin,
                                  .end = used.begin + range.end,
                                  .columns = gradient.columns,
                                  .table = matrix_of(table),
                                  .ids = bags.ids.values,
                                  .rules = bags.ids.rules,
                                  .others = gradient.terms.rows,
                                  .other_rows = gradient.terms.row_at,
                                  .dots = result.data()});
  });
  if (bags.mean) {
    bags.for_each(work, [&](Index bag, Range own) {
      const Sum divisor = bags.divisor(bag);
      for (Index at = own.begin; at < own.end; ++at) result.data()[at] /= divisor;
    });
  }
}

/// Both backward forms, but for how write_table(work, gradient) stores the table's gradient.
template <class T, class Args, class WriteTable>
void differentiate_bags(Cpu& cpu, const char* op, const Args& args, const WriteTable& write_table) {
  using Sum = SumType<T>;
  const BagRules rules = check(args, cpu.strict());
  Workspace work(cpu);
  const Bags<Sum> bags = resolve_bags<Sum>(work, op, args, rules);
  const TableGradient<Stored<T>> gradient = bag_gradient(work, bags, args.grad_output);
  const StagedOutput<Sum, T> grad_weights(work, args.grad_weights, Need::row_major,
                                          Writer::overwrites);
  write_table(work, gradient);
  if (!grad_weights.present()) return;
  differentiate_weights(work, bags, args.table, gradient, grad_weights.view());
  grad_weights.commit();
}

}  // namespace detail

/// The weighted sum or mean of each bag's rows. An empty bag is zero.
///
/// It throws what `c_embedding_forward` throws, and has then written nothing. It is also an
/// `IndexError` if a feature is bad, or if the offsets do not rise from 0 to the number of ids.
template <RealElement T = float, detail::SameOrSumOf<T> U = T>
void embedding_bag_forward(Cpu& cpu, const EmbeddingBagForwardArgs<T, Host, U>& args) {
  using namespace detail;
  const BagRules rules = check(args, cpu.strict());
  Workspace work(cpu);
  const auto bags = resolve_bags<SumType<T>>(work, "embedding_bag_forward", args, rules);
  const StagedOutput<U, U> output(work, args.output, Need::even_rows);
  pool_bags(work, RowsOfIds<Stored<T>>{matrix_of(args.table), bags.ids}, bags,
            args.table.shape()[1], matrix_of(output.view()));
  output.commit();
}

/// The gradients of the table and of the weights.
/// It throws what the forward pass throws, and a `ShapeError` for `grad_weights` without `table`.
template <RealElement T = float>
void embedding_bag_backward(Cpu& cpu, const EmbeddingBagBackwardArgs<T, Host>& args) {
  detail::differentiate_bags<T>(cpu, "embedding_bag_backward", args,
                                [&](detail::Workspace& work, const auto& gradient) {
                                  detail::write_dense_gradient(work, gradient, args.grad_table);
                                });
}

/// The same, with the table's gradient for the touched rows alone. Returns how many there are.
/// It also throws a `ShapeError` with neither `table` nor `table_rows`, or if `rows` has fewer
/// entries than both the ids and the table.
template <RealElement T = float>
Index embedding_bag_backward_sparse(Cpu& cpu, const EmbeddingBagBackwardSparseArgs<T, Host>& args) {
  Index count = 0;
  detail::differentiate_bags<T>(cpu, "embedding_bag_backward_sparse", args,
                                [&](detail::Workspace& work, const auto& gradient) {
                                  count = detail::write_sparse_gradient<T>(
                                      work, gradient, {args.rows, args.grad_rows, args.count});
                                });
  return count;
}

}  // namespace rankops
