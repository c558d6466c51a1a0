// A table whose rows are named by 64-bit keys, and the rows that a batch pulls from it. The calls
// on them are in keyed.hpp.
#pragma once

#include <concepts>
#include <memory>

#include "rankops/core/element.hpp"
#include "rankops/cpu/detail/keyed/pull_state.hpp"
#include "rankops/cpu/detail/store/table_ref.hpp"

namespace rankops {
namespace detail {
struct KeyedAccess;
}  // namespace detail

/// This rank's share of a table: rows and their optimiser state, in host memory. It grows without
/// pauses. Many threads may use a const table at once. A table that was moved from may only be
/// assigned to or destroyed.
template <detail::KnownOptimizer Optimizer, RealElement T = float>
class KeyedTable {
 public:
  /// A `ShapeError` if `width` is missing or an option makes no sense, such as an `admit_after` of
  /// 0, or `WhenFull::evict` without `max_rows`.
  explicit KeyedTable(const KeyedTableOptions& options)
      : store_(std::make_unique<detail::KeyedStore>(detail::TableType::of<Optimizer, T>(),
                                                    detail::checked<SumType<T>>(options))) {}

  const KeyedTableOptions& options() const { return store_->options(); }

  /// This rank's rows.
  Index size() const { return store_->size(); }

  /// This rank's keys that have been named too seldom to have a row.
  Index waiting() const { return store_->waiting(); }

  /// The pushes so far.
  Index steps() const { return store_->steps(); }

  /// How many rows this rank has gained and lost since the table was made or loaded.
  KeyedCounters counters() const { return store_->counters(); }

  /// The memory that this rank's share holds.
  Index bytes() const { return store_->bytes(); }

  /// Calls visit(key, row [D]) for each of this rank's rows. It must not change the table.
  template <std::invocable<std::uint64_t, View<const T>> Visit>
  void for_each(Visit&& visit) const {
    const detail::RecordMap rows = store_->rows();
    const Shape row{options().width};
    for (Index record = 0; record < size(); ++record) {
      visit(std::uint64_t{rows.head(record).key},
            View<const T>(reinterpret_cast<const T*>(rows.payload(record)), row));
    }
  }

  /// Drops this rank's rows and waiting keys that were not used during or after the last
  /// `idle_steps` pushes, and returns how many rows. A creating pull, a push and an assignment each
  /// count as a use. It reads the whole table, and gives the memory back to the system. A negative
  /// `idle_steps` is a `ShapeError`.
  Index evict(Index idle_steps) {
    detail::require(idle_steps >= 0, "KeyedTable::evict", "idle_steps must be at least 0",
                    "idle_steps", idle_steps);
    return store_->evict(idle_steps);
  }

 private:
  friend detail::KeyedAccess;

  std::unique_ptr<detail::KeyedStore> store_;
};

/// The rows of one batch's U distinct keys. Its views are valid until its next pull, which uses
/// its memory again; before the first they are absent.
template <RealElement T = float>
class Pulled {
 public:
  /// [U, D]: copies of the rows, as they were at the pull. A key without a row has zeros. After a
  /// pull of bags it is absent, unless that had `keep_rows`.
  View<const T> rows() const {
    if (!state_.has_rows) return {};
    return view<const T>(state_.arrays.rows, {state_.distinct, state_.width});
  }

  /// Of the shape of the keys: each one's row in `rows()`, or −1 for padding.
  View<const Index> ids() const { return view<const Index>(state_.arrays.ids, state_.shape); }

  /// [U, D]: the gradients that `push_rows` sends. Zero after a pull, and absent after one of bags.
  View<SumType<T>> grad_rows() const {
    if (!state_.has_gradients) return {};
    return view<SumType<T>>(state_.arrays.gradients, {state_.distinct, state_.width});
  }

  /// [U]: the key of each row.
  View<const std::uint64_t> keys() const {
    return view<const std::uint64_t>(state_.arrays.keys, {state_.distinct});
  }

  /// [U]: whether the key had a row at the pull. A push ignores the gradients of the others.
  View<const bool> found() const {
    return view<const bool>(state_.arrays.found, {state_.distinct});
  }

 private:
  friend detail::KeyedAccess;

  template <class E>
  View<E> view(void* data, const Shape& shape) const {
    return state_.holds_a_pull() ? View<E>(static_cast<E*>(data), shape) : View<E>();
  }

  // A push takes a const `Pulled`, but has to note that it is used up.
  mutable detail::PullState state_;
};

struct detail::KeyedAccess {
  /// Writable unless the table is const.
  template <class Table>
  static TableRef borrow(Table& table) {
    return TableRef(table.store_);
  }

  template <class T>
  static PullState& state(const Pulled<T>& pulled) {
    return pulled.state_;
  }

  /// Of a `Pull` or a `Push`.
  template <class Entry>
  static const auto& call(const Entry& entry) {
    return entry.call_;
  }
};

}  // namespace rankops
