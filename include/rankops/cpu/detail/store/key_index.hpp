// The hash table from a key to the number of its record, made for many keys at a time.
//
// It grows without a pause. Buckets are in the order of their hashes, so a larger array takes over
// from the smaller one front to back, a few buckets for each new key. A hash says which of the two
// holds its key, and the smaller one's memory is given back as the front moves on.
#pragma once

#include <algorithm>

#include "rankops/core/hash.hpp"
#include "rankops/cpu/detail/store/key_bucket.hpp"
#include "rankops/cpu/detail/store/records.hpp"
#include "rankops/cpu/detail/tuning.hpp"

namespace rankops::detail {

class KeyIndex {
 public:
  /// No result depends on `salt`, and no keys can be made to collide without knowing it.
  explicit KeyIndex(std::uint64_t salt) : salt_(salt) {}

  Index bytes() const { return (zeroed_ + old_.size - moved_) * bytes_of<KeyBucket>; }

  /// Makes room for this many keys in all, in time that is proportional to those that are new.
  void reserve(const RecordMap& records, Index keys) {
    move_front(records, keys);
    if (old_.size > 0 || keys <= full(current_.size)) return;
    Buckets larger{Pages(size_for(keys) * bytes_of<KeyBucket>), size_for(keys)};
    old_ = std::exchange(current_, std::move(larger));
    zeroed_ = 0;
    if (old_.size == 0) zero_up_to(current_.size);
    move_front(records, keys);
  }

  /// Forgets all keys. If it has far more room than for `keys`, it gives that back to the system.
  void clear(Index keys) noexcept {
    drop_old();
    if (2 * size_for(keys) < current_.size) {
      current_.size = size_for(keys);
      current_.memory.give_back(current_.size * bytes_of<KeyBucket>, current_.memory.bytes());
    }
    zeroed_ = 0;
    zero_up_to(current_.size);
  }

  /// Enters the records [first, end), up to the first for which `stops`. Returns that, or `end`.
  template <std::predicate<Index> Stops>
  Index add(const RecordMap records, Index first, Index end, const Stops stops) noexcept {
    return with_buckets(records, first, end, std::identity(),
                        [=](const Probe& probe, Index record, std::uint64_t hash) {
                          if (stops(record)) return false;
                          probe.walk(hash,
                                     [=](KeyBucket& bucket) { return bucket.add(hash, record); });
                          return true;
                        });
  }

  /// Takes out these records, which differ from each other.
  void remove(const RecordMap records, const Index* listed, Index count) noexcept {
    const auto record_at = [listed](Index at) { return listed[at]; };
    with_buckets(records, 0, count, record_at,
                 [](const Probe& probe, Index record, std::uint64_t hash) {
                   probe.walk(hash, [=](KeyBucket& bucket) { return bucket.remove(hash, record); });
                   return true;
                 });
  }

  void prefetch(std::uint64_t key) const {
    const Probe probe = this->probe();
    __builtin_prefetch(probe.home(probe.hash_of(key)));
  }

  /// Follows a key from one record to another.
  void renumber(std::uint64_t key, Index from, Index to) noexcept {
    const Probe probe = this->probe();
    const std::uint64_t hash = probe.hash_of(key);
    probe.walk(hash, [=](KeyBucket& bucket) {
      const KeyBucket::Entries entry = bucket.entry_of(hash, from);
      if (entry != 0) bucket.record_of(entry) = static_cast<std::uint32_t>(to);
      return entry != 0;
    });
  }

  /// The record of one key, or `no_record`. The index must have some room.
  Index find(const RecordMap& records, std::uint64_t key) const {
    return probe().search(records, key);
  }

  /// Sets found[i] to the record of keys[i], or to `no_record`, and returns whether all were found.
  /// A search waits for memory twice, for a bucket and for a record, so three stages work on
  /// different keys at once.
  bool find(const RecordMap records, const std::uint64_t* keys, Index count, Index* found) const {
    if (current_.size == 0) {
      std::fill_n(found, count, no_record);
      return count == 0;
    }
    const Probe probe = this->probe();
    struct Search {
      std::uint64_t hash;
      KeyBucket* bucket;
      const RecordHead* guess;
    } searches[keys_ahead];
    bool all_found = true;
    for (Index next = 0; next < count + 2 * keys_ahead; ++next) {
      auto& [hash, bucket, guess] = searches[to_size(next) % keys_ahead];
      if (const Index at = next - 2 * keys_ahead;
          at >= 0 && (guess == nullptr || guess->key != keys[at])) {
        found[at] = probe.search(records, keys[at]);
        all_found = all_found && found[at] != no_record;
      }
      if (const Index at = next - keys_ahead; is_below(at, count)) {
        const KeyBucket::Entries entries = bucket->candidates(hash);
        guess = entries != 0 ? &records.head(found[at] = bucket->record_of(entries)) : nullptr;
        __builtin_prefetch(guess != nullptr ? static_cast<const void*>(guess) : bucket + 1);
      }
      if (next < count) {
        hash = probe.hash_of(keys[next]);
        __builtin_prefetch(bucket = probe.home(hash));
      }
    }
    return all_found;
  }

 private:
  // A key that finds its bucket full goes round the others of its group, so groups can be moved one
  // by one. A group has room for 768 keys, which is eleven deviations above the most that it
  // expects.
  static constexpr Index group = 64;

  // An array starts with 5 keys in a bucket, at 12.8 bytes a key. Its successor starts at 7.25, and
  // has taken over before 8.2.
  static Index full(Index buckets) { return buckets * 29 / 4; }
  static Index size_for(Index keys) {
    const Index buckets = greater(ceil_div(keys, 5), 1);
    return buckets > group ? round_up(buckets, group)
                           : static_cast<Index>(std::bit_ceil(to_size(buckets)));
  }

  struct Buckets {
    Pages memory;
    Index size = 0;  // a multiple of `group`, or a power of two below it
  };

  // What a search needs. Loops copy it, to keep it in registers.
  struct Probe {
    struct Place {
      KeyBucket* buckets;
      Index size;
      Index at;
    };

    std::uint64_t hash_of(std::uint64_t key) const { return mixed_bits(key + salt); }

    Place place_of(std::uint64_t hash) const {
      if (old_size > 0) [[unlikely]] {
        const Index at = hash_below(hash, old_size);
        if (at >= moved) return {old, old_size, at};
      }
      return {current, size, hash_below(hash, size)};
    }

    KeyBucket* home(std::uint64_t hash) const {
      const Place place = place_of(hash);
      return place.buckets + place.at;
    }

    /// Visits the buckets in which a key of this hash may lie, until `is_done`.
    template <std::predicate<KeyBucket&> IsDone>
    void walk(std::uint64_t hash, const IsDone& is_done) const {
      const Place place = place_of(hash);
      const Index mask = lesser(place.size, group) - 1;
      for (Index step = 0; step <= mask; ++step) {
        if (is_done(place.buckets[(place.at & ~mask) | ((place.at + step) & mask)])) return;
      }
    }

    Index search(const RecordMap& records, std::uint64_t key) const {
      const std::uint64_t hash = hash_of(key);
      Index found = no_record;
      walk(hash, [&](KeyBucket& bucket) {
        for (KeyBucket::Entries left = bucket.candidates(hash); left != 0; left &= left - 1) {
          if (records.head(bucket.record_of(left)).key != key) continue;
          found = bucket.record_of(left);
          return true;
        }
        return !bucket.was_passed();
      });
      return found;
    }

    KeyBucket* current;
    Index size;
    KeyBucket* old;
    Index old_size;
    Index moved;
    std::uint64_t salt;
  };

  Probe probe() const {
    return {current_.memory.data<KeyBucket>(),
            current_.size,
            old_.memory.data<KeyBucket>(),
            old_.size,
            moved_,
            salt_};
  }

  // Calls goes_on(probe, record_at(i), its hash) for i from `first` on, when the record and its
  // bucket have been prefetched. Returns the i at which that was false, or `end`.
  template <class RecordAt, class GoesOn>
  Index with_buckets(const RecordMap records, Index first, Index end, const RecordAt record_at,
                     const GoesOn goes_on) const {
    const Probe probe = this->probe();
    std::uint64_t hashes[keys_ahead];
    for (Index next = first; next < end + keys_ahead; ++next) {
      std::uint64_t& hash = hashes[to_size(next) % keys_ahead];
      if (const Index at = next - keys_ahead; at >= first && !goes_on(probe, record_at(at), hash))
        return at;
      if (next + keys_ahead < end) __builtin_prefetch(records[record_at(next + keys_ahead)]);
      if (next < end) {
        hash = probe.hash_of(records.head(record_at(next)).key);
        __builtin_prefetch(probe.home(hash));
      }
    }
    return end;
  }

  // Moves nine buckets for each eight keys that the old array is past full.
  void move_front(const RecordMap& records, Index keys) noexcept {
    if (old_.size == 0) return;
    const auto whole_pages = [](Index buckets) {
      return buckets * bytes_of<KeyBucket> / Pages::huge * Pages::huge;
    };
    const Index given_back = whole_pages(moved_);
    const Index end = lesser((keys - full(old_.size)) * 9 / 8, old_.size);
    while (moved_ < end) move_group(records);
    old_.memory.give_back(given_back, whole_pages(moved_));
    if (moved_ == old_.size) drop_old();
  }

  void move_group(const RecordMap records) noexcept {
    std::uint32_t listed[group * KeyBucket::capacity];
    Index count = 0;
    for (const Index end = lesser(moved_ + group, old_.size); moved_ < end; ++moved_) {
      count += old_.memory.data<KeyBucket>()[moved_].list(listed + count);
    }
    zero_up_to(lesser(round_up(moved_ * current_.size / old_.size + 1, group), current_.size));
    for (Index at = 0; at < count; ++at) __builtin_prefetch(records[listed[at]]);
    const Probe probe = this->probe();
    for (Index at = 0; at < count; ++at) {
      const std::uint64_t hash = probe.hash_of(records.head(listed[at]).key);
      probe.walk(hash, [&](KeyBucket& bucket) { return bucket.add(hash, listed[at]); });
    }
  }

  void zero_up_to(Index end) noexcept {
    std::fill(current_.memory.data<KeyBucket>() + zeroed_, current_.memory.data<KeyBucket>() + end,
              KeyBucket{});
    zeroed_ = end;
  }

  void drop_old() noexcept {
    old_.memory.give_back(0, old_.memory.bytes());
    old_ = {};
    moved_ = 0;
  }

  Buckets current_;
  Buckets old_;       // empty unless the index is growing
  Index moved_ = 0;   // the old buckets before this one have gone over
  Index zeroed_ = 0;  // the current buckets from this one on have not been touched yet
  std::uint64_t salt_;
};

}  // namespace rankops::detail
