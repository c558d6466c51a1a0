// The writer's side of a served table: makes its next version, while older ones are being read.
#pragma once

#include <cstring>
#include <list>

#include "rankops/cpu/detail/store/keyed_store.hpp"
#include "rankops/feed/detail/served_records.hpp"
#include "rankops/feed/detail/table_version.hpp"

namespace rankops::detail {

class LiveTable {
  // A version, and the records that only the versions before it can reach.
  struct Generation {
    std::weak_ptr<const TableVersion> version;
    std::vector<RecordNumber> replaced;
    std::vector<RecordNumber> tombstones;  // which only those versions need to get past
  };

 public:
  /// The changes that make a version. They mean nothing until `commit`. Only one may be in the
  /// making, and `reclaim` must wait for it.
  class Update {
   public:
    explicit Update(LiveTable& table) : table_(table) {}

    /// Adds a step, which drops some keys and then sets some rows. Returns where to write those
    /// keys, and the number of its first row. Of two rows with one key, the later counts.
    std::pair<std::uint64_t*, Index> add_step(Index drops, Index rows) {
      table_.records_.reserve(rows_ + rows);
      steps_.push_back({std::vector<std::uint64_t>(to_size(drops)), rows});
      drops_ += drops;
      return {steps_.back().dropped.data(), std::exchange(rows_, rows_ + rows)};
    }

    /// Where to write the key and the row of this number.
    ServedHead& operator[](Index row) const {
      return table_.records_.chunks()[table_.records_.in_turn(row)];
    }

    /// Takes all memory that `commit` needs, and returns the version, which may be read after that.
    std::shared_ptr<const TableVersion> prepare() { return table_.prepare(*this); }

    void commit() noexcept { table_.commit(*this); }

   private:
    friend LiveTable;

    struct Step {
      std::vector<std::uint64_t> dropped;
      Index rows;
    };

    LiveTable& table_;
    std::vector<Step> steps_;
    Index rows_ = 0;
    Index drops_ = 0;
    std::shared_ptr<TableVersion> version_;
    std::list<Generation> generation_;  // one, which a list takes over without allocating
  };

  explicit LiveTable(const ServedFormat& format) : format_(format), records_(format.row_bytes()) {}

  const ServedFormat& format() const { return format_; }

  /// Frees the records that no living version can reach, as far as memory allows.
  void reclaim() noexcept try {
    for (; !generations_.empty(); generations_.pop_front()) {
      Generation& oldest = generations_.front();
      unlink(oldest.tombstones);
      oldest.tombstones = std::vector<RecordNumber>();
      records_.free(oldest.replaced);
      oldest.replaced = std::vector<RecordNumber>();
      if (!oldest.version.expired()) return;
    }
  } catch (const std::bad_alloc&) {
    // The next call goes on from here.
  }

  /// Whether most of its memory is free, or it has run out of epochs.
  bool needs_repacking() const {
    const Index least_bytes = Index{1} << 20U;
    return records_.spare() > size_ + least_bytes / records_.chunks().record_bytes ||
           epoch_ == ServedHead::last_epoch;
  }

  /// A table with the same rows, and no free records or versions.
  std::unique_ptr<LiveTable> repacked() const {
    auto packed = std::make_unique<LiveTable>(format_);
    Update update(*packed);
    Index next = update.add_step(0, size_).second;
    const ServedChunks records = records_.chunks();
    index_->probe().for_each_record([&](RecordNumber record) {
      if (records[record].is_tombstone()) return;
      std::memcpy(&update[next++], &records[record], to_size(records.record_bytes));
    });
    update.prepare();
    update.commit();
    return packed;
  }

 private:
  std::shared_ptr<const TableVersion> prepare(Update& update) {
    const Index tombstones = lesser(update.drops_, size_ + update.rows_);
    records_.reserve(update.rows_ + tombstones);
    make_room_in_index(update);
    Generation& generation = update.generation_.emplace_back();
    generation.tombstones.reserve(to_size(tombstones));
    generation.replaced.reserve(to_size(update.rows_ + tombstones) + unlinked_.size());
    update.version_ = std::make_shared<TableVersion>(
        TableVersion{format_, index_, records_.lowest(), epoch_ + 1});
    generation.version = update.version_;
    return update.version_;
  }

  void make_room_in_index(const Update& update) {
    const Index chunks = std::ssize(records_.starts());
    Index keys = keys_ + update.rows_;
    if (keys_ > 0 && !index_->has_room(keys, chunks)) {
      const ServedProbe probe = index_->probe();
      const auto key_at = [&](Index row) -> std::uint64_t { return update[row].key; };
      probe.with_guesses(update.rows_, 0, key_at, [&](Index row, ServedHead* /*guess*/) {
        keys -= probe.search(key_at(row)).head != nullptr ? 1 : 0;
      });
    }
    if (index_ != nullptr && index_->has_room(keys, chunks))
      return index_->learn(records_.starts());
    auto larger =
        std::make_shared<ServedIndex>(keys, chunks, records_.chunks(), salt_, records_.slabs());
    larger->learn(records_.starts());
    if (index_ != nullptr) {
      const ServedProbe probe = larger->probe();
      index_->probe().for_each_record(
          [&](RecordNumber record) { probe.add(probe.records[record].key, record); });
    }
    index_ = std::move(larger);
  }

  void commit(Update& update) noexcept {
    Generation& generation = update.generation_.front();
    generation.replaced.insert(generation.replaced.end(), unlinked_.begin(), unlinked_.end());
    unlinked_.clear();
    ++epoch_;
    Index first_row = 0;
    for (const Update::Step& step : update.steps_) {
      drop(step.dropped, update.rows_, generation);
      set_rows(first_row, step.rows, generation);
      first_row += step.rows;
    }
    records_.take(update.rows_ + std::ssize(generation.tombstones));
    update.version_->size = size_;
    update.version_.reset();
    generations_.splice(generations_.end(), update.generation_);
  }

  // Tombstones are the free records from `first_turn` on.
  void drop(std::span<const std::uint64_t> keys, Index first_turn,
            Generation& generation) noexcept {
    const ServedProbe probe = index_->probe();
    const auto key_at = [keys](Index at) { return keys[to_size(at)]; };
    probe.with_guesses(std::ssize(keys), 0, key_at, [&](Index at, ServedHead* /*guess*/) {
      const ServedProbe::Entry entry = probe.search(key_at(at));
      if (entry.head == nullptr || entry.head->is_tombstone()) return;
      const RecordNumber record = records_.in_turn(first_turn + std::ssize(generation.tombstones));
      probe.records[record].key = key_at(at);
      generation.tombstones.push_back(record);
      link(probe, entry, record, /*is_tombstone=*/true, generation);
    });
  }

  void set_rows(Index first_turn, Index count, Generation& generation) noexcept {
    const ServedProbe probe = index_->probe();
    const auto record_at = [&](Index at) { return records_.in_turn(first_turn + at); };
    const auto key_at = [&](Index at) -> std::uint64_t { return probe.records[record_at(at)].key; };
    probe.with_guesses(count, 0, key_at, [&](Index at, ServedHead* /*guess*/) {
      link(probe, probe.search(key_at(at)), record_at(at), /*is_tombstone=*/false, generation);
    });
  }

  // Makes a record the newest of its key, whose `entry` may be empty.
  void link(const ServedProbe& probe, ServedProbe::Entry entry, RecordNumber record,
            bool is_tombstone, Generation& generation) noexcept {
    ServedHead& head = probe.records[record];
    const bool is_known = entry.head != nullptr;
    head = {head.key, ServedHead::stamp_of(epoch_, is_tombstone),
            is_known ? RecordNumber{*entry.place} : no_older_record};
    size_ += (is_tombstone ? 0 : 1) - (is_known && !entry.head->is_tombstone() ? 1 : 0);
    if (is_known) {
      generation.replaced.push_back(RecordNumber{head.older});
      *entry.place = record;
    } else {
      probe.add(head.key, record);
      ++keys_;
    }
  }

  // Takes these out of the index, unless their keys have rows again.
  void unlink(std::span<const RecordNumber> tombstones) {
    unlinked_.reserve(unlinked_.size() + tombstones.size());
    const ServedProbe probe = index_->probe();
    const auto key_at = [&](Index at) -> std::uint64_t {
      return probe.records[tombstones[to_size(at)]].key;
    };
    probe.with_guesses(std::ssize(tombstones), 0, key_at, [&](Index at, ServedHead* /*guess*/) {
      const RecordNumber record = tombstones[to_size(at)];
      if (probe.search(key_at(at)).head != &probe.records[record]) return;
      probe.remove(key_at(at), record);
      unlinked_.push_back(record);
      --keys_;
    });
  }

  ServedFormat format_;
  std::uint64_t salt_ = serial_of(this);  // so that nobody can choose keys that collide
  ServedRecords records_;
  std::shared_ptr<ServedIndex> index_;
  std::list<Generation> generations_;   // the oldest first
  std::vector<RecordNumber> unlinked_;  // which a reader of any present version may be looking at
  std::uint32_t epoch_ = 0;
  Index size_ = 0;
  Index keys_ = 0;  // in the index, also those with tombstones
};

}  // namespace rankops::detail
