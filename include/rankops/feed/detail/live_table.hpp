// The writer's side of a served table: makes its next version, while older ones are being read.
#pragma once

#include <cstring>
#include <list>

#include "rankops/cpu/detail/store/keyed_store.hpp"
#include "rankops/feed/detail/table_version.hpp"

namespace rankops::detail {

class LiveTable {
  // A version, and the replaced rows that no later version can see.
  struct Generation {
    bool lives() const { return !version.expired(); }

    std::weak_ptr<const TableVersion> version{};
    std::uint32_t epoch = 0;
    std::vector<RecordNumber> replaced{};
  };

 public:
  /// The changes that make a version. No reader sees them until `commit`. A table has one update
  /// at a time, and takes no other call meanwhile.
  class Update {
   public:
    explicit Update(LiveTable& table) : table_(table) {}

    /// Adds a set, which drops some keys and then writes some rows. Returns where to write those
    /// keys, and the number of its first row. Of two rows with one key, the later counts.
    std::pair<std::uint64_t*, Index> add_set(Index drops, Index rows) {
      table_.records().reserve(rows_ + rows);
      sets_.push_back({std::vector<std::uint64_t>(to_size(drops)), rows});
      drops_ += drops;
      return {sets_.back().dropped.data(), std::exchange(rows_, rows_ + rows)};
    }

    /// Where to write the key and the row of this number.
    ServedHead& operator[](Index row) const {
      return table_.records()[table_.records().nth_free(row)];
    }

    /// Takes all memory that `commit` needs, and returns the version, which may be read after that.
    std::shared_ptr<const TableVersion> prepare() { return table_.prepare(*this); }

    void commit() noexcept { table_.commit(*this); }

   private:
    friend LiveTable;

    struct Set {
      std::vector<std::uint64_t> dropped;
      Index rows;
    };

    LiveTable& table_;
    std::vector<Set> sets_;
    Index rows_ = 0;
    Index drops_ = 0;
    std::shared_ptr<TableVersion> version_;
    // The first has no version, and collects the rows that this update replaces. The second is the
    // new version's. `commit` splices both into the table's list, which allocates nothing.
    std::list<Generation> generations_;
  };

  explicit LiveTable(const ServedFormat& format)
      : format_(format), rows_(std::make_shared<ServedRows>(format.row_bytes(), serial_of(this))) {}

  const ServedFormat& format() const { return format_; }

  /// Whether it has epochs left for one more refresh.
  bool takes_updates() const { return epoch_ < ServedHead::last_epoch - 4; }

  /// Whether any of its versions lives.
  bool is_read() const { return std::ranges::any_of(generations_, &Generation::lives); }

  /// Frees the rows that no living version can see. If it fails, the next call goes on from there.
  void reclaim() {
    for (auto next = generations_.end(); next != generations_.begin();) {
      const auto own = std::prev(next);
      if (own->lives()) {
        next = own;
        continue;
      }
      const auto older = std::find_if(std::reverse_iterator(own), generations_.rend(),
                                      std::mem_fn(&Generation::lives));
      if (older != generations_.rend()) hand_down(own->replaced, *older);
      rows_->free(own->replaced);
      has_new_gaps_ = has_new_gaps_ || !own->replaced.empty();
      generations_.erase(own);
    }
  }

  /// Whether so many records were freed that their memory is worth giving back. Fewer are left for
  /// the next update.
  bool is_sparse() const {
    constexpr Index least_bytes = Index{128} << 10U;
    const Index allowed = records().used() / 8 + least_bytes / records().map().record_bytes;
    return has_new_gaps_ && records().spare() > allowed;
  }

  /// Returns a version with the same rows as the last, of which the highest have moved down into
  /// gaps. Their old records are free once the earlier versions have gone. Null if none can move.
  std::shared_ptr<const TableVersion> compacted() {
    records().sort_free();
    std::vector<RecordNumber> highest = newest_rows_from(records().used());
    if (highest.empty() || !takes_updates()) return nullptr;
    Update update(*this);
    update.add_set(0, std::ssize(highest));
    for (Index row = 0; const RecordNumber record : highest) {
      update[row].key = records()[record].key;
      std::memcpy(update[row++].row(), records()[record].row(), to_size(format_.row_bytes()));
    }
    std::shared_ptr<const TableVersion> version = update.prepare();
    update.commit();
    return version;
  }

  /// Gives free memory back to the system.
  void give_back() {
    if (is_sparse()) {
      records().sort_free();
      records().give_back_gaps();
      has_new_gaps_ = false;
    }
    records().give_back_end();
    rows_->shrink_index();
  }

  /// For a table that gets no more updates. Once its last version has gone, this lets `reclaim`
  /// free that version's rows too.
  void retire() {
    if (is_retired_ || (generations_.back().lives() && generations_.back().epoch == epoch_)) return;
    generations_.push_back({.replaced = newest_rows_from(0)});
    is_retired_ = true;
  }

 private:
  ServedRecords& records() const { return rows_->records; }

  std::vector<RecordNumber> newest_rows_from(Index first) const {
    std::vector<RecordNumber> found;
    rows_->for_each_newest([&](RecordNumber record) {
      if (record >= first && !records()[record].is_tombstone()) found.push_back(record);
    });
    return found;
  }

  // Moves those of the replaced rows that `older` still sees to its list.
  void hand_down(std::vector<RecordNumber>& replaced, Generation& older) const {
    const auto is_seen = [&](RecordNumber record) {
      return records()[record].epoch() <= older.epoch;
    };
    std::vector<RecordNumber> seen;
    std::ranges::copy_if(replaced, std::back_inserter(seen), is_seen);
    older.replaced.insert(older.replaced.end(), seen.begin(), seen.end());
    std::erase_if(replaced, is_seen);
  }

  std::shared_ptr<const TableVersion> prepare(Update& update) {
    const Index tombstones = lesser(update.drops_, size_ + update.rows_);
    records().reserve(update.rows_ + tombstones);
    rows_->prepare_for(keys_after(update));
    update.version_ = std::make_shared<TableVersion>(TableVersion{format_, rows_, epoch_ + 1});
    update.generations_.emplace_back().replaced.reserve(to_size(update.rows_ + tombstones));
    update.generations_.push_back({update.version_, epoch_ + 1});
    return update.version_;
  }

  // An upper bound. It counts exactly only if the rough bound would make the index grow.
  Index keys_after(const Update& update) const {
    Index keys = rows_->keys() + update.rows_;
    if (rows_->keys() == 0 || rows_->has_room_for(keys)) return keys;
    const auto key_at = [&](Index row) -> std::uint64_t { return update[row].key; };
    search_each(update.rows_, key_at, [&](Index /*row*/, const ServedProbe::Entry& entry) {
      keys -= entry.cell != nullptr ? 1 : 0;
    });
    return keys;
  }

  template <std::invocable<Index> KeyAt, std::invocable<Index, const ServedProbe::Entry&> Visit>
  void search_each(Index count, const KeyAt& key_at, const Visit& visit) const {
    const ServedProbe probe = rows_->probe();
    probe.with_guesses<burst_keys>(count, 0, key_at, [&](Index at, FoundRecord /*guess*/) {
      visit(at, probe.search(key_at(at)));
    });
  }

  // Tombstones get the free records that follow those of the rows.
  void commit(Update& update) noexcept {
    std::vector<RecordNumber>& replaced = update.generations_.front().replaced;
    ++epoch_;
    const auto has_row = [](const ServedProbe::Entry& entry) {
      return entry.cell != nullptr && !ServedHead::at(entry.address).is_tombstone();
    };
    const auto link = [&](const ServedProbe::Entry& entry, Index nth, bool is_tombstone) {
      if (has_row(entry)) replaced.push_back(static_cast<RecordNumber>(entry.number));
      size_ += (is_tombstone ? 0 : 1) - (has_row(entry) ? 1 : 0);
      rows_->link(entry, records().nth_free(nth), ServedHead::stamp_of(epoch_, is_tombstone));
    };
    Index first_row = 0;
    Index taken = update.rows_;
    for (const Update::Set& set : update.sets_) {
      const auto dropped_at = [&](Index at) { return set.dropped[to_size(at)]; };
      search_each(std::ssize(set.dropped), dropped_at,
                  [&](Index at, const ServedProbe::Entry& entry) {
                    if (!has_row(entry)) return;
                    update[taken].key = dropped_at(at);
                    link(entry, taken++, /*is_tombstone=*/true);
                  });
      const auto key_at = [&](Index at) -> std::uint64_t { return update[first_row + at].key; };
      search_each(set.rows, key_at, [&](Index at, const ServedProbe::Entry& entry) {
        link(entry, first_row + at, /*is_tombstone=*/false);
      });
      first_row += set.rows;
    }
    records().take(taken);
    update.version_->size = size_;
    update.version_.reset();
    generations_.splice(generations_.end(), update.generations_);
  }

  ServedFormat format_;
  std::shared_ptr<ServedRows> rows_;
  std::list<Generation> generations_;  // the oldest first
  std::uint32_t epoch_ = 0;
  Index size_ = 0;
  bool has_new_gaps_ = false;  // since memory was last given back
  bool is_retired_ = false;
};

}  // namespace rankops::detail
