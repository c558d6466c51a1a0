// A set of keys with a record each. A table has two: for its rows, and for its waiting keys.
#pragma once

#include <optional>

#include "rankops/cpu/detail/store/ages.hpp"
#include "rankops/cpu/detail/store/changes.hpp"
#include "rankops/cpu/detail/store/key_index.hpp"

namespace rankops::detail {

/// The records [0, size()) exist. New ones are written after those, where they mean nothing until
/// `add`. Only `reserve` can fail, so a call can give up until its last moment and change nothing.
class KeyedRecords {
 public:
  /// Only one that is `ordered` can `drop_oldest`.
  KeyedRecords(Index record_bytes, bool ordered, std::uint64_t salt)
      : records_(record_bytes), index_(salt) {
    if (ordered) ages_.emplace();
  }

  Index size() const { return size_; }
  Index bytes() const { return records_.bytes() + index_.bytes() + (ages_ ? ages_->bytes() : 0); }
  RecordMap map() const { return records_.map(); }
  Watchers& watchers() const { return watchers_; }

  /// Changes whenever a key may have lost its record, or got another.
  Index moves() const { return moves_; }

  /// Sets records[i] to the record of keys[i], or to `no_record`. Returns whether all were found.
  bool find(const std::uint64_t* keys, Index count, Index* records) const {
    return index_.find(map(), keys, count, records);
  }

  /// Starts to fetch the place of a key that will be added. There must be room for it.
  [[gnu::always_inline]] void expect(std::uint64_t key) const {
    const auto probe = index_.probe(map());
    __builtin_prefetch(probe.home(probe.hash_of(key)));
  }

  /// Makes room for this many records in all.
  void reserve(Index count) {
    records_.reserve(count);
    if (ages_) ages_->reserve(count);
    watchers_.reserve(count);
    index_.reserve(map(), count);
  }

  /// Takes in the `count` records after the last, whose keys are new.
  void add(Index count) noexcept {
    index_.add(map(), size_, size_ + count);
    count_added(count);
  }

  /// The same, but stops at a key that it holds already. Returns how many it took.
  Index add_while_new(Index count) noexcept {
    return count_added(index_.add_while_new(map(), size_, size_ + count) - size_);
  }

  /// Must follow when the `last_use` of these records has risen. `no_record` is skipped.
  void note_uses(const Index* records, Index count) noexcept {
    for (Index at = 0; ages_ && at < count; ++at) {
      if (records[at] != no_record) ages_->note_use(map(), size_, records[at]);
    }
  }

  /// Sets the `last_use` of these records to any value, one by one. `no_record` is skipped.
  void set_last_use(const Index* records, Index count, Index step) noexcept {
    for (Index at = 0; at < count; ++at) {
      if (records[at] != no_record) set_last_use(records[at], step);
    }
  }

  /// Drops these records, among which may be repeats and `no_record`, and returns how many they
  /// were. It overwrites the list.
  Index drop(Index* records, Index count) noexcept {
    Index distinct = 0;
    for (Index at = 0; at < count; ++at) {
      if (records[at] == no_record || map().head(records[at]).last_use == doomed) continue;
      set_last_use(records[distinct++] = records[at], doomed);
    }
    drop_doomed(records, distinct);
    return distinct;
  }

  /// Drops the oldest records until `most` are left, but only those last used before `step`.
  void drop_oldest(Index most, Index step) noexcept {
    const auto goes_on = [&](Index left) { return left > most && ages_->oldest().last_use < step; };
    while (goes_on(size_)) {
      Index records[located_rows];
      Index count = 0;
      while (count < located_rows && goes_on(size_ - count)) {
        set_last_use(records[count++] = ages_->oldest().record, doomed);
      }
      drop_doomed(records, count);
    }
  }

  /// Updates the numbers of records that `drop_oldest` has kept, but may have moved.
  void follow_moves(Index* records, Index count) const noexcept {
    for (Index at = 0; at < count; ++at) {
      while (records[at] >= size_) records[at] = static_cast<Index>(map().head(records[at]).key);
    }
  }

  /// Drops all records last used at or before `step`, and gives their memory back. It reads all
  /// records, and returns how many it dropped.
  Index drop_idle(Index step) noexcept {
    const RecordMap records = map();
    const auto drops = [&](Index record) {
      const bool is_idle = records.head(record).last_use <= step;
      if (is_idle) note_dropped(record);
      return is_idle;
    };
    Index kept = size_;
    for (Index record = 0; record < kept; ++record) {
      if (!drops(record)) continue;
      for (--kept; kept > record && drops(kept);) --kept;
      if (kept > record) move(kept, record);
    }
    const Index before = std::exchange(size_, kept);
    records_.shrink(kept);
    if (kept == before) return 0;
    index_.clear(kept);
    index_.add(map(), 0, kept);
    if (ages_) ages_->update(map(), kept, 0, before);
    ++moves_;
    return before - kept;
  }

  /// Drops all records and watchers, and keeps the room that was reserved for `count` records.
  void clear(Index count) noexcept {
    if (ages_) ages_->update(map(), 0, 0, size_);
    size_ = 0;
    records_.shrink(count);
    index_.clear(count);
    watchers_.clear();
    ++moves_;
  }

 private:
  // The `last_use` of a record that is about to go.
  static constexpr Index doomed = max_index;

  Index count_added(Index count) noexcept {
    const Index first = std::exchange(size_, size_ + count);
    if (ages_ && count > 0) ages_->update(map(), size_, first, size_);
    watchers_.note_changed(count, [first](Index at) { return first + at; });
    return count;
  }

  void set_last_use(Index record, Index step) noexcept {
    map().head(record).last_use = step;
    if (ages_) ages_->update(map(), size_, record, record + 1);
  }

  // A list of dropped keys is kept while it is small, or smaller than twice the rows.
  void note_dropped(Index record) noexcept {
    const Index most_keys = greater(Index{1} << 20U, size_ * map().record_bytes / 4);
    watchers_.note_dropped(record, map().head(record).key, most_keys);
  }

  // The old record keeps the new one's number in place of its key, for `follow_moves`.
  void move(Index from, Index to) noexcept {
    const RecordMap records = map();
    std::memcpy(records[to], records[from], to_size(records.record_bytes));
    records.head(from).key = to_size(to);
    watchers_.note_moved(from, to);
  }

  // The last records fill the gaps.
  void drop_doomed(const Index* gaps, Index count) noexcept {
    if (count == 0) return;
    const RecordMap records = map();
    index_.remove(records, gaps, count);
    for (Index at = 0; at < count; ++at) note_dropped(gaps[at]);
    const Index before = std::exchange(size_, size_ - count);
    const auto probe = index_.probe(records);
    const auto hash_of = [&](Index record) { return probe.hash_of(records.head(record).key); };
    for (Index at = 0, last = before - 1; at < count; ++at) {
      if (gaps[at] >= size_) continue;
      while (records.head(last).last_use == doomed) --last;
      if (last >= keys_ahead) __builtin_prefetch(probe.home(hash_of(last - keys_ahead)));
      probe.renumber(hash_of(last), last, gaps[at]);
      move(last--, gaps[at]);
      if (ages_) ages_->note_older(records, gaps[at]);
    }
    if (ages_) ages_->update(records, size_, size_, before);
    ++moves_;
  }

  Records records_;
  KeyIndex<> index_;
  std::optional<Ages> ages_;
  mutable Watchers watchers_;  // watching a table does not change it
  Index size_ = 0;
  Index moves_ = 0;
};

}  // namespace rankops::detail
