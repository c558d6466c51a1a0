// In-place optimiser steps on a table: arguments and rules.
//
// A step touches only the rows that have a gradient, and a row that is named several times gets one
// step, with the sum of its gradients. U is T or SumType<T>. Every call ends with these fields:
//
//   step      counts from 1; needed by Adam and by stochastic rounding
//   rounding  of new 16-bit weights
//   seed      of stochastic rounding
//   schedule  [2], optional: the step and the learning rate, read when the call runs. They replace
//             `step` and the optimiser's rate, so that a captured CUDA graph can follow them.
#pragma once

#include "rankops/ops/embedding_bag.hpp"
#include "rankops/ops/step_settings.hpp"

namespace rankops {

/// From a sparse gradient. `rows` may come in any order, and −1 is skipped with its row of
/// `grad_rows`, so the outputs of a sparse backward pass go in whole.
template <class T = float, MemorySpace Space = Host, class U = T>
struct UpdateRowsArgs {
  View<T, Space> table{};            ///< [V, D], updated
  View<SumType<T>, Space> state{};   ///< of `state_shape`, updated; optional for Sgd
  IndexView<Space> rows{};           ///< [C], each in [0, V) or −1
  View<const U, Space> grad_rows{};  ///< [C, D]
  Index start_index = 0;             ///< the id of row 0, which only seeds the rounding
  Index step = 0;
  Rounding rounding = Rounding::nearest;
  std::uint64_t seed = 0;
  View<const double, Space> schedule{};
};

/// From a gradient for every row.
template <class T = float, MemorySpace Space = Host, class U = T>
struct UpdateDenseArgs {
  View<T, Space> table{};           ///< [..., D], updated
  View<SumType<T>, Space> state{};  ///< of `state_shape`, updated; optional for Sgd
  View<const U, Space> grad{};      ///< the table's shape
  Index step = 0;
  Rounding rounding = Rounding::nearest;
  std::uint64_t seed = 0;
  View<const double, Space> schedule{};
};

/// The backward pass of `c_embedding_forward` and a step, with no gradient tensor between them.
template <class T = float, MemorySpace Space = Host, class U = T>
struct CEmbeddingUpdateArgs {
  View<T, Space> table{};              ///< [V, D], updated
  View<SumType<T>, Space> state{};     ///< of `state_shape`, updated; optional for Sgd
  IndexView<Space> ids{};              ///< any shape
  View<const U, Space> grad_output{};  ///< [ids..., D]
  Index start_index = 0;
  Index vocab_size = dynamic;
  BadIds bad_ids = BadIds::error;
  Index step = 0;
  Rounding rounding = Rounding::nearest;
  std::uint64_t seed = 0;
  View<const double, Space> schedule{};
};

/// The backward pass of `embedding_bag_forward` and a step, with no gradient tensor between them.
template <class T = float, MemorySpace Space = Host, class U = T>
struct EmbeddingBagUpdateArgs {
  View<T, Space> table{};              ///< [V, D], updated
  View<SumType<T>, Space> state{};     ///< of `state_shape`, updated; optional for Sgd
  IndexView<Space> ids{};              ///< [n]
  IndexView<Space> offsets{};          ///< [B + 1]
  View<const U, Space> weights{};      ///< [n], optional
  View<const U, Space> grad_output{};  ///< [bags..., D]
  Pooling pooling = Pooling::sum;
  Index start_index = 0;
  Index vocab_size = dynamic;
  BadIds bad_ids = BadIds::error;
  IndexView<Space> features{};  ///< [F, 2], optional
  std::optional<Index> padding_id{};
  Index step = 0;
  Rounding rounding = Rounding::nearest;
  std::uint64_t seed = 0;
  View<const double, Space> schedule{};
};

namespace detail {

template <class Optimizer>
inline constexpr Role state_role =
    StepRule<Optimizer, float>::element_states > 0 || StepRule<Optimizer, float>::has_row_state
        ? Role::output
        : Role::optional_output;

/// What all updates check once their tensors have passed. With a `schedule`, the step and rate of
/// the result only hold its place.
template <class Args, KnownOptimizer Optimizer>
auto step_settings(const char* op, const Args& args, const Optimizer& optimizer) {
  check_shape(op, "state", args.state, state_shape(optimizer, args.table.shape()));
  check_shape(op, "schedule", args.schedule, {2});
  StepSettings<Optimizer, typename decltype(args.state)::element_type> settings{
      optimizer, static_cast<double>(args.step), args.rounding, args.seed};
  if (args.schedule.present()) settings = settings.scheduled(1, 1);
  if (settings.is_bad()) settings.refuse(op);
  return settings;
}

// Each `check` of an update gives the rules of its ids. `step_settings` comes after it.

template <KnownOptimizer Optimizer, class T, class Space, class U>
IdRules check(const UpdateRowsArgs<T, Space, U>& args) {
  constexpr const char* op = "update_rows";
  check_operands(op, {{Role::output, "table", args.table},
                      {state_role<Optimizer>, "state", args.state},
                      {Role::input, "rows", args.rows},
                      {Role::input, "grad_rows", args.grad_rows},
                      {Role::optional_input, "schedule", args.schedule}});
  require(args.table.ndim() == 2, op, "table must have 2 axes, [V, D]", "table",
          args.table.shape());
  require(args.rows.ndim() == 1, op, "rows must have one axis", "rows", args.rows.shape());
  check_shape(op, "grad_rows", args.grad_rows, {args.rows.size(), args.table.shape()[1]});
  require_start_index(op, args.start_index, args.table.shape()[0]);
  return {.rows = args.table.shape()[0]};
}

template <KnownOptimizer Optimizer, class T, class Space, class U>
void check(const UpdateDenseArgs<T, Space, U>& args) {
  constexpr const char* op = "update_dense";
  check_operands(op, {{Role::output, "table", args.table},
                      {state_role<Optimizer>, "state", args.state},
                      {Role::input, "grad", args.grad},
                      {Role::optional_input, "schedule", args.schedule}});
  check_shape(op, "grad", args.grad, args.table.shape());
}

template <KnownOptimizer Optimizer, class T, class Space, class U>
IdRules check(const CEmbeddingUpdateArgs<T, Space, U>& args, bool strict) {
  constexpr const char* op = "c_embedding_update";
  check_operands(op, {{Role::output, "table", args.table},
                      {state_role<Optimizer>, "state", args.state},
                      {Role::input, "ids", args.ids},
                      {Role::input, "grad_output", args.grad_output},
                      {Role::optional_input, "schedule", args.schedule}});
  const Shape table =
      c_embedding_grad_shape(args.table.shape(), args.ids.shape(), args.grad_output.shape());
  return id_rules(op, table[0], args, strict);
}

template <KnownOptimizer Optimizer, class T, class Space, class U>
BagRules check(const EmbeddingBagUpdateArgs<T, Space, U>& args, bool strict) {
  constexpr const char* op = "embedding_bag_update";
  check_operands(op, {{Role::output, "table", args.table},
                      {state_role<Optimizer>, "state", args.state},
                      {Role::input, "ids", args.ids},
                      {Role::input, "offsets", args.offsets},
                      {Role::optional_input, "weights", args.weights},
                      {Role::input, "grad_output", args.grad_output},
                      {Role::optional_input, "features", args.features},
                      {Role::optional_input, "schedule", args.schedule}});
  const Shape table =
      embedding_bag_grad_shape(args.table.shape(), args.ids.shape(), args.offsets.shape(),
                               weights_shape(args), args.grad_output.shape())
          .grad_table;
  return bag_rules(op, id_rules(op, table[0], args, strict), args, strict);
}

/// The entry of `rows` that is skipped.
inline constexpr Index no_row = -1;

/// For an entry of `rows`, saturated.
RANKOPS_HOST_DEVICE constexpr bool is_bad_row(Index row, Index table_rows) {
  return row != no_row && !is_below(row, table_rows);
}

[[noreturn]] inline void refuse_row(const char* op, IndexValue row, Index position,
                                    Index table_rows) {
  fail<IndexError>(op, "rows holds ", row, " at position ", position,
                   ", but rows must be -1 or lie in the table's [0, ", table_rows, ')');
}

}  // namespace detail
}  // namespace rankops
