// Admission: the keys that have been named too seldom to have a row, each with its count.
#pragma once

#include <bit>

#include "rankops/cpu/detail/store/keyed_piece.hpp"
#include "rankops/cpu/detail/store/keyed_records.hpp"
#include "rankops/ops/keyed.hpp"

namespace rankops::detail {

/// The distinct keys of a call that have no row, and what is to become of each.
struct Newcomers {
  Index count = 0;
  const std::uint64_t* keys = nullptr;
  Index* rows = nullptr;    // its new row, or `no_record` if it has to wait
  Index* waited = nullptr;  // its record among the waiting keys, or `no_record`
  Index new_rows = 0;
  Index new_waiting = 0;
};

/// A count stays below `admit_after`, and takes only the bytes that this needs.
class WaitingKeys : public KeyedRecords {
 public:
  WaitingKeys(const KeyedTableOptions& options, std::uint64_t salt)
      : KeyedRecords(bytes_of<RecordHead> + count_bytes(options), options.max_rows != dynamic,
                     salt),
        admit_after_(options.admit_after),
        count_bytes_(count_bytes(options)),
        most_(options.max_rows == dynamic ? max_index
                                          : 4 * lesser(options.max_rows, most_keyed_rows)) {}

  /// Decides who gets a row, and numbers those from `first_row` on. `waited` must be filled in.
  void decide(Newcomers& fresh, Index first_row, bool admits_all) const {
    for (Index at = 0; at < fresh.count; ++at) {
      const bool admitted = admits_all || count_of(fresh.waited[at]) + 1 >= admit_after_;
      fresh.rows[at] = admitted ? first_row + fresh.new_rows++ : no_record;
      fresh.new_waiting += !admitted && fresh.waited[at] == no_record ? 1 : 0;
    }
  }

  /// Counts the newcomers that have to wait, for which there must be room, and forgets those that
  /// got their row. If too many wait then, it forgets those that have been idle longest.
  void commit(const Newcomers& fresh, Index steps) noexcept {
    if (admit_after_ == 1) return;
    for (Index at = 0, next = size(); at < fresh.count; ++at) {
      if (fresh.rows[at] != no_record) continue;
      const Index record = std::exchange(fresh.waited[at], no_record);
      write(record != no_record ? record : next++, {fresh.keys[at], steps}, count_of(record) + 1);
      note_uses(&record, 1);
    }
    add(fresh.new_waiting);
    drop(fresh.waited, fresh.count);
    drop_oldest(most_, max_index);
  }

  void export_keys(Index first, Index count, const KeyedPiece& piece, Index steps) const {
    for (Index at = 0; at < count; ++at) {
      piece.set_head(at, map().head(first + at), steps);
      if (piece.counts != nullptr) piece.counts[at] = count_of(first + at);
    }
  }

  /// How many records an import of `count` keys needs, that come `piece` at a time at most.
  Index room_to_import(Index count, Index piece) const {
    return admit_after_ == 1 ? 0 : lesser(count - piece, most_) + piece;
  }

  Index import_keys(Index count, const KeyedPiece& piece, Index steps) noexcept {
    if (admit_after_ == 1) return count;
    for (Index at = 0; at < count; ++at) {
      write(size() + at, piece.head(at, steps), lesser(piece.counts[at], admit_after_ - 1));
    }
    const Index added = add_while_new(count);
    drop_oldest(most_, max_index);
    return added;
  }

 private:
  static Index count_bytes(const KeyedTableOptions& options) {
    return ceil_div(static_cast<Index>(std::bit_width(to_size(options.admit_after - 1))), 8);
  }

  // 0 for `no_record`.
  Index count_of(Index record) const {
    std::uint64_t count = 0;
    for (Index at = count_bytes_ - 1; record != no_record && at >= 0; --at) {
      count = count << 8U | std::to_integer<std::uint64_t>(map().payload(record)[at]);
    }
    return static_cast<Index>(count);
  }

  void write(Index record, const RecordHead& head, Index count) noexcept {
    map().head(record) = head;
    for (Index at = 0; at < count_bytes_; ++at) {
      map().payload(record)[at] = static_cast<std::byte>(count >> (8 * at));
    }
  }

  Index admit_after_;
  Index count_bytes_;
  Index most_;  // that may wait at the end of a call
};

}  // namespace rankops::detail
