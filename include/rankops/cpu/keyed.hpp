// Training a keyed table, with a batch of its own on each rank.
//
// With a communicator every rank makes each call, with any number of keys, 0 too; headers are
// exchanged whatever `check_ranks` says. If a rank refuses, runs out of memory or would pass
// `max_rows`, all throw, and no table and no `Pulled` changes.
#pragma once

#include "rankops/cpu/detail/keyed/assign.hpp"
#include "rankops/cpu/detail/keyed/pull.hpp"
#include "rankops/cpu/detail/keyed/push.hpp"
#include "rankops/cpu/keyed_table.hpp"

namespace rankops {

namespace detail {

template <class Optimizer, class T>
PullCall pull_call(const KeyedTable<Optimizer, T>& table, KeyedRows* writable,
                   const PullRowsArgs& args) {
  return {.args = args,
          .table = KeyedAccess::rows(table),
          .writable = writable,
          .optimizer = StepRule<Optimizer, float>::name,
          .element = element_type_of<T>,
          .gradient_bytes = bytes_of<SumType<T>>,
          .draw = draw_row<Stored<T>>};
}

}  // namespace detail

/// Fills `pulled` with the rows of this rank's keys. Each distinct key travels once.
template <Communicator C, detail::KnownOptimizer Optimizer, RealElement T>
void pull_rows(Cpu& cpu, C& comm, KeyedTable<Optimizer, T>& table, Pulled<T>& pulled,
               const PullRowsArgs& args) {
  using namespace detail;
  pull_in_step(cpu, comm, pull_call(table, &KeyedAccess::rows(table), args),
               KeyedAccess::state(pulled));
}

/// Sums each pulled key's `grad_rows` over the ranks, in rank order, and takes one step on its row,
/// also if that sum is zero. Keys that the table does not hold by now are skipped.
template <Communicator C, detail::KnownOptimizer Optimizer, RealElement T>
void push_rows(Cpu& cpu, C& comm, KeyedTable<Optimizer, T>& table, const Pulled<T>& pulled,
               const std::type_identity_t<Optimizer>& optimizer) {
  using namespace detail;
  in_step(cpu, comm, "push_rows", /*check_ranks=*/true, [&](Ranks<C>& ranks) {
    push<T>(ranks, KeyedAccess::rows(table), KeyedAccess::state(pulled), optimizer, cpu.strict());
  });
}

/// Sets the weights of these keys; of equal keys the last wins, in rank order. A row that exists
/// keeps its optimiser state and its idle time.
template <Communicator C, detail::KnownOptimizer Optimizer, RealElement T>
void assign_rows(Cpu& cpu, C& comm, KeyedTable<Optimizer, T>& table,
                 const AssignRowsArgs<std::type_identity_t<T>>& args) {
  using namespace detail;
  in_step(cpu, comm, "assign_rows", /*check_ranks=*/true, [&](Ranks<C>& ranks) {
    check(args, table.options().width);
    const auto rows = matrix_of(staged_input<T>(ranks.work, args.rows, Need::even_rows));
    KeyedRows& stored_rows = KeyedAccess::rows(table);
    ranks.compare([&](AgreedValues& values) {
      list_table(values, stored_rows, element_type_of<T>, StepRule<Optimizer, float>::name);
    });
    assign(ranks, stored_rows, args.keys, byte_rows(rows.data, rows.row_stride));
  });
}

/// `pull_rows` in one process.
template <detail::KnownOptimizer Optimizer, RealElement T>
void pull_rows(Cpu& cpu, KeyedTable<Optimizer, T>& table, Pulled<T>& pulled,
               const PullRowsArgs& args) {
  detail::Alone alone;
  pull_rows(cpu, alone, table, pulled, args);
}

/// `pull_rows` from a const table, which needs `create = false`. Many threads may do so at once,
/// each with its own context and `Pulled`.
template <detail::KnownOptimizer Optimizer, RealElement T>
void pull_rows(Cpu& cpu, const KeyedTable<Optimizer, T>& table, Pulled<T>& pulled,
               const PullRowsArgs& args) {
  using namespace detail;
  Alone alone;
  pull_in_step(cpu, alone, pull_call(table, nullptr, args), KeyedAccess::state(pulled));
}

/// `push_rows` in one process.
template <detail::KnownOptimizer Optimizer, RealElement T>
void push_rows(Cpu& cpu, KeyedTable<Optimizer, T>& table, const Pulled<T>& pulled,
               const std::type_identity_t<Optimizer>& optimizer) {
  detail::Alone alone;
  push_rows(cpu, alone, table, pulled, optimizer);
}

/// `assign_rows` in one process.
template <detail::KnownOptimizer Optimizer, RealElement T>
void assign_rows(Cpu& cpu, KeyedTable<Optimizer, T>& table,
                 const AssignRowsArgs<std::type_identity_t<T>>& args) {
  detail::Alone alone;
  assign_rows(cpu, alone, table, args);
}

}  // namespace rankops
