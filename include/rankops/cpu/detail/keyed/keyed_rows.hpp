// One rank's share of a keyed table, as bytes: all that depends on no type and no other rank.
#pragma once

#include <chrono>

#include "rankops/cpu/detail/keyed/key_index.hpp"
#include "rankops/ops/keyed.hpp"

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

/// Rows of a table as packed arrays.
struct KeyedPiece {
  std::uint64_t* keys = nullptr;
  void* weights = nullptr;
  void* state = nullptr;
  Index* idle_steps = nullptr;  // the pushes since a row was made or last pushed
};

/// The rows fill the slots [0, size()). New ones are written after those, where they mean nothing
/// until `admit`, so that a call can fail up to its last moment and change nothing.
class KeyedRows {
 public:
  KeyedRows(const KeyedTableOptions& options, const RecordFormat& format)
      : options_(options), format_(format), records_(format.whole, most_rows()) {}

  const KeyedTableOptions& options() const { return options_; }
  const RecordFormat& format() const { return format_; }
  const RecordMap& records() const { return records_.map(); }
  Index size() const { return size_; }
  Index steps() const { return steps_; }
  Index bytes() const { return records_.bytes() + index_.bytes(); }
  std::uint64_t identity() const { return identity_; }

  /// Changes whenever a key may have left its slot.
  Index moves() const { return moves_; }
  Index loads() const { return loads_; }
  Placement placement() const { return placement_; }

  /// Throws if the rows here are another share of the keys.
  void require_placement(const char* op, Placement caller) const {
    if (size_ == 0 || caller == placement_) return;
    fail<ShapeError>(op, "the table holds the keys of rank ", placement_.rank, " of ",
                     placement_.nranks, ", but is used as rank ", caller.rank, " of ",
                     caller.nranks, "; a checkpoint moves a table to other ranks");
  }

  /// Sets slots[i] to the slot of keys[i], or to `no_slot`.
  void find(const std::uint64_t* keys, Index count, Index* slots) const {
    index_.find(records(), keys, count, slots);
  }

  /// Makes room for this many rows in all, or throws. It changes no row.
  void reserve(const char* op, Index rows) {
    if (rows > most_rows()) {
      fail<Error>(op, "the table is full: this rank would hold ", rows, " rows, but max_rows is ",
                  most_rows());
    }
    records_.reserve(rows);
    if (index_.has_room_for(rows)) return;
    index_.grow_for(rows);
    index_.add(records(), 0, size_);
  }

  /// Takes in the `count` records after the last row. They were reserved, and their keys are new.
  void admit(Index count, Placement placement) noexcept {
    if (count > 0) index_.add(records(), size_, size_ + count);
    size_ += count;
    placement_ = placement;
  }

  /// Counts the rows of these slots as used now.
  void use(const Index* slots, Index count) noexcept {
    const RecordMap map = records();
    for (Index at = 0; at < count; ++at) map.head(slots[at]).last_step = steps_;
  }

  void count_step() noexcept { ++steps_; }

  /// Drops the rows that have been idle for this many pushes, and fills their slots from the end.
  Index evict(Index idle_steps) noexcept {
    const RecordMap map = records();
    const auto is_idle = [&](Index slot) {
      return steps_ - map.head(slot).last_step >= idle_steps;
    };
    Index kept = size_;
    for (Index slot = 0; slot < kept; ++slot) {
      if (!is_idle(slot)) continue;
      for (--kept; kept > slot && is_idle(kept);) --kept;
      if (kept > slot) std::memcpy(map[slot], map[kept], to_size(format_.whole));
    }
    if (kept == size_) return 0;
    ++moves_;
    index_.clear();
    index_.add(map, 0, kept);
    return std::exchange(size_, kept) - kept;
  }

  /// Copies out the rows of the slots [first, first + count). Null arrays are left out.
  void read(Index first, Index count, const KeyedPiece& piece) const {
    const RecordMap map = records();
    for (Index at = 0; at < count; ++at) {
      const RecordHead& head = map.head(first + at);
      const auto* const record = reinterpret_cast<const std::byte*>(&head);
      if (piece.keys != nullptr) piece.keys[at] = head.key;
      if (piece.idle_steps != nullptr) piece.idle_steps[at] = steps_ - head.last_step;
      const auto copy = [&](void* to, Index offset, Index bytes) {
        if (to == nullptr) return;
        std::memcpy(static_cast<std::byte*>(to) + at * bytes, record + offset, to_size(bytes));
      };
      copy(piece.weights, sizeof(RecordHead), format_.weights);
      copy(piece.state, format_.state_offset, format_.state);
    }
  }

  /// Drops all rows and keeps their memory, for `append` to fill.
  void restart(std::uint64_t seed, Index steps, Placement placement) noexcept {
    options_.seed = seed;
    steps_ = steps;
    placement_ = placement;
    size_ = 0;
    ++moves_;
    ++loads_;
    index_.clear();
  }

  /// Adds rows that were reserved; null state or idle times are zeros. At a key that the table
  /// holds already it stops, and returns that key's place in the piece, and else `count`.
  Index append(Index count, const KeyedPiece& piece) noexcept {
    const RecordMap map = records();
    for (Index at = 0; at < count; ++at) {
      std::byte* const record = map[size_ + at];
      const Index idle = piece.idle_steps != nullptr ? piece.idle_steps[at] : 0;
      *reinterpret_cast<RecordHead*>(record) = {piece.keys[at], steps_ - idle};
      const auto copy = [&](const void* from, Index offset, Index bytes) {
        if (from == nullptr) return std::memset(record + offset, 0, to_size(bytes));
        return std::memcpy(record + offset, static_cast<const std::byte*>(from) + at * bytes,
                           to_size(bytes));
      };
      copy(piece.weights, sizeof(RecordHead), format_.weights);
      copy(piece.state, format_.state_offset, format_.state);
    }
    const Index added = index_.add_while_new(map, size_, size_ + count) - size_;
    size_ += added;
    return added;
  }

 private:
  Index most_rows() const {
    return options_.max_rows == dynamic ? most_keyed_rows
                                        : lesser(options_.max_rows, most_keyed_rows);
  }

  KeyedTableOptions options_;
  RecordFormat format_;
  Records records_;
  KeyIndex index_;
  Index size_ = 0;
  Index steps_ = 0;
  Index moves_ = 0;
  Index loads_ = 0;
  Placement placement_;
  std::uint64_t identity_ = serial_of(this);
};

}  // namespace rankops::detail
