// What has happened to a table's rows since someone last looked.
#pragma once

#include <algorithm>
#include <bit>
#include <concepts>
#include <deque>
#include <memory>
#include <mutex>
#include <vector>

#include "rankops/cpu/detail/store/records.hpp"

namespace rankops::detail {

/// One watcher's record of changes, which takes a bit for each row and 8 bytes for each dropped
/// key.
class Changes {
 public:
  /// The keys whose rows were dropped. One may be listed twice, or have a row again, which then
  /// counts as changed.
  const std::deque<std::uint64_t>& dropped_keys() const { return dropped_keys_; }

  /// How many rows were made, pushed or assigned.
  Index changed_rows() const {
    Index count = 0;
    for (const std::uint64_t word : bits_) count += std::popcount(word);
    return count;
  }

  /// Calls visit(record) for each of those, in ascending order.
  template <std::invocable<Index> Visit>
  void for_each_changed_row(const Visit& visit) const {
    for (Index word = 0; word < std::ssize(bits_); ++word) {
      for (std::uint64_t left = bits_[to_size(word)]; left != 0; left &= left - 1) {
        visit(64 * word + std::countr_zero(left));
      }
    }
  }

  /// Starts again from the table as it is now.
  void clear() noexcept {
    std::ranges::fill(bits_, 0);
    dropped_keys_.clear();
  }

 private:
  friend class Watchers;

  void reserve(Index rows) { bits_.resize(std::max(bits_.size(), to_size(ceil_div(rows, 64)))); }
  void mark(Index record) { bits_[to_size(record) / 64] |= bit_of(record); }

  // Returns whether it was marked.
  bool unmark(Index record) {
    std::uint64_t& word = bits_[to_size(record) / 64];
    return (std::exchange(word, word & ~bit_of(record)) & bit_of(record)) != 0;
  }

  static std::uint64_t bit_of(Index record) { return std::uint64_t{1} << (to_size(record) % 64); }

  std::vector<std::uint64_t> bits_;
  std::deque<std::uint64_t> dropped_keys_;
};

/// The `Changes` that a table keeps up to date. Without any, it records nothing.
class Watchers {
 public:
  /// Several threads may call `add` and `holds` at once.
  std::shared_ptr<Changes> add(Index rows) {
    auto changes = std::make_shared<Changes>();
    changes->reserve(rows);
    const std::lock_guard lock(mutex_);
    return list_.emplace_back(std::move(changes));
  }

  bool holds(const std::shared_ptr<Changes>& changes) {
    const std::lock_guard lock(mutex_);
    return std::ranges::find(list_, changes) != list_.end();
  }

  void clear() noexcept { list_.clear(); }

  void reserve(Index rows) {
    for (const auto& changes : list_) changes->reserve(rows);
  }

  /// Notes the records record_at(0) to record_at(count − 1), but for `no_record`.
  template <std::invocable<Index> RecordAt>
  void note_changed(Index count, const RecordAt& record_at) noexcept {
    std::erase_if(list_, is_abandoned);
    for (const auto& changes : list_) {
      for (Index at = 0; at < count; ++at) {
        if (const Index record = record_at(at); record != no_record) changes->mark(record);
      }
    }
  }

  void note_moved(Index from, Index to) noexcept {
    for (const auto& changes : list_) {
      if (changes->unmark(from)) changes->mark(to);
    }
  }

  /// A watcher whose list would pass `most_keys`, or cannot grow, is let go. It then has to read
  /// the whole table, which is always right.
  void note_dropped(Index record, std::uint64_t key, Index most_keys) noexcept {
    std::erase_if(list_, [=](const std::shared_ptr<Changes>& changes) {
      changes->unmark(record);
      try {
        changes->dropped_keys_.push_back(key);
      } catch (const std::bad_alloc&) {
        return true;
      }
      return is_abandoned(changes) || std::ssize(changes->dropped_keys_) > most_keys;
    });
  }

 private:
  static bool is_abandoned(const std::shared_ptr<Changes>& changes) {
    return changes.use_count() == 1;
  }

  std::mutex mutex_;
  std::vector<std::shared_ptr<Changes>> list_;
};

}  // namespace rankops::detail
