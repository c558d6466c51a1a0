// Three short forms of `update_rows`: their arguments, and the call that each stands for.
#pragma once

#include "rankops/ops/update.hpp"

namespace rankops {

/// table[row] −= learning_rate · g
template <class T = float, MemorySpace Space = Host>
struct SgdUpdateArgs {
  View<T, Space> table{};                    ///< [V, D], updated
  IndexView<Space> rows{};                   ///< [C], each in [0, V) or −1
  View<const T, Space> grad_rows{};          ///< [C, D]
  double learning_rate = detail::not_given;  ///< required
};

/// accumulator[row] += g²; table[row] −= learning_rate · g / (√accumulator[row] + epsilon)
template <class T = float, MemorySpace Space = Host>
struct AdagradUpdateArgs {
  View<T, Space> table{};                    ///< [V, D], updated
  View<SumType<T>, Space> accumulator{};     ///< [V, D], updated; float for a 16-bit table
  IndexView<Space> rows{};                   ///< [C], each in [0, V) or −1
  View<const T, Space> grad_rows{};          ///< [C, D]
  double learning_rate = detail::not_given;  ///< required
  double epsilon = 1e-10;
};

/// As Adagrad, with one accumulator for each row, which grows by the mean of g² over the row.
template <class T = float, MemorySpace Space = Host>
struct RowwiseAdagradUpdateArgs {
  View<T, Space> table{};                    ///< [V, D], updated
  View<SumType<T>, Space> accumulator{};     ///< [V], updated; float for a 16-bit table
  IndexView<Space> rows{};                   ///< [C], each in [0, V) or −1
  View<const T, Space> grad_rows{};          ///< [C, D]
  double learning_rate = detail::not_given;  ///< required
  double epsilon = 1e-8;
};

namespace detail::inline RANKOPS_ISA {

template <class T, class Space, class Optimizer>
struct RowUpdate {
  UpdateNames names;
  UpdateRowsArgs<T, Space> args;
  Optimizer optimizer;
};

template <class T, class Space>
RowUpdate<T, Space, Sgd> row_update(const SgdUpdateArgs<T, Space>& args) {
  return {{"sgd_update"}, {args.table, {}, args.rows, args.grad_rows}, {args.learning_rate}};
}

template <class T, class Space>
RowUpdate<T, Space, Adagrad> row_update(const AdagradUpdateArgs<T, Space>& args) {
  return {{"adagrad_update", "accumulator"},
          {args.table, args.accumulator, args.rows, args.grad_rows},
          {args.learning_rate, args.epsilon}};
}

template <class T, class Space>
RowUpdate<T, Space, RowwiseAdagrad> row_update(const RowwiseAdagradUpdateArgs<T, Space>& args) {
  return {{"rowwise_adagrad_update", "accumulator"},
          {args.table, args.accumulator, args.rows, args.grad_rows},
          {args.learning_rate, args.epsilon}};
}

}  // namespace detail
}  // namespace rankops
