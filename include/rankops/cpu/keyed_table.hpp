// A table whose rows are named by 64-bit keys, and the rows that a batch pulls from it. The calls
// on them are in keyed.hpp.
#pragma once

#include <concepts>
#include <memory>

#include "rankops/core/element.hpp"
#include "rankops/cpu/detail/keyed/pull_state.hpp"

namespace rankops {

namespace detail {
struct KeyedAccess;
}  // namespace detail

/// This rank's share of a table: rows and their optimiser state, in host memory. It grows without
/// copying its rows. Many threads may use a const table at once.
template <detail::KnownOptimizer Optimizer, RealElement T = float>
class KeyedTable {
 public:
  explicit KeyedTable(const KeyedTableOptions& options)
      : rows_(std::make_unique<detail::KeyedRows>(
            options, format(detail::checked<SumType<T>>(options).width))) {}

  const KeyedTableOptions& options() const { return rows_->options(); }

  /// This rank's rows.
  Index size() const { return rows_->size(); }

  /// The pushes so far.
  Index steps() const { return rows_->steps(); }

  /// The memory that this rank's share holds.
  Index bytes() const { return rows_->bytes(); }

  /// Calls visit(key, row [D]) for each of this rank's rows. It must not change the table.
  template <std::invocable<std::uint64_t, View<const T>> Visit>
  void for_each(Visit&& visit) const {
    const detail::RecordMap records = rows_->records();
    const Shape row{options().width};
    for (Index slot = 0; slot < size(); ++slot) {
      visit(std::uint64_t{records.head(slot).key},
            View<const T>(reinterpret_cast<const T*>(records.weights(slot)), row));
    }
  }

  /// Drops this rank's rows that were neither made nor pushed during or after the last
  /// `idle_steps` pushes, and returns how many. It reads the whole table, and allocates nothing;
  /// new rows use the memory again.
  Index evict(Index idle_steps) {
    detail::require(idle_steps >= 0, "KeyedTable::evict", "idle_steps must be at least 0",
                    "idle_steps", idle_steps);
    return rows_->evict(idle_steps);
  }

 private:
  friend detail::KeyedAccess;

  static detail::RecordFormat format(Index width) {
    using namespace detail;
    using Rule = StepRule<Optimizer, float>;
    const Index weights = width * bytes_of<T>;
    const Index state =
        (Rule::has_row_state ? 1 : Rule::element_states * width) * bytes_of<SumType<T>>;
    const Index state_offset = bytes_of<RecordHead> + round_up(weights, bytes_of<SumType<T>>);
    return {weights, state, state_offset, state_offset + state};
  }

  std::unique_ptr<detail::KeyedRows> rows_;
};

/// The rows of one batch's U distinct keys. Its views are valid until its next pull, which uses
/// its memory again; before the first they are absent.
template <RealElement T = float>
class Pulled {
 public:
  /// [U, D]: copies of the rows, as they were at the pull.
  View<const T> rows() const {
    return view<const T>(state_.arrays.rows, {state_.distinct, state_.width});
  }

  /// Of the shape of the keys: each one's row in `rows()`, or −1 for padding.
  View<const Index> ids() const { return view<const Index>(state_.arrays.ids, state_.shape); }

  /// [U, D]: the gradients that `push_rows` sends. Zero after a pull.
  View<SumType<T>> grad_rows() const {
    return view<SumType<T>>(state_.arrays.gradients, {state_.distinct, state_.width});
  }

  /// [U]: the key of each row.
  View<const std::uint64_t> keys() const {
    return view<const std::uint64_t>(state_.arrays.keys, {state_.distinct});
  }

 private:
  friend detail::KeyedAccess;

  template <class E>
  View<E> view(void* data, const Shape& shape) const {
    return state_.holds_a_pull() ? View<E>(static_cast<E*>(data), shape) : View<E>();
  }

  // A push that ends with a transfer in flight has to take the memory away.
  mutable detail::PullState state_;
};

struct detail::KeyedAccess {
  template <class Optimizer, class T>
  static KeyedRows& rows(KeyedTable<Optimizer, T>& table) {
    return *table.rows_;
  }

  template <class Optimizer, class T>
  static const KeyedRows& rows(const KeyedTable<Optimizer, T>& table) {
    return *table.rows_;
  }

  template <class T>
  static PullState& state(const Pulled<T>& pulled) {
    return pulled.state_;
  }
};

}  // namespace rankops
