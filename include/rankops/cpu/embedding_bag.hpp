// embedding_bag on the CPU. No direction builds a row for each id.
#pragma once

#include "rankops/cpu/detail/tables/table_gradient.hpp"
#include "rankops/cpu/detail/tensors/staging.hpp"
#include "rankops/ops/embedding_bag.hpp"

namespace rankops {

namespace detail::inline RANKOPS_ISA {

/// A call's ids, offsets and weights, checked and adjacent.
template <class Sum>
struct Bags {
  const Index* ids = nullptr;
  Index id_count = 0;
  IdRules rules{};
  const Index* offsets = nullptr;
  Index count = 0;
  const Sum* weights = nullptr;
  bool mean = false;

  Range used() const { return {offsets[0], offsets[count]}; }
  Sum length(Index bag) const { return static_cast<Sum>(offsets[bag + 1] - offsets[bag]); }

  /// Calls visit(bag, position) for each id of a bag, in parallel.
  template <std::invocable<Index, Index> Visit>
  void for_ids(Workspace& work, const Visit& visit) const {
    for_segments(work, offsets, count, 0, [&](Range bags) {
      for (Index bag = bags.begin; bag < bags.end; ++bag) {
        for (Index at = offsets[bag], end = offsets[bag + 1]; at < end; ++at) visit(bag, at);
      }
    });
  }
};

template <class Sum, class Args>
Bags<Sum> checked_bags(Workspace& work, const char* op, const Args& args, const IdRules& rules) {
  const Index id_count = args.ids.size();
  const Index* const ids = checked_ids(work, op, args.ids, rules);
  const Index* const offsets = read_indices(work, args.offsets);
  const Index count = args.offsets.size() - 1;
  bool faulty = false;
  run_kernel(AnyBadStep{count, offsets, id_count, false, &faulty});
  faulty |= offsets[count] > id_count;
  for (Index at = 0, previous = 0; faulty && at <= count; previous = offsets[at++]) {
    if (offsets[at] < previous || offsets[at] > id_count) {
      refuse_bag_offset(op, at, previous, value_at(args.offsets, at), id_count);
    }
  }
  return {.ids = ids,
          .id_count = id_count,
          .rules = rules,
          .offsets = offsets,
          .count = count,
          .weights = staged_input<Sum>(work, args.weights, Need::row_major).data(),
          .mean = args.pooling == Pooling::mean};
}

/// Each id adds its bag's row of grad_output, times its weight and the bag's scale.
template <class Sum, class T>
TableGradient<Stored<T>> bag_gradient(Workspace& work, const Bags<Sum>& bags,
                                      const View<const T>& grad_output) {
  Index* const bag_at = work.take<Index>(bags.id_count);
  Sum* const scaled = bags.mean ? work.take<Sum>(bags.id_count) : nullptr;
  bags.for_ids(work, [&bags, bag_at, scaled](Index bag, Index at) {
    bag_at[at] = bag;
    if (scaled == nullptr) return;
    scaled[at] = (bags.weights != nullptr ? bags.weights[at] : 1) / bags.length(bag);
  });
  return {.ids = bags.ids,
          .id_count = bags.id_count,
          .used = bags.used(),
          .rules = bags.rules,
          .columns = grad_output.shape().back(),
          .addends = {.rows = matrix_of(staged_input<T>(work, grad_output, Need::even_rows)),
                      .row_at = bag_at,
                      .weights = bags.mean ? scaled : bags.weights}};
}

/// A weight's gradient is its id's row times its bag's row of grad_output.
template <class Sum, class T>
void differentiate_weights(Workspace& work, const Bags<Sum>& bags, const View<const T>& table,
                           const TableGradient<Stored<T>>& gradient, const View<Sum>& result) {
  zero_view(work, result);
  if (table.size() == 0) return;
  const Range used = bags.used();
  const Cycles cost = 2 * cycles_to_move(used.size(), gradient.columns * bytes_of<T>);
  work.for_ranges(used.size(), cost, [&](Range range) {
    run_kernel(DotRows<Stored<T>>{.begin = used.begin + range.begin,
                                  .end = used.begin + range.end,
                                  .columns = gradient.columns,
                                  .table = matrix_of(table),
                                  .ids = bags.ids,
                                  .rules = bags.rules,
                                  .others = gradient.addends.rows,
                                  .other_rows = gradient.addends.row_at,
                                  .dots = result.data()});
  });
  if (bags.mean) {
    bags.for_ids(work, [&](Index bag, Index at) { result.data()[at] /= bags.length(bag); });
  }
}

/// Both backward forms, but for how write_table(work, gradient) stores the table's gradient.
template <class T, class Args, class WriteTable>
void differentiate_bags(Cpu& cpu, const char* op, const Args& args, const WriteTable& write_table) {
  using Sum = SumType<T>;
  const IdRules rules = check(args, cpu.strict()).ids;
  Workspace work(cpu);
  const Bags<Sum> bags = checked_bags<Sum>(work, op, args, rules);
  const TableGradient<Stored<T>> gradient = bag_gradient(work, bags, args.grad_output);
  const StagedOutput<Sum, T> grad_weights(work, args.grad_weights, Need::row_major,
                                          Writer::overwrites);
  write_table(work, gradient);
  if (!grad_weights.present()) return;
  differentiate_weights(work, bags, args.table, gradient, grad_weights.view());
  grad_weights.commit();
}

}  // namespace detail::inline RANKOPS_ISA

inline namespace RANKOPS_ISA {

/// The weighted sum or mean of each bag's rows. An empty bag is zero.
template <RealElement T = float>
void embedding_bag_forward(Cpu& cpu, const EmbeddingBagForwardArgs<T, Host>& args) {
  using namespace detail;
  const IdRules rules = check(args, cpu.strict()).ids;
  Workspace work(cpu);
  const auto bags = checked_bags<SumType<T>>(work, "embedding_bag_forward", args, rules);
  const StagedOutput<T, T> output(work, args.output, Need::even_rows);
  pool_rows<Stored<T>>(work, {.end = bags.count,
                              .columns = args.table.shape()[1],
                              .source = matrix_of(args.table),
                              .ids = bags.ids,
                              .rules = rules,
                              .weights = bags.weights,
                              .starts = bags.offsets,
                              .target = matrix_of(output.view()),
                              .mean = bags.mean});
  output.commit();
}

/// The gradients of the table and of the weights.
template <RealElement T = float>
void embedding_bag_backward(Cpu& cpu, const EmbeddingBagBackwardArgs<T, Host>& args) {
  detail::differentiate_bags<T>(cpu, "embedding_bag_backward", args,
                                [&](detail::Workspace& work, const auto& gradient) {
                                  detail::write_dense_gradient(work, gradient, args.grad_table);
                                });
}

/// The same, with the table's gradient for the touched rows alone. Returns how many there are.
template <RealElement T = float>
Index embedding_bag_backward_sparse(Cpu& cpu, const EmbeddingBagBackwardSparseArgs<T, Host>& args) {
  Index count = 0;
  detail::differentiate_bags<T>(cpu, "embedding_bag_backward_sparse", args,
                                [&](detail::Workspace& work, const auto& gradient) {
                                  count = detail::write_sparse_gradient(work, gradient, args);
                                });
  return count;
}

}  // namespace RANKOPS_ISA
}  // namespace rankops
