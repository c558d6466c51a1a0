// The records of a served table, and which of them are free.
#pragma once

#include <algorithm>
#include <atomic>
#include <functional>

#include "rankops/core/error.hpp"
#include "rankops/cpu/detail/store/records.hpp"

namespace rankops::detail {

/// A number that one thread writes and many read. A reader that sees a value also sees all that was
/// written before it.
template <class T>
class OneWriter {
 public:
  operator T() const { return value_.load(std::memory_order_acquire); }

  void operator=(T value) { value_.store(value, std::memory_order_release); }
  void operator+=(T other) { *this = *this + other; }
  void operator-=(T other) { *this = *this - other; }
  void operator|=(T other) { *this = *this | other; }
  void operator&=(T other) { *this = *this & other; }

 private:
  std::atomic<T> value_{0};
};

using RecordNumber = std::uint32_t;
inline constexpr RecordNumber no_older_record = ~RecordNumber{0};

/// The start of a served record, which its row follows. The row is the key's from some *epoch* on.
/// A reader follows `older` until it finds a record that is no newer than its own epoch. Only
/// `older` changes while a reader can reach the record.
struct [[gnu::may_alias]] ServedHead {
  static constexpr std::uint32_t last_epoch = (1U << 31U) - 1;

  static ServedHead& at(std::byte* record) { return *reinterpret_cast<ServedHead*>(record); }

  static std::uint32_t stamp_of(std::uint32_t epoch, bool is_tombstone) {
    return epoch | (is_tombstone ? last_epoch + 1 : 0);
  }

  std::uint32_t epoch() const { return stamp & last_epoch; }

  /// The key was dropped, and the row means nothing.
  bool is_tombstone() const { return stamp > last_epoch; }

  std::byte* row() { return reinterpret_cast<std::byte*>(this + 1); }

  [[gnu::packed]] std::uint64_t key;
  std::uint32_t stamp;  // a tombstone's is above every epoch
  OneWriter<RecordNumber> older;
};

/// The free records stand in a queue, of which `take(n)` takes the first n. A refresh writes to
/// them before it takes them, and so has nothing to undo if it fails.
class ServedRecords {
 public:
  explicit ServedRecords(Index row_bytes)
      : records_(round_up(bytes_of<ServedHead> + row_bytes, alignof(ServedHead)),
                 Growth::in_place) {}

  /// Valid until the next `reserve`.
  RecordMap map() const { return records_.map(); }
  std::span<std::byte* const> chunks() const { return records_.chunks(); }
  ServedHead& operator[](Index record) const { return ServedHead::at(map()[record]); }

  Index used() const { return end_ - spare(); }

  /// How many are free, and lie before one that is used.
  Index spare() const { return std::ssize(spare_); }

  RecordNumber nth_free(Index nth) const {
    return nth < spare() ? spare_[to_size(spare() - 1 - nth)]
                         : static_cast<RecordNumber>(end_ + nth - spare());
  }

  /// Makes sure that `count` records are free.
  void reserve(Index count) {
    if (used() + count >= no_older_record) {
      fail<Error>("Subscriber::refresh", "a served table holds fewer than 2^32 rows");
    }
    records_.reserve(used() + count);
  }

  void take(Index count) noexcept {
    end_ += greater(count - spare(), 0);
    spare_.resize(to_size(greater(spare() - count, 0)));
  }

  /// Makes room for this many calls of `free`.
  void expect_to_free(Index count) { spare_.reserve(spare_.size() + to_size(count)); }
  void free(RecordNumber record) noexcept { spare_.push_back(record); }

  /// Puts the lowest free records first in the queue.
  void sort_free() noexcept {
    std::ranges::sort(spare_, std::greater());
    auto inside = spare_.begin();
    for (; inside != spare_.end() && *inside == end_ - 1; ++inside) --end_;
    spare_.erase(spare_.begin(), inside);
  }

  /// Gives the room after the last record that is in use back to the system.
  void give_back_end() {
    records_.shrink(end_);
    if (spare_.capacity() > 4 * spare_.size() + 1024) spare_ = std::vector(spare_);
  }

  /// Gives back the pages that hold only free records too. Call `sort_free` first.
  void give_back_gaps() noexcept {
    constexpr Index least_page = 4096;
    for (auto last = spare_.begin(), first = last; last != spare_.end(); last = ++first) {
      while (first + 1 != spare_.end() && first[1] + 1 == *first) ++first;
      if ((first - last + 1) * map().record_bytes >= least_page)
        records_.give_back(*first, Index{*last} + 1);
    }
  }

 private:
  Records records_;
  std::vector<RecordNumber> spare_;
  Index end_ = 0;  // the records from this one on are free too
};

}  // namespace rankops::detail
