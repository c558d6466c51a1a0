// All versions' rows of a served table. Any number of threads search them, while one links new
// records in and old ones out. The index names each key's newest record.
#pragma once

#include <memory>

#include "rankops/cpu/detail/store/key_index.hpp"
#include "rankops/feed/detail/readers.hpp"
#include "rankops/feed/detail/served_records.hpp"

namespace rankops::detail {

using ServedProbe = KeyProbe<OneWriter>;

/// The record that holds a key's row in this epoch, or null.
inline ServedHead* record_as_of(std::uint32_t epoch, const ServedProbe& probe, std::uint64_t key) {
  for (std::byte* record = probe.search(key).address; record != nullptr;) {
    ServedHead& head = ServedHead::at(record);
    if (head.epoch() <= epoch) return head.is_tombstone() ? nullptr : &head;
    const RecordNumber older = head.older;
    record = older != no_older_record ? probe.records[older] : nullptr;
  }
  return nullptr;
}

class ServedRows {
 public:
  /// Nobody can choose keys that collide without knowing `salt`.
  ServedRows(Index row_bytes, std::uint64_t salt) : records(row_bytes), index_(salt), salt_(salt) {}

  /// For any thread: returns search(probe). Records that it only passes may be freed afterwards,
  /// but those of a living version stay.
  template <std::invocable<const ServedProbe&> Search>
  auto read(const Search& search) const {
    const Occupancy::Stay stay = readers_.enter();
    return search(shown_.load()->probe);
  }

  // The rest is for the writer.

  /// Valid until `records` grows, or the index is replaced.
  ServedProbe probe() const { return index_.probe(records.map()); }

  /// Those in the index, also with tombstones.
  Index keys() const { return keys_; }

  bool has_room_for(Index keys) const { return index_.has_room_for(greater(keys, 1)); }

  /// Makes the index fit this many keys, and shows it and all reserved records to the readers. An
  /// index that is being read cannot grow, so a new one takes its place.
  void prepare_for(Index keys) {
    if (has_room_for(keys)) return show(index_);
    replace_index(keys);
  }

  void shrink_index() {
    if (index_.is_far_too_large_for(keys_)) replace_index(keys_);
  }

  /// Calls visit(record) for the newest record of each key.
  template <std::invocable<RecordNumber> Visit>
  void for_each_newest(const Visit& visit) const {
    const ServedProbe all = probe();
    all.for_each_record(all.current, all.size, visit);
  }

  /// Makes a record the newest of its key, whose `entry` may be empty.
  void link(const ServedProbe::Entry& entry, RecordNumber record, std::uint32_t stamp) noexcept {
    ServedHead& head = records[record];
    head.stamp = stamp;
    head.older = static_cast<RecordNumber>(entry.number);
    if (entry.cell != nullptr) return *entry.cell = record;
    const ServedProbe own = probe();
    own.add(own.hash_of(head.key), record);
    ++keys_;
  }

  /// Frees these rows' records, and the tombstones that then hide nothing. Those of one key must be
  /// listed oldest first. If it fails, none was freed.
  void free(std::span<const RecordNumber> listed) {
    if (listed.empty()) return;
    records.expect_to_free(2 * std::ssize(listed));
    // From the end, so that each is found near the start of its chain.
    const auto record_at = [listed](Index at) { return listed.rbegin()[at]; };
    const auto key_at = [&](Index at) { return key_in(records.map()[record_at(at)]); };
    const ServedProbe own = probe();
    own.with_guesses<burst_keys>(
        std::ssize(listed), 0, key_at,
        [&](Index at, FoundRecord /*guess*/) { unlink(own, record_at(at)); });
    readers_.wait();
  }

  ServedRecords records;

 private:
  // The writer's list of chunks moves as it grows, so readers get a copy.
  struct Shown {
    std::vector<std::byte*> chunks;
    ServedProbe probe;
  };

  void show(const KeyIndex<OneWriter>& index) {
    const std::span chunks = records.chunks();
    if (&index == &index_ && std::ranges::equal(chunks, held_->chunks)) return;
    auto next =
        std::make_unique<Shown>(Shown{{chunks.begin(), chunks.end()}, index.probe(records.map())});
    next->probe.records.chunks = next->chunks.data();
    shown_ = next.get();
    readers_.wait();
    held_ = std::move(next);
  }

  void replace_index(Index keys) {
    KeyIndex<OneWriter> next(salt_);
    next.reserve(records.map(), greater(keys, 1));
    const ServedProbe target = next.probe(records.map());
    for_each_newest(
        [&](RecordNumber record) { target.add(target.hash_of(records[record].key), record); });
    show(next);
    index_ = std::move(next);
  }

  void unlink(const ServedProbe& own, RecordNumber record) noexcept {
    const std::uint64_t key = records[record].key;
    OneWriter<RecordNumber>* const newest = own.search(key).cell;
    OneWriter<RecordNumber>* to_record = newest;
    OneWriter<RecordNumber>* to_newer = nullptr;
    while (*to_record != record) to_newer = std::exchange(to_record, &records[*to_record].older);

    const RecordNumber older = records[record].older;
    records.free(record);
    const bool has_older_row = older != no_older_record && !records[older].is_tombstone();
    if (to_newer != nullptr && records[*to_newer].is_tombstone() && !has_older_row) {
      records.free(*to_newer);
      to_record = to_newer;
    }
    if (to_record != newest || older != no_older_record) return *to_record = older;
    own.remove(own.hash_of(key), *newest);
    --keys_;
  }

  KeyIndex<OneWriter> index_;
  std::uint64_t salt_;
  Index keys_ = 0;
  std::unique_ptr<const Shown> held_;
  std::atomic<const Shown*> shown_ = nullptr;
  mutable Readers readers_;
};

}  // namespace rankops::detail
