// c_embedding on CUDA.
#pragma once

#include "rankops/cuda/detail/tables/ids.cuh"
#include "rankops/cuda/detail/tables/run_sums.cuh"
#include "rankops/ops/c_embedding.hpp"

namespace rankops::inline RANKOPS_ISA {

template <Element T = float>
void c_embedding_forward(Cuda& gpu, const CEmbeddingForwardArgs<T, Device>& args) {
  using namespace detail::on_gpu;
  Call call(gpu, "c_embedding_forward");
  const Ids ids(call, args.ids, detail::check(args));
  look_up(call, rows_of(args.table), ids, rows_of(args.output));
}

template <RealElement T = float>
void c_embedding_backward(Cuda& gpu, const CEmbeddingBackwardArgs<T, Device>& args) {
  using namespace detail::on_gpu;
  Call call(gpu, "c_embedding_backward");
  const Ids ids(call, args.ids, detail::check(args));
  sum_into_gradient(call, sort_keys(call, ids, ids.size(), ids.rules().rows),
                    Terms<Stored<T>>{rows_of(args.grad_output)}, args.grad_table);
}

/// The number of touched rows stays on the device, in `count`.
template <RealElement T = float>
void c_embedding_backward_sparse(Cuda& gpu, const CEmbeddingBackwardSparseArgs<T, Device>& args) {
  using namespace detail::on_gpu;
  Call call(gpu, "c_embedding_backward_sparse");
  const Ids ids(call, args.ids, detail::check(args));
  sum_into_sparse_gradient(call, sort_keys(call, ids, ids.size(), ids.rules().rows),
                           Terms<Stored<T>>{rows_of(args.grad_output)}, args);
}

}  // namespace rankops::inline RANKOPS_ISA
