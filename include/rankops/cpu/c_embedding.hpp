// c_embedding on the CPU.
#pragma once

#include "rankops/cpu/detail/tables/lookup.hpp"
#include "rankops/cpu/detail/tables/table_gradient.hpp"
#include "rankops/cpu/detail/tensors/staging.hpp"
#include "rankops/ops/c_embedding.hpp"

namespace rankops {

namespace detail::inline RANKOPS_ISA {

template <class T>
TableGradient<Stored<T>> lookup_gradient(Workspace& work, const char* op,
                                         const IndexView<Host>& ids, const IdRules& rules,
                                         const View<const T>& grad_output) {
  return {.ids = checked_ids(work, op, ids, rules),
          .id_count = ids.size(),
          .used = {0, ids.size()},
          .rules = rules,
          .columns = grad_output.shape().back(),
          .addends = {.rows = matrix_of(staged_input<T>(work, grad_output, Need::even_rows))}};
}

}  // namespace detail::inline RANKOPS_ISA

inline namespace RANKOPS_ISA {

/// The shard's row for each id that it holds, and zeros for any other.
template <Element T = float>
void c_embedding_forward(Cpu& cpu, const CEmbeddingForwardArgs<T, Host>& args) {
  using namespace detail;
  const IdRules rules = check(args, cpu.strict());
  Workspace work(cpu);
  const Index* const ids = checked_ids(work, "c_embedding_forward", args.ids, rules);
  const StagedOutput<T, T> output(work, args.output, Need::even_rows);
  look_up(work, matrix_of(args.table), ids, args.ids.size(), rules, args.table.shape()[1],
          matrix_of(output.view()));
  output.commit();
}

/// grad_table[id − start_index] += its row of grad_output, for each id that the shard holds.
template <RealElement T = float>
void c_embedding_backward(Cpu& cpu, const CEmbeddingBackwardArgs<T, Host>& args) {
  using namespace detail;
  const IdRules rules = check(args, cpu.strict());
  Workspace work(cpu);
  write_dense_gradient(
      work, lookup_gradient(work, "c_embedding_backward", args.ids, rules, args.grad_output),
      args.grad_table);
}

/// The same gradient, for the touched rows alone. Returns how many there are.
template <RealElement T = float>
Index c_embedding_backward_sparse(Cpu& cpu, const CEmbeddingBackwardSparseArgs<T, Host>& args) {
  using namespace detail;
  const IdRules rules = check(args, cpu.strict());
  Workspace work(cpu);
  return write_sparse_gradient(
      work, lookup_gradient(work, "c_embedding_backward_sparse", args.ids, rules, args.grad_output),
      args);
}

}  // namespace RANKOPS_ISA
}  // namespace rankops
