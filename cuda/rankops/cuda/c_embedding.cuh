// c_embedding on CUDA.
#pragma once

#include "rankops/cuda/detail/tables/gradient_sinks.cuh"
#include "rankops/cuda/detail/tables/lookup.cuh"
#include "rankops/ops/c_embedding.hpp"

namespace rankops {

/// Queues the lookup: an id inside the shard gives its row, and another shard's gives zeros. A
/// shard needs `vocab_size` or `BadIds::zero`.
///
/// All tensors must lie on the context's device until the work has run. A missing tensor or a wrong
/// shape is a `ShapeError`, and nothing is queued. `synchronize()` throws an `IndexError` for an id
/// outside the vocabulary.
template <Element T = float, detail::SameOrSumOf<T> U = T>
void c_embedding_forward(Cuda& gpu, const CEmbeddingForwardArgs<T, Device, U>& args) {
  using namespace detail::on_gpu;
  const detail::IdRules rules = detail::check(args, gpu.options().strict);
  Call call(gpu, "c_embedding_forward");
  look_up(call, rows_of(args.table), Ids(call, args.ids, rules), rows_of(args.output));
}

/// Queues the table's whole gradient. With `add_to`, rows that no id names are not touched.
///
/// All tensors must lie on the context's device until the work has run. A missing tensor or a wrong
/// shape is a `ShapeError`, and nothing is queued. `synchronize()` throws an `IndexError` for an id
/// outside the vocabulary.
template <RealElement T = float>
void c_embedding_backward(Cuda& gpu, const CEmbeddingBackwardArgs<T, Device>& args) {
  using namespace detail::on_gpu;
  const detail::IdRules rules = detail::check(args, gpu.options().strict);
  Call call(gpu, "c_embedding_backward");
  sum_lookup_gradient(call, rules, args, DenseGradient<T>(args.grad_table));
}

/// Queues the gradient of the touched rows alone. Their number stays on the device, in `count`.
///
/// All tensors must lie on the context's device until the work has run. A missing tensor or a wrong
/// shape is a `ShapeError`, and nothing is queued. `synchronize()` throws an `IndexError` for an id
/// outside the vocabulary.
template <RealElement T = float>
void c_embedding_backward_sparse(Cuda& gpu, const CEmbeddingBackwardSparseArgs<T, Device>& args) {
  using namespace detail::on_gpu;
  const detail::IdRules rules = detail::check(args, gpu.options().strict);
  Call call(gpu, "c_embedding_backward_sparse");
  sum_lookup_gradient(call, rules, args, SparseGradient<T>(call.op(), args));
}

}  // namespace rankops
