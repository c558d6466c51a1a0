// The searches and changes of a hash table of keys, for a trainer's table and a server's alike.
#pragma once

#include <concepts>

#include "rankops/core/hash.hpp"
#include "rankops/cpu/detail/kernels/memory.hpp"
#include "rankops/cpu/detail/store/key_bucket.hpp"
#include "rankops/cpu/detail/store/records.hpp"

namespace rankops::detail {

/// A key that finds its bucket full goes round the others of its group, so groups can be moved one
/// by one. A group has room for 768 keys, which is eleven deviations above the most that it
/// expects.
inline constexpr Index buckets_in_a_group = 64;

/// A record by its number and its address. Default-constructed, it is none.
struct FoundRecord {
  Index number = no_record;
  std::byte* address = nullptr;
};

/// A view of a `KeyIndex` and its records. Loops copy it, to keep it in registers.
template <template <class> class Cell>
struct KeyProbe {
  using Bucket = KeyBucket<Cell>;

  /// A key's record, and the cell that named it. That is null if the key is not there.
  struct Entry : FoundRecord {
    Cell<std::uint32_t>* cell = nullptr;
  };

  std::uint64_t hash_of(std::uint64_t key) const { return mixed_bits(key + salt); }

  Bucket* home(std::uint64_t hash) const {
    const Place place = place_of(hash);
    return place.buckets + place.at;
  }

  Entry search(std::uint64_t key) const {
    const std::uint64_t hash = hash_of(key);
    Entry found;
    walk(hash, [&](Bucket& bucket) {
      for (auto left = bucket.candidates(hash); left != 0; left &= left - 1) {
        const Index record = std::uint32_t{bucket.record_of(left)};
        if (key_in(records[record]) != key) continue;
        found = {{record, records[record]}, &bucket.record_of(left)};
        return true;
      }
      return !bucket.was_passed();
    });
    return found;
  }

  /// The `reach` for a search whose rows are read next, which takes in a second cache line.
  Index row_reach() const { return lesser(records.record_bytes - 1, cache_line); }

  /// Calls visit(i, guess) for each i < count, where `guess` is none or likely the record of
  /// key_at(i), and has been prefetched as far as its byte `reach`. A search waits for a bucket and
  /// then for a record, so three stages work on different keys, and each takes `Burst` of them in
  /// its turn.
  template <Index Burst = 1, std::invocable<Index> KeyAt, std::invocable<Index, FoundRecord> Visit>
  void with_guesses(Index count, Index reach, const KeyAt key_at, const Visit visit) const {
    static_assert(keys_ahead % Burst == 0);
    const KeyProbe probe = *this;
    struct Search {
      std::uint64_t hash;
      Bucket* home;
      FoundRecord guess;
    } searches[keys_ahead];
    for (Index next = 0; next < count + 2 * keys_ahead; next += Burst) {
      Search* const own = searches + to_size(next) % keys_ahead;
      const auto for_burst = [=](Index first, const auto& step) __attribute__((always_inline)) {
        if (!is_below(first, count)) return;
        const Index keys = Burst == 1 ? 1 : lesser(count - first, Burst);
        for (Index at = 0; at < keys; ++at) step(first + at, own[at]);
      };
      for_burst(next - 2 * keys_ahead, [&](Index at, const Search& its) { visit(at, its.guess); });

      // The prefetches have loops of their own, in which the processor overlaps their page walks.
      for_burst(next - keys_ahead,
                [&](Index /*at*/, Search& its) { its.guess = probe.guess(*its.home, its.hash); });
      for_burst(
          next - keys_ahead, [&](Index /*at*/, const Search& its) __attribute__((always_inline)) {
            const void* const wanted =
                its.guess.address != nullptr ? static_cast<void*>(its.guess.address) : its.home + 1;
            prefetch_past(wanted, 0);
            if (reach > 0) prefetch_past(wanted, reach);
          });

      for_burst(next, [&](Index at, Search& its) {
        its.home = probe.home(its.hash = probe.hash_of(key_at(at)));
      });
      for_burst(next, [](Index /*at*/, const Search& its)
                          __attribute__((always_inline)) { prefetch_past(its.home, 0); });
    }
  }

  /// Enters the record of a key that is not there.
  void add(std::uint64_t hash, Index record) const {
    walk(hash, [=](Bucket& bucket) { return bucket.add(hash, record); });
  }

  /// Takes out a key that is there with this record.
  void remove(std::uint64_t hash, Index record) const {
    walk(hash, [=](Bucket& bucket) { return bucket.remove(hash, record); });
  }

  /// Follows a key from one record to another.
  void renumber(std::uint64_t hash, Index from, Index to) const {
    walk(hash, [=](Bucket& bucket) {
      const auto entry = bucket.entry_of(hash, from);
      if (entry != 0) bucket.record_of(entry) = static_cast<std::uint32_t>(to);
      return entry != 0;
    });
  }

  /// Calls visit(record) for the entries of `count` buckets, when the record has been prefetched.
  template <std::invocable<std::uint32_t> Visit>
  void for_each_record(const Bucket* buckets, Index count, const Visit& visit) const {
    std::uint32_t listed[buckets_in_a_group * Bucket::capacity];
    for (Index at = 0; at < count;) {
      Index found = 0;
      for (const Index end = lesser(at + buckets_in_a_group, count); at < end; ++at) {
        found += buckets[at].list(listed + found);
      }
      for (Index next = 0; next < found; ++next) __builtin_prefetch(records[listed[next]]);
      for (Index next = 0; next < found; ++next) visit(listed[next]);
    }
  }

  RecordMap records;
  Bucket* current = nullptr;
  Index size = 0;
  Bucket* old = nullptr;  // while the index grows, those from `moved` on still hold their keys
  Index old_size = 0;
  Index moved = 0;
  std::uint64_t salt = 0;

 private:
  struct Place {
    Bucket* buckets;
    Index size;
    Index at;
  };

  Place place_of(std::uint64_t hash) const {
    if (old_size > 0) [[unlikely]] {
      const Index at = hash_below(hash, old_size);
      if (at >= moved) return {old, old_size, at};
    }
    return {current, size, hash_below(hash, size)};
  }

  // Visits the buckets in which a key of this hash may lie, until `is_done`.
  template <std::predicate<Bucket&> IsDone>
  void walk(std::uint64_t hash, const IsDone& is_done) const {
    const Place place = place_of(hash);
    const Index mask = lesser(place.size, buckets_in_a_group) - 1;
    for (Index step = 0; step <= mask; ++step) {
      if (is_done(place.buckets[(place.at & ~mask) | ((place.at + step) & mask)])) return;
    }
  }

  FoundRecord guess(Bucket& bucket, std::uint64_t hash) const {
    const auto entries = bucket.candidates(hash);
    if (entries == 0) return {};
    const Index record = std::uint32_t{bucket.record_of(entries)};
    return {record, records[record]};
  }
};

}  // namespace rankops::detail
