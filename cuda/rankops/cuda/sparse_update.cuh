// The three short forms of `update_rows`, on CUDA.
#pragma once

#include "rankops/cuda/update.cuh"
#include "rankops/ops/sparse_update.hpp"

namespace rankops::inline RANKOPS_ISA {

/// `update_rows` with `Sgd`.
template <RealElement T = float>
void sgd_update(Cuda& gpu, const SgdUpdateArgs<T, Device>& args) {
  const auto update = detail::row_update(args);
  detail::on_gpu::update_named_rows(gpu, update.names, update.args, update.optimizer);
}

/// `update_rows` with `Adagrad`.
template <RealElement T = float>
void adagrad_update(Cuda& gpu, const AdagradUpdateArgs<T, Device>& args) {
  const auto update = detail::row_update(args);
  detail::on_gpu::update_named_rows(gpu, update.names, update.args, update.optimizer);
}

/// `update_rows` with `RowwiseAdagrad`.
template <RealElement T = float>
void rowwise_adagrad_update(Cuda& gpu, const RowwiseAdagradUpdateArgs<T, Device>& args) {
  const auto update = detail::row_update(args);
  detail::on_gpu::update_named_rows(gpu, update.names, update.args, update.optimizer);
}

}  // namespace rankops
