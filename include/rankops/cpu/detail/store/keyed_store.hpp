// One rank's share of a keyed table, as bytes: all that depends on no type and no other rank.
//
// Edits, checkpoints and feeds use only its verbs: find, make, change, drop, export, import and
// watch. Pulls and pushes also reach the rows where they lie. A row is named by the number of its
// record, which holds until `moves()` changes.
#pragma once

#include <chrono>
#include <span>

#include "rankops/cpu/detail/store/rows_in_place.hpp"
#include "rankops/cpu/detail/store/waiting_keys.hpp"
#include "rankops/cpu/detail/tables/distinct_ids.hpp"

namespace rankops::detail {

/// Tells an object from all others of this process, also from earlier ones at its address.
inline std::uint64_t serial_of(const void* object) {
  const auto now = std::chrono::steady_clock::now().time_since_epoch().count();
  return mixed_bits(reinterpret_cast<std::uintptr_t>(object)) + static_cast<std::uint64_t>(now);
}

/// Whose share of the keys something is for.
struct Placement {
  int rank = 0;
  int nranks = 1;

  bool operator==(const Placement&) const = default;
};

/// The keys that all ranks name of this one's share, in rank order. One rank's keys all differ.
struct NamedKeys {
  const std::uint64_t* keys = nullptr;
  const Index* starts = nullptr;  // [P + 1]: where each rank's keys start
  Index count = 0;
  Index most = 0;  // what scratch is sized by; at least `count`
};

/// Writes a new row's weights.
using DrawRow = void (*)(const KeyedTableOptions& options, std::uint64_t key, std::byte* weights);

class KeyedStore {
 public:
  KeyedStore(const TableType& type, const KeyedTableOptions& options)
      : type_(type),
        options_(options),
        format_(type, options.width),
        rows_(format_.whole, options.when_full == WhenFull::evict, identity_),
        waiting_(options, identity_) {
    require(type.element != ElementType{ElementKind::real, 16} ||
                options.init_scale <= largest_half<HalfFormat::fp16>,
            "KeyedTable", "init_scale must be at most 65504 in fp16", "init_scale",
            options.init_scale);
  }

  const TableType& type() const { return type_; }
  const KeyedTableOptions& options() const { return options_; }
  const RecordFormat& format() const { return format_; }
  Index size() const { return rows_.size(); }
  Index waiting() const { return waiting_.size(); }
  Index steps() const { return steps_; }
  KeyedCounters counters() const { return counters_; }
  Index bytes() const { return rows_.bytes() + waiting_.bytes(); }
  Placement placement() const { return placement_; }
  Index moves() const { return rows_.moves(); }

  /// Differs between tables, and changes when one is restarted.
  std::uint64_t identity() const { return identity_; }

  /// Throws if this is another share of the table, even an empty one. What stores a table asks
  /// this, so that a share can never take the place of the whole.
  void require_placement(const char* op, Placement caller) const {
    if (caller == placement_ || (is_empty() && placement_.nranks == 1)) return;
    fail<ShapeError>(op, "the table holds the keys of rank ", placement_.rank, " of ",
                     placement_.nranks, ", but is used as rank ", caller.rank, " of ",
                     caller.nranks, "; a checkpoint moves a table to other ranks");
  }

  /// The same for training, in which an empty table may start anew on other ranks.
  void require_usable_as(const char* op, Placement caller) const {
    if (!is_empty()) require_placement(op, caller);
  }

  // Find.

  /// Sets records[i] to the record of keys[i], or to `no_record`. Returns whether all were found.
  bool find(Workspace& work, const std::uint64_t* keys, Index count, Index* records) const {
    return find_in(rows_, work, keys, count, records);
  }

  /// Where the records lie. Their payload starts with the weights. Valid until the next `prepare`.
  RecordMap rows() const { return rows_.map(); }

  // Make.

  /// As `find`, but also prepares a row for each key that is admitted, with the weights of `draw`.
  /// Without `draw`, all are admitted. It throws if the table is full, and changes nothing yet.
  Newcomers prepare(Workspace& work, const char* op, const NamedKeys& named, DrawRow draw,
                    Index* records) {
    Index* const unknown = work.take<Index>(named.most);
    const IdNumbering numbering(work, named.most, named.most);
    Newcomers fresh{.rows = work.take<Index>(named.most), .waited = work.take<Index>(named.most)};
    if (find(work, named.keys, named.count, records)) return fresh;

    // The rows that must stay are counted only if they can matter.
    Index staying = options_.when_full == WhenFull::evict ? 0 : size();
    if (options_.when_full == WhenFull::evict && named.count > most_rows()) {
      staying =
          numbering(records, named.count, [](Index record) { return record == no_record; }).count;
    }
    Index count = 0;
    for (Index at = 0; at < named.count; ++at) {
      unknown[count] = static_cast<Index>(named.keys[at]);
      count += records[at] == no_record ? 1 : 0;
    }
    const DistinctIds distinct = numbering(unknown, count, [](Index /*key*/) { return false; });
    fresh.count = distinct.count;
    fresh.keys = reinterpret_cast<const std::uint64_t*>(distinct.ids);
    find_in(waiting_, work, fresh.keys, fresh.count, fresh.waited);
    waiting_.decide(fresh, size(), /*admits_all=*/draw == nullptr);
    require_room(op, staying + fresh.new_rows);
    make_room(op, size() + fresh.new_rows, waiting() + fresh.new_waiting);
    write_new_rows(work, fresh, draw);
    for (Index at = 0, next = 0; next < count; ++at) {
      if (records[at] == no_record) records[at] = fresh.rows[distinct.numbers[next++]];
    }
    return fresh;
  }

  /// Takes in what was prepared, counts the named keys as used, and drops what is then too much.
  /// `records` follows the rows that this moves.
  void commit(Workspace& work, const NamedKeys& named, const Newcomers& fresh, Placement placement,
              Index* records) {
    for (int rank = 0; rank < placement.nranks; ++rank) {
      use_now(work, records + named.starts[rank], named.starts[rank + 1] - named.starts[rank]);
    }
    placement_ = placement;
    rows_.add(fresh.new_rows);
    rows_.note_uses(records, named.count);
    counters_.admitted += fresh.new_rows;
    counters_.evicted += greater(size() - most_rows(), 0);
    if (size() > most_rows()) drop_oldest_but(records, named.count);
    waiting_.commit(fresh, steps_);
  }

  // Change.

  /// Sets the weights of these rows, which may be prepared ones, and sets their state to zero.
  void overwrite(const Index* records, Index count, const std::byte* weights) noexcept {
    const RecordMap map = rows();
    for (Index at = 0; at < count; ++at, weights += format_.weights) {
      if (at + keys_ahead < count) __builtin_prefetch(map[records[at + keys_ahead]]);
      std::memcpy(map.payload(records[at]), weights, to_size(format_.weights));
      format_.zero_state(map[records[at]]);
    }
    rows_.watchers().note_changed(count, [records](Index at) { return records[at]; });
  }

  /// Sets the optimiser's state of these rows, which lies packed in `state`. It skips `no_record`.
  void overwrite_state(const Index* records, Index count, const std::byte* state) noexcept {
    const RowsInPlace changed = rows_to_step();
    for (Index at = 0; at < count && format_.state > 0; ++at, state += format_.state) {
      if (records[at] == no_record) continue;
      std::memcpy(changed[records[at]].state, state, to_size(format_.state));
    }
  }

  /// For a push, which steps rows where they lie, and ends with `count_step`.
  RowsInPlace rows_to_step() { return {rows(), format_, steps_ + 1}; }

  /// Ends a push, which has stepped these rows and noted their use.
  void count_step(const Index* records, Index count) noexcept {
    ++steps_;
    rows_.note_uses(records, count);
    rows_.watchers().note_changed(count, [records](Index at) { return records[at]; });
  }

  // Drop.

  /// Drops these keys, and returns how many had a row. `scratch` has room for `count`.
  Index erase(const std::uint64_t* keys, Index count, Index* scratch) noexcept {
    waiting_.find(keys, count, scratch);
    waiting_.drop(scratch, count);
    rows_.find(keys, count, scratch);
    const Index dropped = rows_.drop(scratch, count);
    counters_.erased += dropped;
    return dropped;
  }

  /// Drops the keys that have been idle for this many pushes, and returns how many had a row.
  Index evict(Index idle_steps) noexcept {
    waiting_.drop_idle(steps_ - idle_steps);
    const Index dropped = rows_.drop_idle(steps_ - idle_steps);
    counters_.evicted += dropped;
    return dropped;
  }

  // Export.

  /// Copies out the rows of the records [first, first + count).
  void export_rows(Index first, Index count, const KeyedPiece& piece) const {
    for (Index at = 0; at < count; ++at) {
      piece.copy_from_record(at, rows()[first + at], format_, steps_);
    }
  }

  /// The same for any records.
  void export_rows(std::span<const Index> records, const KeyedPiece& piece) const {
    for (Index at = 0; at < std::ssize(records); ++at) {
      if (at + keys_ahead < std::ssize(records))
        __builtin_prefetch(rows()[records[to_size(at + keys_ahead)]]);
      piece.copy_from_record(at, rows()[records[to_size(at)]], format_, steps_);
    }
  }

  /// Copies out the waiting keys [first, first + count).
  void export_waiting(Index first, Index count, const KeyedPiece& piece) const {
    waiting_.export_keys(first, count, piece, steps_);
  }

  // Import: reserve, restart, and then any number of pieces.

  /// Makes room for a whole new content, in which waiting keys come `waiting_piece` at a time at
  /// most. It throws if that has more than `max_rows`, and changes nothing.
  void reserve_import(const char* op, Index rows, Index waiting = 0, Index waiting_piece = 0) {
    require_room(op, rows);
    reserved_ = {rows, waiting_.room_to_import(waiting, waiting_piece)};
    make_room(op, reserved_.first, reserved_.second);
  }

  /// Drops all keys. It ends the pulls that were made before, and lets all watchers go.
  void restart(std::uint64_t seed, Index steps, Placement placement) noexcept {
    options_.seed = seed;
    steps_ = steps;
    placement_ = placement;
    counters_ = {};
    ++identity_;
    rows_.clear(reserved_.first);
    waiting_.clear(reserved_.second);
    reserved_ = {};
  }

  /// Returns `count`, unless it stopped at a key that has a row already.
  Index import_rows(Index count, const KeyedPiece& piece) noexcept {
    const RecordMap map = rows();
    for (Index first = 0; first < count; first += located_rows) {
      const Index some = lesser(located_rows, count - first);
      for (Index at = 0; at < some; ++at) {
        rows_.expect(piece.keys[first + at]);  // the wait for it then passes during the copy
        piece.copy_to_record(first + at, map[size() + at], format_, steps_);
      }
      if (const Index added = rows_.add_while_new(some); added < some) return first + added;
    }
    return count;
  }

  /// Returns `count`, unless it stopped at a key that waits already. The keys must have no rows,
  /// and their counts must be at least 1. With an `admit_after` of 1 they mean nothing, and are
  /// dropped.
  Index import_waiting(Index count, const KeyedPiece& piece) noexcept {
    return waiting_.import_keys(count, piece, steps_);
  }

  // Watch.

  /// Starts a record of the changes to the rows, which is kept for as long as the caller holds it.
  std::shared_ptr<Changes> watch() const { return rows_.watchers().add(size()); }

  /// Whether this record is of this table and complete. If not, anything may have changed.
  bool is_watched_by(const std::shared_ptr<Changes>& changes) const {
    return rows_.watchers().holds(changes);
  }

 private:
  static bool find_in(const KeyedRecords& set, Workspace& work, const std::uint64_t* keys,
                      Index count, Index* records) {
    std::atomic<bool> all_found = true;
    work.for_ranges(count, 30 * static_cast<Cycles>(count), [&](Range range) {
      if (set.find(keys + range.begin, range.size(), records + range.begin)) return;
      all_found.store(false, std::memory_order_relaxed);
    });
    return all_found;
  }

  bool is_empty() const { return size() + waiting() == 0; }

  Index most_rows() const {
    return options_.max_rows == dynamic ? most_keyed_rows
                                        : lesser(options_.max_rows, most_keyed_rows);
  }

  void require_room(const char* op, Index rows) const {
    if (rows <= most_rows()) return;
    fail<Error>(op, "the table is full: this rank would hold ", rows, " rows, but max_rows is ",
                most_rows());
  }

  void make_room(const char* op, Index rows, Index waiting) {
    if (greater(rows, waiting) > most_keyed_rows) {
      fail<Error>(op,
                  "the table is full: a rank holds at most 2^32 rows, and as many waiting keys");
    }
    rows_.reserve(rows);
    waiting_.reserve(waiting);
  }

  void write_new_rows(Workspace& work, const Newcomers& fresh, DrawRow draw) {
    const auto write = [&](Range range) {
      const RecordMap map = rows();
      for (Index at = range.begin; at < range.end; ++at) {
        if (fresh.rows[at] == no_record) continue;
        map.head(fresh.rows[at]) = {fresh.keys[at], steps_};
        if (draw != nullptr) draw(options_, fresh.keys[at], map.payload(fresh.rows[at]));
        format_.zero_state(map[fresh.rows[at]]);
      }
    };
    work.for_ranges(fresh.count, 8 * cycles_to_move(fresh.new_rows, format_.whole), write);
  }

  // The records differ from each other, so threads can share them.
  void use_now(Workspace& work, const Index* records, Index count) {
    work.for_ranges(count, 12 * static_cast<Cycles>(count), [&](Range range) {
      const RecordMap map = rows();
      const Index now = steps_;
      for (Index at = range.begin; at < range.end; ++at) {
        if (at + keys_ahead < range.end && records[at + keys_ahead] != no_record) {
          __builtin_prefetch(map[records[at + keys_ahead]], 1);
        }
        if (records[at] != no_record) map.head(records[at]).last_use = now;
      }
    });
  }

  void drop_oldest_but(Index* named, Index count) noexcept {
    rows_.drop_oldest(most_rows(), steps_);
    rows_.follow_moves(named, count);
    if (size() <= most_rows()) return;
    // All that are left were used in this very step, so the named rows are made to look younger.
    rows_.set_last_use(named, count, steps_ + 1);
    rows_.drop_oldest(most_rows(), steps_ + 1);
    rows_.follow_moves(named, count);
    rows_.set_last_use(named, count, steps_);
  }

  std::uint64_t identity_ = serial_of(this);
  TableType type_;
  KeyedTableOptions options_;
  RecordFormat format_;
  KeyedRecords rows_;
  WaitingKeys waiting_;
  Index steps_ = 0;
  KeyedCounters counters_;
  Placement placement_;
  std::pair<Index, Index> reserved_;  // for an import: rows, and waiting keys
};

}  // namespace rankops::detail
