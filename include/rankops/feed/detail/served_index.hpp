// The hash table through which any number of threads find a served table's rows, while one changes
// it.
//
// It maps a key to its newest record. A record never changes while a reader can reach it. It says
// from which *epoch* on it holds, and names the record that it replaced, so a reader steps back
// until it finds one that is as old as its own epoch.
#pragma once

#include <atomic>
#include <memory>
#include <span>
#include <vector>

#include "rankops/core/hash.hpp"
#include "rankops/cpu/detail/kernels/memory.hpp"
#include "rankops/cpu/detail/runtime/pages.hpp"
#include "rankops/cpu/detail/store/key_bucket.hpp"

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

/// How a served record starts. Its row follows.
struct [[gnu::packed, gnu::may_alias]] ServedHead {
  static constexpr std::uint32_t last_epoch = (1U << 31U) - 1;

  static std::uint32_t stamp_of(std::uint32_t epoch, bool is_tombstone) {
    return epoch | (is_tombstone ? last_epoch + 1 : 0);
  }

  std::uint32_t epoch() const { return stamp & last_epoch; }

  /// The key was dropped, and the row means nothing.
  bool is_tombstone() const { return stamp > last_epoch; }

  std::byte* row() { return reinterpret_cast<std::byte*>(this + 1); }

  std::uint64_t key;
  std::uint32_t stamp;  // a tombstone's is above every epoch
  RecordNumber older;
};

/// Finds a record by its number, in chunks of 2^`shift` that never move.
struct ServedChunks {
  ServedHead& operator[](RecordNumber record) const {
    const Index place = record & ((1U << shift) - 1);
    return *reinterpret_cast<ServedHead*>(starts[record >> shift] + place * record_bytes);
  }

  std::byte* const* starts = nullptr;
  unsigned shift = 0;
  Index record_bytes = 0;
};

/// What a search needs. Loops copy it, to keep it in registers.
struct ServedProbe {
  using Bucket = BasicKeyBucket<OneWriter>;

  /// A key's place in the index, and the record that this named when it was read.
  struct Entry {
    OneWriter<RecordNumber>* place = nullptr;
    ServedHead* head = nullptr;
  };

  std::uint64_t hash_of(std::uint64_t key) const { return mixed_bits(key + salt); }

  /// Visits the buckets in which a key of this hash may lie, until `is_done`.
  template <std::predicate<Bucket&> IsDone>
  void walk(std::uint64_t hash, const IsDone& is_done) const {
    Index at = hash_below(hash, size);
    for (Index left = size; left > 0 && !is_done(buckets[at]); --left)
      at = at + 1 < size ? at + 1 : 0;
  }

  /// Both members are null if the key is not there.
  Entry search(std::uint64_t key) const {
    const std::uint64_t hash = hash_of(key);
    Entry found;
    walk(hash, [&](Bucket& bucket) {
      for (Bucket::Entries left = bucket.candidates(hash); left != 0; left &= left - 1) {
        ServedHead& head = records[bucket.record_of(left)];
        if (head.key != key) continue;
        found = {&bucket.record_of(left), &head};
        return true;
      }
      return !bucket.was_passed();
    });
    return found;
  }

  /// The record that holds a key's row in this epoch, or null. `head` is its newest, or null.
  ServedHead* as_of(std::uint32_t epoch, ServedHead* head) const {
    while (head != nullptr && head->epoch() > epoch) {
      head = head->older != no_older_record ? &records[head->older] : nullptr;
    }
    return head != nullptr && !head->is_tombstone() ? head : nullptr;
  }

  /// Calls visit(i, guess) for each i < count, where `guess` is null or likely the newest record of
  /// key_at(i), and has been prefetched as far as its byte `reach`. A search waits for a bucket and
  /// then for a record, so three stages work on different bursts of keys. The prefetches have loops
  /// of their own, in which the processor can overlap their page walks.
  template <std::invocable<Index> KeyAt, std::invocable<Index, ServedHead*> Visit>
  void with_guesses(Index count, Index reach, const KeyAt key_at, const Visit visit) const {
    const ServedProbe probe = *this;
    std::uint64_t hashes[burst_keys];
    Bucket* homes[burst_keys];
    ServedHead* guesses[burst_keys];
    const auto size_from = [count](Index first) {
      return first < 0 ? 0 : lesser(count - first, burst_keys);
    };
    for (Index next = 0; next < count + 2 * burst_keys; next += burst_keys) {
      const Index ready = next - 2 * burst_keys;
      for (Index at = 0, end = size_from(ready); at < end; ++at) visit(ready + at, guesses[at]);

      const Index guessed = size_from(next - burst_keys);
      for (Index at = 0; at < guessed; ++at) {
        const Bucket::Entries entries = homes[at]->candidates(hashes[at]);
        guesses[at] = entries != 0 ? &probe.records[homes[at]->record_of(entries)] : nullptr;
      }
      for (Index at = 0; at < guessed; ++at) {
        prefetch_past(guesses[at], 0);
        prefetch_past(guesses[at], reach);
      }

      const Index hashed = size_from(next);
      for (Index at = 0; at < hashed; ++at) {
        hashes[at] = probe.hash_of(key_at(next + at));
        homes[at] = probe.buckets + hash_below(hashes[at], probe.size);
      }
      for (Index at = 0; at < hashed; ++at) prefetch_past(homes[at], 0);
    }
  }

  /// For the writer: enters a key that is not there.
  void add(std::uint64_t key, RecordNumber record) const {
    const std::uint64_t hash = hash_of(key);
    walk(hash, [=](Bucket& bucket) { return bucket.add(hash, record); });
  }

  /// For the writer: takes out a key that is there with this record.
  void remove(std::uint64_t key, RecordNumber record) const {
    const std::uint64_t hash = hash_of(key);
    walk(hash, [=](Bucket& bucket) { return bucket.remove(hash, record); });
  }

  /// For the writer: calls visit(record) for the newest record of each key.
  template <std::invocable<RecordNumber> Visit>
  void for_each_record(const Visit& visit) const {
    constexpr Index group = 32;
    RecordNumber listed[group * Bucket::capacity];
    for (Index at = 0; at < size;) {
      Index count = 0;
      for (const Index end = lesser(at + group, size); at < end; ++at)
        count += buckets[at].list(listed + count);
      for (const RecordNumber record : std::span(listed, to_size(count)))
        __builtin_prefetch(&records[record]);
      for (const RecordNumber record : std::span(listed, to_size(count))) visit(record);
    }
  }

  Bucket* buckets = nullptr;
  Index size = 0;
  std::uint64_t salt = 0;
  ServedChunks records;
};

/// It never grows. The writer goes on with a larger one, and leaves this to the readers that have
/// it.
class ServedIndex {
 public:
  /// It starts with 5 keys in a bucket, at 12.8 bytes a key, and is full at 8. It keeps `slabs`, in
  /// which the records lie, alive.
  ServedIndex(Index keys, Index chunks, ServedChunks records, std::uint64_t salt,
              std::shared_ptr<const void> slabs)
      : size_(keys / 5 + 1),
        buckets_(size_ * bytes_of<ServedProbe::Bucket>),
        starts_(to_size(4 * chunks + 16)),
        probe_{buckets_.data<ServedProbe::Bucket>(),
               size_,
               salt,
               {starts_.data(), records.shift, records.record_bytes}},
        slabs_(std::move(slabs)) {
    std::uninitialized_default_construct_n(probe_.buckets, size_);
  }

  const ServedProbe& probe() const { return probe_; }

  bool has_room(Index keys, Index chunks) const {
    return keys <= 8 * size_ && chunks <= std::ssize(starts_);
  }

  /// Learns where the chunks start that it does not know yet.
  void learn(std::span<std::byte* const> starts) noexcept {
    for (; known_chunks_ < starts.size(); ++known_chunks_)
      starts_[known_chunks_] = starts[known_chunks_];
  }

 private:
  Index size_;
  Pages buckets_;
  std::vector<std::byte*> starts_;
  std::size_t known_chunks_ = 0;
  ServedProbe probe_;
  std::shared_ptr<const void> slabs_;
};

}  // namespace rankops::detail
