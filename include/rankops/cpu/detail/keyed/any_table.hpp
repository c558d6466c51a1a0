// A keyed table whose element type and optimiser are chosen at run time, for bindings to languages
// that have no templates.
#pragma once

#include <variant>

#include "rankops/cpu/keyed.hpp"

namespace rankops::detail {

using AnyOptimizer = Optimizers::Into<std::variant>;

/// `Pulled` for an `AnyKeyedTable`. T is that table's element type, and Sum its `SumType`.
class AnyPulled {
 public:
  Shape shape() const { return {state_.distinct, state_.width}; }

  template <RealElement T>
  View<const T> rows() const {
    return {reinterpret_cast<const T*>(state_.arrays.rows), shape()};
  }

  template <RealElement Sum>
  View<Sum> grad_rows() const {
    return {reinterpret_cast<Sum*>(state_.arrays.gradients), shape()};
  }

  View<const Index> ids() const { return {state_.arrays.ids, state_.shape}; }
  View<const std::uint64_t> keys() const { return {state_.arrays.keys, {state_.distinct}}; }
  View<const bool> found() const { return {state_.arrays.found, {state_.distinct}}; }

  /// After a pull of bags: sets `rows`, which are packed and may be `grad_rows()`, to the gradient
  /// of each key, and to zeros for a key without a row. It may hold any values.
  template <RealElement Sum>
  void write_gradients(Cpu& cpu, const char* op, const PushBagsArgs<Sum>& bags, Sum* rows) {
    Workspace work(cpu);
    KeyGradients<Sum>(work, op, state_, bags, /*strict=*/false).write(work, rows);
    for (Index row = 0; row < state_.distinct; ++row) {
      if (!state_.arrays.found[row]) std::fill_n(rows + row * state_.width, state_.width, Sum{});
    }
    if (rows == grad_rows<Sum>().data()) state_.has_gradients = true;
  }

  /// The same on all ranks of one pull. Ranks may only push together what they pulled together.
  std::uint64_t ticket() const { return state_.ticket; }

 private:
  friend class AnyKeyedTable;

  PullState state_;
};

class AnyKeyedTable {
 public:
  /// What a table holds beside its optimiser's state, as packed arrays that the caller owns.
  struct Contents {
    Index size = 0;
    KeyedPiece rows{};  // keys, weights and idle steps
    Index waiting = 0;
    KeyedPiece waiting_keys{};  // keys, counts and idle steps
  };

  /// An empty table of T. Only the type of `optimizer` matters.
  template <RealElement T>
  static AnyKeyedTable of(const AnyOptimizer& optimizer, const KeyedTableOptions& options) {
    const auto make = [&]<class Optimizer>(const Optimizer& /*settings*/) {
      return AnyKeyedTable(TableType::of<Optimizer, T>(), checked<SumType<T>>(options),
                           draw_row<Stored<T>>, KeyedStep<Optimizer, Stored<T>>::prepare);
    };
    return std::visit(make, optimizer);
  }

  /// For what can be read of a store: its options, its counts and its exports.
  const KeyedStore* operator->() const { return store_.get(); }

  /// For a checkpoint or a publisher. It follows this object, also if another is assigned to it.
  TableRef borrow() { return TableRef(store_); }

  Pull pull(AnyPulled& pulled, const PullRowsArgs& args) {
    return Pull(PullCall{borrow(), &pulled.state_, args, draw_});
  }

  /// For a table of T.
  template <RealElement T>
  Pull pull_bags(AnyPulled& pulled, const PullBagsArgs<T>& args) {
    return Pull(bags_call<Stored<T>>(borrow(), pulled.state_, args));
  }

  /// `optimizer` must have the table's type of optimiser.
  Push push(AnyPulled& pulled, const AnyOptimizer& optimizer) {
    return Push(PushCall{borrow(), &pulled.state_, optimizer, prepare_step_});
  }

  /// Whether a push by this rank would take the pull.
  bool can_push(const AnyPulled& pulled, Placement caller) const {
    const PullState& state = pulled.state_;
    return state.holds_a_pull() && state.has_gradients && !state.was_pushed &&
           state.table == store_->identity() && state.placement == caller;
  }

  /// `assign_rows`, for a table of T.
  template <RealElement T, Communicator C>
  void assign(Cpu& cpu, C& comm, const AssignRowsArgs<T>& args) {
    detail::assign<T>(cpu, comm, *store_, args);
  }

  /// `erase_rows`.
  template <Communicator C>
  Index erase(Cpu& cpu, C& comm, const EraseRowsArgs& args) {
    return detail::erase(cpu, comm, *store_, args);
  }

  Index evict(Index idle_steps) { return store_->evict(idle_steps); }

  /// Fills a new table with those keys of `contents` that belong to the share `own`, and with zero
  /// optimiser state. `contents` are the share `stored`, which must be `own` or the whole table.
  /// After an error the table is of no use.
  void import_contents(Cpu& cpu, const char* op, const Contents& contents, Index steps,
                       Placement stored, Placement own) {
    const auto& [size, rows, waiting, waiting_keys] = contents;
    const Index own_rows = count_own(rows, size, own);
    const Index own_waiting = count_own(waiting_keys, waiting, own);
    require_share(op, stored, own, own_rows + own_waiting == size + waiting);
    require_at_least(op, "idle steps", 0, {rows.idle_steps, to_size(size)});
    require_at_least(op, "idle steps", 0, {waiting_keys.idle_steps, to_size(waiting)});
    require_at_least(op, "a waiting key's count", 1, {waiting_keys.counts, to_size(waiting)});

    store_->reserve_import(op, own_rows, own_waiting, own_waiting);
    store_->restart(store_->options().seed, steps, own);
    import_own(op, rows, size, own, &KeyedStore::import_rows);
    Workspace work(cpu);
    const Index* const records = records_of(work, waiting_keys.keys, waiting);
    for (Index at = 0; at < waiting; ++at) {
      if (records[at] != no_record) refuse_repeated_key(op, waiting_keys.keys[at]);
    }
    import_own(op, waiting_keys, waiting, own, &KeyedStore::import_waiting);
  }

  /// Sets the optimiser's state of those of the keys that have a row. `state` is packed.
  void import_state(Cpu& cpu, std::span<const std::uint64_t> keys, const void* state) {
    Workspace work(cpu);
    store_->overwrite_state(records_of(work, keys.data(), std::ssize(keys)), std::ssize(keys),
                            static_cast<const std::byte*>(state));
  }

  /// Throws unless what was stored as the share `stored` can be loaded as the share `own`.
  static void require_share(const char* op, Placement stored, Placement own,
                            bool has_only_own_keys = true) {
    if (stored == Placement{}) return;
    if (stored != own) {
      fail<ShapeError>(op, "this is the share of rank ", stored.rank, " of ", stored.nranks,
                       ", but the process is rank ", own.rank, " of ", own.nranks,
                       "; load each share on the rank that saved it");
    }
    if (!has_only_own_keys) fail<ValueError>(op, "the share holds keys of another rank");
  }

 private:
  using PrepareStep = decltype(PushCall::prepare);
  using Import = Index (KeyedStore::*)(Index count, const KeyedPiece& piece);

  AnyKeyedTable(const TableType& type, const KeyedTableOptions& options, DrawRow draw,
                PrepareStep prepare_step)
      : store_(std::make_unique<KeyedStore>(type, options)),
        draw_(draw),
        prepare_step_(prepare_step) {}

  static bool owns(Placement own, std::uint64_t key) {
    return owner_of(key, own.nranks) == own.rank;
  }

  static Index count_own(const KeyedPiece& piece, Index count, Placement own) {
    return std::count_if(piece.keys, piece.keys + count,
                         [own](std::uint64_t key) { return owns(own, key); });
  }

  static void require_at_least(const char* op, const char* name, Index least,
                               std::span<const Index> values) {
    for (const Index value : values) {
      if (value < least)
        fail<ValueError>(op, name, " must be at least ", least, " (got ", value, ')');
    }
  }

  [[noreturn]] static void refuse_repeated_key(const char* op, std::uint64_t key) {
    fail<ValueError>(op, "the key ", key, " is listed twice");
  }

  const Index* records_of(Workspace& work, const std::uint64_t* keys, Index count) const {
    Index* const records = work.take<Index>(count);
    store_->find(work, keys, count, records);
    return records;
  }

  // Each run of this rank's keys is one piece, so nothing is copied twice.
  void import_own(const char* op, const KeyedPiece& all, Index count, Placement own,
                  Import import_piece) {
    for (Index first = 0, end = 0; first < count; first = ++end) {
      while (end < count && owns(own, all.keys[end])) ++end;
      if (first == end) continue;
      KeyedPiece run{.keys = all.keys + first, .idle_steps = all.idle_steps + first};
      if (all.counts != nullptr) run.counts = all.counts + first;
      if (all.weights != nullptr) {
        run.weights = static_cast<std::byte*>(all.weights) + first * store_->format().weights;
      }
      const Index imported = ((*store_).*import_piece)(end - first, run);
      if (imported < end - first) refuse_repeated_key(op, run.keys[imported]);
    }
  }

  std::unique_ptr<KeyedStore> store_;
  DrawRow draw_;
  PrepareStep prepare_step_;
};

}  // namespace rankops::detail
