// Training keyed tables, with a batch of its own on each rank.
//
// With a communicator every rank makes each call, with any number of keys, 0 too, and the ranks
// compare their calls whatever `check_ranks` says. If one rank refuses a call or runs out of
// memory, the others throw a `CommError`, and no table and no `Pulled` changes. So it is when ranks
// differ in a table's types, options or steps. A table that holds another rank's keys is a
// `ShapeError`. In a call on several tables, a refusal names its table's place in the list.
#pragma once

#include <span>

#include "rankops/cpu/detail/keyed/edit.hpp"
#include "rankops/cpu/detail/keyed/pull.hpp"
#include "rankops/cpu/detail/keyed/push.hpp"
#include "rankops/cpu/keyed_table.hpp"

namespace rankops {

/// One table's part in a pull from several. It borrows the table, the `Pulled` and the keys.
class Pull {
 public:
  template <detail::KnownOptimizer Optimizer, RealElement T>
  Pull(KeyedTable<Optimizer, T>& table, Pulled<T>& pulled, const PullRowsArgs& args)
      : call_{detail::KeyedAccess::borrow(table), &detail::KeyedAccess::state(pulled), args,
              detail::draw_row<detail::Stored<T>>} {}

  /// A const table needs `create = false`.
  template <detail::KnownOptimizer Optimizer, RealElement T>
  Pull(const KeyedTable<Optimizer, T>& table, Pulled<T>& pulled, const PullRowsArgs& args)
      : call_{detail::KeyedAccess::borrow(table), &detail::KeyedAccess::state(pulled), args,
              nullptr} {}

  /// As `pull_bags`, whose tensors it borrows too. `args` must be written with its type.
  template <detail::KnownOptimizer Optimizer, RealElement T, detail::SameOrSumOf<T> U>
  Pull(KeyedTable<Optimizer, T>& table, Pulled<T>& pulled, const PullBagsArgs<U>& args)
      : call_(detail::bags_call<detail::Stored<T>>(detail::KeyedAccess::borrow(table),
                                                   detail::KeyedAccess::state(pulled), args)) {}

  template <detail::KnownOptimizer Optimizer, RealElement T>
  Pull(const KeyedTable<Optimizer, T>&& temporary, Pulled<T>&, const PullRowsArgs&) = delete;

  explicit Pull(const detail::PullCall& call) : call_(call) {}

 private:
  friend detail::KeyedAccess;

  detail::PullCall call_;
};

/// One table's part in a push to several. It borrows the table and the `Pulled`, and copies the
/// optimiser's settings.
class Push {
 public:
  template <detail::KnownOptimizer Optimizer, RealElement T>
  Push(KeyedTable<Optimizer, T>& table, const Pulled<T>& pulled,
       const std::type_identity_t<Optimizer>& optimizer)
      : call_{detail::KeyedAccess::borrow(table), &detail::KeyedAccess::state(pulled), optimizer,
              detail::KeyedStep<Optimizer, detail::Stored<T>>::prepare} {}

  /// As `push_bags`, whose tensors it borrows too.
  template <detail::KnownOptimizer Optimizer, RealElement T, detail::SameOrSumOf<T> U = T>
  Push(KeyedTable<Optimizer, T>& table, const Pulled<T>& pulled, const PushBagsArgs<U>& args,
       const std::type_identity_t<Optimizer>& optimizer)
      : call_{detail::KeyedAccess::borrow(table), &detail::KeyedAccess::state(pulled), optimizer,
              detail::KeyedStep<Optimizer, detail::Stored<T>>::template prepare_bags<U>,
              detail::AnyArgs<PushBagsArgs>(args)} {}

  explicit Push(const detail::PushCall& call) : call_(call) {}

 private:
  friend detail::KeyedAccess;

  detail::PushCall call_;
};

namespace detail {

template <Communicator C>
void pull_listed(Cpu& cpu, C& comm, const char* op, std::span<const Pull> pulls) {
  const auto call_at = [pulls](Index at) -> const PullCall& {
    return KeyedAccess::call(pulls[to_size(at)]);
  };
  in_step(cpu, comm, op, /*check_ranks=*/true,
          [&](Ranks<C>& ranks) { pull(ranks, std::ssize(pulls), call_at); });
}

template <Communicator C>
void push_listed(Cpu& cpu, C& comm, const char* op, std::span<const Push> pushes) {
  const auto call_at = [pushes](Index at) -> const PushCall& {
    return KeyedAccess::call(pushes[to_size(at)]);
  };
  in_step(cpu, comm, op, /*check_ranks=*/true,
          [&](Ranks<C>& ranks) { push(ranks, std::ssize(pushes), call_at); });
}

}  // namespace detail

/// Fills each `Pulled` with the rows of this rank's keys, in as many exchanges as one table takes.
/// Each distinct key travels once. All tables change, or none. It is a `ShapeError` if a table or a
/// `Pulled` is named twice, if keys are absent, or if their type cannot hold `padding_key`, and an
/// `Error` if a table is full.
template <Communicator C>
void pull_rows(Cpu& cpu, C& comm, std::span<const Pull> pulls) {
  detail::pull_listed(cpu, comm, "pull_rows", pulls);
}

/// For each table, sums the `grad_rows` of each pulled key over the ranks, in rank order, and takes
/// one step on its row, also if that sum is zero. Keys that had no row at the pull, or have none
/// now, are skipped. All tables change, or none.
///
/// A gradient that is NaN or huge is a `ValueError` that names its key. It is a `ShapeError` if a
/// table is named twice, if an optimiser's setting is wrong, or if a `Pulled` is not from its
/// table, was pushed already, or is older than a load.
template <Communicator C>
void push_rows(Cpu& cpu, C& comm, std::span<const Push> pushes) {
  detail::push_listed(cpu, comm, "push_rows", pushes);
}

/// `pull_rows` from one table.
template <Communicator C, detail::KnownOptimizer Optimizer, RealElement T>
void pull_rows(Cpu& cpu, C& comm, KeyedTable<Optimizer, T>& table, Pulled<T>& pulled,
               const PullRowsArgs& args) {
  pull_rows(cpu, comm, std::array{Pull(table, pulled, args)});
}

/// `push_rows` to one table.
template <Communicator C, detail::KnownOptimizer Optimizer, RealElement T>
void push_rows(Cpu& cpu, C& comm, KeyedTable<Optimizer, T>& table, const Pulled<T>& pulled,
               const std::type_identity_t<Optimizer>& optimizer) {
  push_rows(cpu, comm, std::array{Push(table, pulled, optimizer)});
}

/// `pull_rows` and `embedding_bag_forward` in one call, with the same bits. This rank's own rows
/// are read where they lie. It throws what both throw, and has then made no row.
template <Communicator C, detail::KnownOptimizer Optimizer, RealElement T,
          detail::SameOrSumOf<T> U = T>
void pull_bags(Cpu& cpu, C& comm, KeyedTable<Optimizer, T>& table, Pulled<T>& pulled,
               const PullBagsArgs<U>& args) {
  detail::pull_listed(cpu, comm, "pull_bags", std::array{Pull(table, pulled, args)});
}

/// After `pull_bags`: `embedding_bag_backward` and `push_rows` in one call, with the same bits. It
/// throws what both throw, but a gradient that is NaN or huge is named by its place in
/// `grad_output`.
template <Communicator C, detail::KnownOptimizer Optimizer, RealElement T,
          detail::SameOrSumOf<T> U = T>
void push_bags(Cpu& cpu, C& comm, KeyedTable<Optimizer, T>& table, const Pulled<T>& pulled,
               const PushBagsArgs<U>& args, const std::type_identity_t<Optimizer>& optimizer) {
  detail::push_listed(cpu, comm, "push_bags", std::array{Push(table, pulled, args, optimizer)});
}

/// Sets the weights of these keys, which get their rows at once, and sets their optimiser state to
/// zero. Of equal keys the last wins, in rank order. `rows` of another shape than [keys..., D] is a
/// `ShapeError`, a row with NaN or an infinity under `strict` a `ValueError`, and a full table an
/// `Error`.
template <Communicator C, detail::KnownOptimizer Optimizer, RealElement T>
void assign_rows(Cpu& cpu, C& comm, KeyedTable<Optimizer, T>& table,
                 const AssignRowsArgs<std::type_identity_t<T>>& args) {
  detail::assign<T>(cpu, comm, *detail::KeyedAccess::borrow(table).writable(), args);
}

/// Drops these keys, with their optimiser state or their count, on whichever ranks own them.
/// Returns how many rows this rank dropped. Unknown keys are skipped, and absent `keys` are a
/// `ShapeError`.
template <Communicator C, detail::KnownOptimizer Optimizer, RealElement T>
Index erase_rows(Cpu& cpu, C& comm, KeyedTable<Optimizer, T>& table, const EraseRowsArgs& args) {
  return detail::erase(cpu, comm, *detail::KeyedAccess::borrow(table).writable(), args);
}

// These two are templates so that only a file which calls them has to compile them.

/// `pull_rows` in one process. If a table is one rank's share, `create` must be false, and with
/// `strict` a key of another rank is an `IndexError`.
template <Communicator C = detail::Alone>
void pull_rows(Cpu& cpu, std::span<const Pull> pulls) {
  C alone;
  pull_rows(cpu, alone, pulls);
}

/// `push_rows` in one process.
template <Communicator C = detail::Alone>
void push_rows(Cpu& cpu, std::span<const Push> pushes) {
  C alone;
  push_rows(cpu, alone, pushes);
}

/// `pull_rows` from one table, in one process.
template <detail::KnownOptimizer Optimizer, RealElement T>
void pull_rows(Cpu& cpu, KeyedTable<Optimizer, T>& table, Pulled<T>& pulled,
               const PullRowsArgs& args) {
  pull_rows(cpu, std::array{Pull(table, pulled, args)});
}

/// The same from a const table, which needs `create = false`. Many threads may do so at once, each
/// with its own context and `Pulled`.
template <detail::KnownOptimizer Optimizer, RealElement T>
void pull_rows(Cpu& cpu, const KeyedTable<Optimizer, T>& table, Pulled<T>& pulled,
               const PullRowsArgs& args) {
  pull_rows(cpu, std::array{Pull(table, pulled, args)});
}

/// `push_rows` to one table, in one process.
template <detail::KnownOptimizer Optimizer, RealElement T>
void push_rows(Cpu& cpu, KeyedTable<Optimizer, T>& table, const Pulled<T>& pulled,
               const std::type_identity_t<Optimizer>& optimizer) {
  push_rows(cpu, std::array{Push(table, pulled, optimizer)});
}

/// `pull_bags` in one process.
template <detail::KnownOptimizer Optimizer, RealElement T, detail::SameOrSumOf<T> U = T>
void pull_bags(Cpu& cpu, KeyedTable<Optimizer, T>& table, Pulled<T>& pulled,
               const PullBagsArgs<U>& args) {
  detail::Alone alone;
  pull_bags(cpu, alone, table, pulled, args);
}

/// `push_bags` in one process.
template <detail::KnownOptimizer Optimizer, RealElement T, detail::SameOrSumOf<T> U = T>
void push_bags(Cpu& cpu, KeyedTable<Optimizer, T>& table, const Pulled<T>& pulled,
               const PushBagsArgs<U>& args, const std::type_identity_t<Optimizer>& optimizer) {
  detail::Alone alone;
  push_bags(cpu, alone, table, pulled, args, optimizer);
}

/// `assign_rows` in one process.
template <detail::KnownOptimizer Optimizer, RealElement T>
void assign_rows(Cpu& cpu, KeyedTable<Optimizer, T>& table,
                 const AssignRowsArgs<std::type_identity_t<T>>& args) {
  detail::Alone alone;
  assign_rows(cpu, alone, table, args);
}

/// `erase_rows` in one process.
template <detail::KnownOptimizer Optimizer, RealElement T>
Index erase_rows(Cpu& cpu, KeyedTable<Optimizer, T>& table, const EraseRowsArgs& args) {
  detail::Alone alone;
  return erase_rows(cpu, alone, table, args);
}

}  // namespace rankops
