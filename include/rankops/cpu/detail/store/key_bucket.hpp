// One cache line of the index of keys.
#pragma once

#include <bit>
#include <cstdint>

#include "rankops/core/index.hpp"

namespace rankops::detail {

/// Up to 12 entries, each the number of a record and a tag of 8 bits from its key's hash. The keys
/// themselves are in the records alone. A bucket of zeros is empty. Each number lies in a
/// `Cell`, which is atomic if other threads search the bucket while it changes.
template <template <class> class Cell>
class KeyBucket {
 public:
  static constexpr Index capacity = 12;

  /// A set of entries: bit 4·i stands for entry i.
  using Entries = std::uint64_t;

  /// The entries that may be for a key of this hash.
  Entries candidates(std::uint64_t hash) const { return with_tag(tag_of(hash)); }

  /// The record of the first of these entries.
  Cell<std::uint32_t>& record_of(Entries some) { return records_[first_of(some)]; }

  /// Whether the index holds a key that found this bucket full, and went on to the next.
  bool was_passed() const { return words_[0] >= one_passing; }

  /// Returns whether there was room. If not, the key counts as having passed.
  bool add(std::uint64_t hash, Index record) {
    const Entries empty = with_tag(0);
    if (empty == 0) {
      words_[0] += one_passing;
      return false;
    }
    const int entry = first_of(empty);
    records_[entry] = static_cast<std::uint32_t>(record);  // before a reader can see its tag
    words_[entry % 2] |= tag_of(hash) << shift_of(entry);
    return true;
  }

  /// Adds the entry if there is room, and no key of this hash can lie here or have passed.
  bool add_if_unlike(std::uint64_t hash, Index record) {
    return candidates(hash) == 0 && !was_passed() && with_tag(0) != 0 && add(hash, record);
  }

  /// Undoes `add`, and returns whether the record was here.
  bool remove(std::uint64_t hash, Index record) {
    const Entries found = entry_of(hash, record);
    if (found == 0) {
      words_[0] -= one_passing;
      return false;
    }
    const int entry = first_of(found);
    words_[entry % 2] &= ~(std::uint64_t{0xFF} << shift_of(entry));
    return true;
  }

  /// Entries of which the first is this record's, or none.
  Entries entry_of(std::uint64_t hash, Index record) const {
    Entries left = candidates(hash);
    while (left != 0 && records_[first_of(left)] != record) left &= left - 1;
    return left;
  }

  /// Writes the records of all entries to `to`, which has room for `capacity`, and returns how
  /// many.
  Index list(std::uint32_t* to) const {
    Index count = 0;
    for (int entry = 0; entry < capacity; ++entry) {
      to[count] = records_[entry];
      count += (words_[entry % 2] >> shift_of(entry) & 0xFFU) != 0 ? 1 : 0;
    }
    return count;
  }

 private:
  static constexpr std::uint64_t one_passing = std::uint64_t{1} << 48U;

  static int first_of(Entries some) { return std::countr_zero(some) / 4; }
  static int shift_of(int entry) { return entry / 2 * 8; }

  // Above 1, because 0 is an empty entry, and `with_tag` may mistake a tag for its neighbour.
  static std::uint64_t tag_of(std::uint64_t hash) { return 2 + ((hash & 0xFFFFU) * 254 >> 16U); }

  // Compares six bytes at a time. The first entry of the result is always right, and a later one
  // may differ from `tag` in its lowest bit.
  Entries with_tag(std::uint64_t tag) const {
    constexpr std::uint64_t ones = 0x010101010101U;
    const auto equal_bytes = [wanted = ones * tag](std::uint64_t word) {
      const std::uint64_t difference = word ^ wanted;
      return (difference - ones) & ~difference & (ones << 7U);
    };
    return equal_bytes(words_[0]) >> 7U | equal_bytes(words_[1]) >> 3U;
  }

  // The tags of the even and of the odd entries. Above the first six lies the count of passing
  // keys.
  Cell<std::uint64_t> words_[2];
  Cell<std::uint32_t> records_[capacity];
};

}  // namespace rankops::detail
