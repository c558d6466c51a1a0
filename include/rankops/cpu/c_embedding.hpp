// c_embedding on the CPU.
#pragma once

#include "rankops/cpu/detail/tables/gradient_sinks.hpp"
#include "rankops/cpu/detail/tables/lookup.hpp"
#include "rankops/cpu/detail/tensors/staging.hpp"
#include "rankops/ops/c_embedding.hpp"

namespace rankops {

/// The shard's row for each id that it holds, and zeros for any other.
///
/// A missing tensor or a wrong shape is a `ShapeError`, and so is a shard with neither `vocab_size`
/// nor `BadIds::zero`. An id outside the vocabulary is an `IndexError`. A refused call writes
/// nothing.
template <Element T = float, detail::SameOrSumOf<T> U = T>
void c_embedding_forward(Cpu& cpu, const CEmbeddingForwardArgs<T, Host, U>& args) {
  using namespace detail;
  const IdRules rules = check(args, cpu.strict());
  Workspace work(cpu);
  const ResolvedIds ids = resolve_ids(work, "c_embedding_forward", args.ids, rules);
  const StagedOutput<U, U> output(work, args.output, Need::even_rows);
  look_up(work, matrix_of(args.table), ids.values, ids.count, rules, args.table.shape()[1],
          matrix_of(output.view()));
  output.commit();
}

/// grad_table[id − start_index] += its row of grad_output, for each id that the shard holds.
/// It throws what the forward pass throws.
template <RealElement T = float>
void c_embedding_backward(Cpu& cpu, const CEmbeddingBackwardArgs<T, Host>& args) {
  using namespace detail;
  const IdRules rules = check(args, cpu.strict());
  Workspace work(cpu);
  const ResolvedIds ids = resolve_ids(work, "c_embedding_backward", args.ids, rules);
  write_dense_gradient(work, lookup_gradient(work, ids, args.grad_output), args.grad_table);
}

/// The same gradient, for the touched rows alone. Returns how many there are.
/// It throws what the forward pass throws, and a `ShapeError` without `table_rows`, or if `rows`
/// has fewer entries than both the ids and the table.
template <RealElement T = float>
Index c_embedding_backward_sparse(Cpu& cpu, const CEmbeddingBackwardSparseArgs<T, Host>& args) {
  using namespace detail;
  const IdRules rules = check(args, cpu.strict());
  Workspace work(cpu);
  const ResolvedIds ids = resolve_ids(work, "c_embedding_backward_sparse", args.ids, rules);
  return write_sparse_gradient<T>(work, lookup_gradient(work, ids, args.grad_output),
                                  {args.rows, args.grad_rows, args.count});
}

}  // namespace rankops
