// The hash table from a key to the slot of its record, made for many keys at a time.
#pragma once

#include <bit>
#include <cstring>

#include "rankops/core/hash.hpp"
#include "rankops/cpu/detail/keyed/records.hpp"

namespace rankops::detail {

inline constexpr Index no_slot = -1;

/// One cache line of the index: up to 12 slots, each with 8 bits of its key's hash. The keys
/// themselves are in the records alone.
class KeyBucket {
 public:
  /// Bit 4·i is set if entry i may be for a key of this hash.
  std::uint64_t candidates(std::uint64_t hash) const {
    constexpr std::uint64_t ones = 0x010101010101U;
    const auto equal_tags = [wanted = ones * tag_of(hash)](std::uint64_t word) {
      const std::uint64_t difference = word ^ wanted;
      return (difference - ones) & ~difference & (ones << 7U);
    };
    return equal_tags(words_[0]) >> 7U | equal_tags(words_[1]) >> 3U;
  }

  /// The slot of the first of some `candidates`.
  Index slot_of(std::uint64_t some) const { return slots_[std::countr_zero(some) / 4]; }

  /// Whether a key of this hash may have found the bucket full, and gone on to the next.
  bool was_passed_by(std::uint64_t hash) const { return (words_[0] & passing_bit(hash)) != 0; }

  /// Returns whether there was room.
  bool add(std::uint64_t hash, Index slot) {
    const std::uint64_t count = words_[1] >> tag_bits;
    if (count == capacity) {
      words_[0] |= passing_bit(hash);
      return false;
    }
    words_[count % 2] |= tag_of(hash) << (count / 2 * 8);
    words_[1] += std::uint64_t{1} << tag_bits;
    slots_[count] = static_cast<std::uint32_t>(slot);
    return true;
  }

 private:
  static constexpr std::uint64_t capacity = 12;
  static constexpr unsigned tag_bits = 48;

  /// Above 1: 0 is an empty entry, which `candidates` could also take for a 1.
  static std::uint64_t tag_of(std::uint64_t hash) { return 2 + ((hash & 0xFFFFU) * 254 >> 16U); }

  static std::uint64_t passing_bit(std::uint64_t hash) {
    return std::uint64_t{1} << (tag_bits + (hash >> 16U) % 16);
  }

  // The tags of the even and of the odd entries. Above them lie the passing bits, and the count.
  std::uint64_t words_[2];
  std::uint32_t slots_[capacity];
};

/// Keys are never taken out one by one: the index is built again from the records.
class KeyIndex {
 public:
  Index bytes() const { return memory_.bytes(); }
  bool has_room_for(Index keys) const { return keys <= size_ * fullest; }

  /// An empty index with room for more than `keys`.
  void grow_for(Index keys) {
    const Index size = ceil_div(keys, emptiest);
    memory_ = Pages(size * bytes_of<KeyBucket>);
    size_ = size;
    // No result depends on the salt, and no keys can be made to collide without knowing it.
    salt_ = mixed_bits(reinterpret_cast<std::uintptr_t>(memory_.data()));
    clear();
  }

  void clear() {
    if (size_ > 0) std::memset(memory_.data(), 0, to_size(memory_.bytes()));
  }

  /// Enters the records of the slots [first, end), whose keys are not here yet.
  void add(const RecordMap& records, Index first, Index end) {
    add_until(records, first, end, [](Index /*slot*/) { return false; });
  }

  /// The same up to the first whose key is here already. Returns its slot, or `end`.
  Index add_while_new(const RecordMap& records, Index first, Index end) {
    return add_until(records, first, end, [records, probe = probe()](Index slot) {
      return probe.search(records, records.head(slot).key) != no_slot;
    });
  }

  /// Sets slots[i] to the slot of keys[i], or to `no_slot`. A search waits for memory twice, for a
  /// bucket and for a record, so three stages work on different keys at once.
  void find(const RecordMap records, const std::uint64_t* keys, Index count, Index* slots) const {
    if (size_ == 0) {
      for (Index at = 0; at < count; ++at) slots[at] = no_slot;
      return;
    }
    const Probe probe = this->probe();
    std::uint64_t hashes[ahead];
    const RecordHead* guesses[ahead];
    for (Index next = 0; next < count + 2 * ahead; ++next) {
      std::uint64_t& hash = hashes[to_size(next) % ahead];
      const RecordHead*& guess = guesses[to_size(next) % ahead];
      if (const Index at = next - 2 * ahead; at >= 0) {
        if (guess == nullptr || guess->key != keys[at]) slots[at] = probe.search(records, keys[at]);
      }
      if (const Index at = next - ahead; is_below(at, count)) {
        const KeyBucket& bucket = *probe.home(hash);
        const std::uint64_t candidates = bucket.candidates(hash);
        guess = candidates != 0 ? &records.head(slots[at] = bucket.slot_of(candidates)) : nullptr;
        __builtin_prefetch(guess != nullptr ? static_cast<const void*>(guess) : &bucket + 1);
      }
      if (next < count) hash = probe.prefetched_hash(keys[next]);
    }
  }

 private:
  // Keys in an average bucket. At the fullest, 1 key in 60 is not in its own; at the emptiest, a
  // key takes 12.8 bytes.
  static constexpr Index fullest = 8;
  static constexpr Index emptiest = 5;
  // Keys between one stage and the next. On a Zen 3 this was 1.1 times as fast as taking blocks of
  // 64 to 1,024 keys through one stage after another, and twice as fast as no prefetching.
  static constexpr Index ahead = 32;

  struct Probe {
    KeyBucket* buckets;
    Index size;
    std::uint64_t salt;

    KeyBucket* home(std::uint64_t hash) const { return buckets + hash_below(hash, size); }

    KeyBucket* after(KeyBucket* bucket) const {
      return bucket + 1 == buckets + size ? buckets : bucket + 1;
    }

    std::uint64_t prefetched_hash(std::uint64_t key) const {
      const std::uint64_t hash = mixed_bits(key + salt);
      __builtin_prefetch(home(hash));
      return hash;
    }

    void add(std::uint64_t hash, Index slot) const {
      for (KeyBucket* bucket = home(hash); !bucket->add(hash, slot);) bucket = after(bucket);
    }

    // It ends, because some bucket is not full, and so was never passed.
    Index search(const RecordMap& records, std::uint64_t key) const {
      const std::uint64_t hash = mixed_bits(key + salt);
      for (KeyBucket* bucket = home(hash);; bucket = after(bucket)) {
        for (std::uint64_t left = bucket->candidates(hash); left != 0; left &= left - 1) {
          if (records.head(bucket->slot_of(left)).key == key) return bucket->slot_of(left);
        }
        if (!bucket->was_passed_by(hash)) return no_slot;
      }
    }
  };

  Probe probe() const { return {memory_.data<KeyBucket>(), size_, salt_}; }

  template <class Stops>
  Index add_until(const RecordMap records, Index first, Index end, const Stops stops) {
    const Probe probe = this->probe();
    std::uint64_t hashes[ahead];
    for (Index next = first; next < end + ahead; ++next) {
      std::uint64_t& hash = hashes[to_size(next) % ahead];
      if (const Index slot = next - ahead; slot >= first) {
        if (stops(slot)) return slot;
        probe.add(hash, slot);
      }
      if (next + ahead < end) __builtin_prefetch(records[next + ahead]);
      if (next < end) hash = probe.prefetched_hash(records.head(next).key);
    }
    return end;
  }

  Pages memory_;
  Index size_ = 0;
  std::uint64_t salt_ = 0;
};

}  // namespace rankops::detail
