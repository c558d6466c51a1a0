// The hash table from a key to the number of its record, made for many keys at a time.
//
// It grows without a pause. Buckets are in the order of their hashes, so a larger array takes over
// from the smaller one front to back, a few buckets for each new key. A hash says which of the two
// holds its key, and the smaller one's memory is given back as the front moves on.
#pragma once

#include <algorithm>
#include <memory>

#include "rankops/cpu/detail/store/key_probe.hpp"

namespace rankops::detail {

/// With atomic cells, other threads may search it while keys are added and removed, but not while
/// it grows.
template <template <class> class Cell = std::type_identity_t>
class KeyIndex {
 public:
  using Probe = KeyProbe<Cell>;

  /// No result depends on `salt`, and no keys can be made to collide without knowing it.
  explicit KeyIndex(std::uint64_t salt) : salt_(salt) {}

  Index bytes() const { return (zeroed_ + old_.size - moved_) * bytes_of<Bucket>; }
  bool has_room_for(Index keys) const { return keys <= full(current_.size); }
  bool is_far_too_large_for(Index keys) const { return 2 * size_for(keys) < current_.size; }

  /// Valid until the next `reserve` or `clear`. The index must have some room.
  Probe probe(const RecordMap& records) const {
    return {records, buckets_of(current_), current_.size, buckets_of(old_), old_.size, moved_,
            salt_};
  }

  /// Makes room for this many keys in all, in time that is proportional to those that are new.
  void reserve(const RecordMap& records, Index keys) {
    move_front(records, keys);
    if (old_.size > 0 || has_room_for(keys)) return;
    Buckets larger{Pages(size_for(keys) * bytes_of<Bucket>), size_for(keys)};
    old_ = std::exchange(current_, std::move(larger));
    zeroed_ = 0;
    if (old_.size == 0) zero_up_to(current_.size);
    move_front(records, keys);
  }

  /// Forgets all keys. If it has far more room than for `keys`, it gives that back to the system.
  void clear(Index keys) noexcept {
    drop_old();
    if (is_far_too_large_for(keys)) {
      current_.size = size_for(keys);
      current_.memory.give_back(current_.size * bytes_of<Bucket>, current_.memory.bytes());
    }
    zeroed_ = 0;
    zero_up_to(current_.size);
  }

  /// Enters the records [first, end), whose keys are new.
  void add(const RecordMap records, Index first, Index end) noexcept {
    with_buckets(records, first, end, std::identity(),
                 [](const Probe& probe, Index record, std::uint64_t hash) {
                   probe.add(hash, record);
                   return true;
                 });
  }

  /// The same, up to the first whose key is there already. Returns that, or `end`.
  Index add_while_new(const RecordMap records, Index first, Index end) noexcept {
    return with_buckets(records, first, end, std::identity(),
                        [](const Probe& probe, Index record, std::uint64_t hash) {
                          // Nearly always the key's own bucket shows that it is new, and has room.
                          Bucket& home = *probe.home(hash);
                          if (home.add_if_unlike(hash, record)) [[likely]] {
                            return true;
                          }
                          if (probe.search(key_in(probe.records[record])).number != no_record)
                            return false;
                          probe.add(hash, record);
                          return true;
                        });
  }

  /// Takes out these records, which differ from each other.
  void remove(const RecordMap records, const Index* listed, Index count) noexcept {
    const auto record_at = [listed](Index at) { return listed[at]; };
    with_buckets(records, 0, count, record_at,
                 [](const Probe& probe, Index record, std::uint64_t hash) {
                   probe.remove(hash, record);
                   return true;
                 });
  }

  /// Sets found[i] to the record of keys[i], or to `no_record`, and returns whether all were found.
  bool find(const RecordMap records, const std::uint64_t* keys, Index count, Index* found) const {
    if (current_.size == 0) {
      std::fill_n(found, count, no_record);
      return count == 0;
    }
    const Probe probe = this->probe(records);
    bool all_found = true;
    const auto key_at = [keys](Index at) { return keys[at]; };
    const Index reach = probe.row_reach();
    probe.with_guesses(count, reach, key_at, [=, &probe, &all_found](Index at, FoundRecord guess) {
      if (guess.address == nullptr || key_in(guess.address) != keys[at]) [[unlikely]] {
        guess = probe.search(keys[at]);
        all_found = all_found && guess.number != no_record;
      }
      found[at] = guess.number;
    });
    return all_found;
  }

 private:
  using Bucket = KeyBucket<Cell>;

  static constexpr Index group = buckets_in_a_group;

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

  static Bucket* buckets_of(const Buckets& buckets) {
    return buckets.memory.template data<Bucket>();
  }

  // Calls goes_on(probe, record_at(i), its hash) for i from `first` on, when the record and its
  // bucket have been prefetched. Returns the i at which that was false, or `end`.
  template <class RecordAt, class GoesOn>
  Index with_buckets(const RecordMap records, Index first, Index end, const RecordAt record_at,
                     const GoesOn goes_on) const {
    const Probe probe = this->probe(records);
    std::uint64_t hashes[keys_ahead];
    for (Index next = first; next < end + keys_ahead; ++next) {
      std::uint64_t& hash = hashes[to_size(next) % keys_ahead];
      if (const Index at = next - keys_ahead; at >= first && !goes_on(probe, record_at(at), hash))
        return at;
      if (next + keys_ahead < end) __builtin_prefetch(records[record_at(next + keys_ahead)]);
      if (next < end) {
        hash = probe.hash_of(key_in(records[record_at(next)]));
        __builtin_prefetch(probe.home(hash));
      }
    }
    return end;
  }

  // Moves buckets from the old array to the current one: 9 for every 8 keys that have come since
  // the old one was full. So it is empty before it could hold 8.2 keys in a bucket.
  void move_front(const RecordMap& records, Index keys) noexcept {
    if (old_.size == 0) return;
    const auto whole_pages = [](Index buckets) {
      return buckets * bytes_of<Bucket> / Pages::huge * Pages::huge;
    };
    const Index given_back = whole_pages(moved_);
    const Index end = lesser((keys - full(old_.size)) * 9 / 8, old_.size);
    while (moved_ < end) move_group(records);
    old_.memory.give_back(given_back, whole_pages(moved_));
    if (moved_ == old_.size) drop_old();
  }

  void move_group(const RecordMap records) noexcept {
    const Index first = std::exchange(moved_, lesser(moved_ + group, old_.size));
    zero_up_to(lesser(round_up(moved_ * current_.size / old_.size + 1, group), current_.size));
    const Probe probe = this->probe(records);
    probe.for_each_record(probe.old + first, moved_ - first, [&](Index record) {
      probe.add(probe.hash_of(key_in(records[record])), record);
    });
  }

  void zero_up_to(Index end) noexcept {
    std::uninitialized_value_construct(buckets_of(current_) + zeroed_, buckets_of(current_) + end);
    zeroed_ = end;
  }

  void drop_old() noexcept {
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
