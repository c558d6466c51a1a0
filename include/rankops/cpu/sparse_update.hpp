// Three short forms of `update_rows`, on the CPU.
#pragma once

#include "rankops/cpu/update.hpp"
#include "rankops/ops/sparse_update.hpp"

namespace rankops::inline RANKOPS_ISA {

/// `update_rows` with `Sgd`.
template <RealElement T = float>
void sgd_update(Cpu& cpu, const SgdUpdateArgs<T, Host>& args) {
  const auto update = detail::row_update(args);
  detail::update_listed_rows(cpu, update.names, update.args, update.optimizer);
}

/// `update_rows` with `Adagrad`.
template <RealElement T = float>
void adagrad_update(Cpu& cpu, const AdagradUpdateArgs<T, Host>& args) {
  const auto update = detail::row_update(args);
  detail::update_listed_rows(cpu, update.names, update.args, update.optimizer);
}

/// `update_rows` with `RowwiseAdagrad`.
template <RealElement T = float>
void rowwise_adagrad_update(Cpu& cpu, const RowwiseAdagradUpdateArgs<T, Host>& args) {
  const auto update = detail::row_update(args);
  detail::update_listed_rows(cpu, update.names, update.args, update.optimizer);
}

}  // namespace rankops
