// A server's tables and its newest version: reads sets aside, switches over, and frees what is
// left.
#pragma once

#include "rankops/feed/detail/latest.hpp"
#include "rankops/feed/detail/read_set.hpp"

namespace rankops::detail {

/// Only `latest` is for any thread.
class ServedModel {
 public:
  std::shared_ptr<const ModelVersion> latest() const { return latest_.get(); }

  /// Whether changes of this feed can be applied to the tables that are here.
  bool has_the_tables_of(const FeedManifest& manifest) const {
    return std::ranges::equal(
        tables_, manifest.entries.tables, [&](const auto& own, const auto& listed) {
          return own.first == listed.first && own.second->takes_updates() &&
                 own.second->format() == ServedFormat{listed.second.width, manifest.bits};
        });
  }

  /// Goes to the feed's last version, or throws and changes nothing. It starts from the whole set,
  /// unless it is given the `changes` that lead there from the newest version.
  void advance(Cpu& cpu, const Path& directory, const FeedManifest& manifest,
               std::span<const PartSet> changes = {}) {
    const bool starts_anew = changes.empty();
    if (starts_anew) changes = *manifest.changes_after(manifest.whole.id);
    auto next = std::make_shared<ModelVersion>(ModelVersion{
        manifest.feed, manifest.last().id, manifest.last().version, manifest.lineage.published});
    Latest<ModelVersion>::Offer offer{next};
    // A copy that is under way shows here, before anything large is read.
    const auto count_bytes = [&](const PartSet& set) {
      for (const Manifest::Part& part : set.parts)
        next->bytes_read += open_listed(directory, part).fingerprint().bytes;
    };
    if (starts_anew) count_bytes(manifest.whole);
    std::ranges::for_each(changes, count_bytes);

    Workspace work(cpu);
    const Reading reading{directory, manifest, *next, work.take<std::byte>(2 * piece_bytes)};
    starts_anew ? start_anew(reading, changes) : reading.apply(changes, tables_);
    latest_.set(offer);
  }

  /// Frees what no snapshot can see, and gives the memory back to the system. Whatever fails for
  /// lack of memory is left for the next call.
  void tidy() noexcept {
    as_memory_allows([this] { reclaim(); });
    as_memory_allows([this] { compact(); });
    as_memory_allows([this] {
      reclaim();
      for (const auto& [name, table] : tables_) table->give_back();
      for (const auto& table : former_tables_) table->give_back();
    });
  }

 private:
  using Tables = std::map<std::string, std::shared_ptr<LiveTable>>;

  struct Reading {
    // Applies all of the sets to all tables, or nothing. `next` gets their versions, and the
    // tensors of the feed's last version if that is among the sets.
    void apply(std::span<const PartSet> sets, const Tables& tables) const {
      next.tables.clear();
      std::map<std::string, LiveTable::Update> updates;
      for (const auto& [name, table] : tables) {
        table->reclaim();
        updates.emplace(name, *table);
      }
      for (const PartSet& set : sets) {
        SetReader reader(directory, manifest.feed, set, buffers);
        for (auto& [name, update] : updates)
          reader.plan_table(name, tables.at(name)->format(), update);
        if (set.version == manifest.last().version) {
          for (const auto& [name, listed] : manifest.entries.tensors) {
            reader.plan_tensor(name, listed, next.tensors[name]);
          }
        }
        reader.run();
      }
      for (auto& [name, update] : updates) next.tables[name] = update.prepare();
      for (auto& [name, update] : updates) update.commit();
    }

    const Path& directory;
    const FeedManifest& manifest;
    ModelVersion& next;
    std::byte* buffers;
  };

  template <std::invocable Step>
  static void as_memory_allows(const Step& step) noexcept try {
    step();
  } catch (const std::bad_alloc&) {
    // Nothing that is served depends on it.
  }

  // Nobody reads the new tables yet, so each set can use the records that the one before replaced.
  void start_anew(const Reading& reading, std::span<const PartSet> changes) {
    Tables tables;
    for (const auto& [name, listed] : reading.manifest.entries.tables) {
      tables[name] = std::make_shared<LiveTable>(ServedFormat{listed.width, reading.manifest.bits});
    }
    former_tables_.reserve(former_tables_.size() + tables_.size());
    reading.apply({&reading.manifest.whole, 1}, tables);
    for (const PartSet& set : changes) reading.apply({&set, 1}, tables);
    for (const auto& [name, table] : tables_) former_tables_.push_back(table);
    tables_.swap(tables);
  }

  void reclaim() {
    latest_.free_unused();
    std::erase_if(former_tables_, [](const auto& table) { return !table->is_read(); });
    for (const auto& [name, table] : tables_) table->reclaim();
    for (const auto& table : former_tables_) {
      table->retire();
      table->reclaim();
    }
  }

  // Rows cannot move under a snapshot, so the same version is handed out anew, with its rows
  // closer.
  void compact() {
    if (std::ranges::none_of(tables_, [](const auto& named) { return named.second->is_sparse(); }))
      return;
    const auto next = std::make_shared<ModelVersion>(*latest());
    Latest<ModelVersion>::Offer offer{next};
    as_memory_allows([&] {
      for (const auto& [name, table] : tables_) {
        if (auto version = table->is_sparse() ? table->compacted() : nullptr) {
          next->tables.at(name) = std::move(version);
        }
      }
    });
    latest_.set(offer);
  }

  Tables tables_;
  std::vector<std::shared_ptr<LiveTable>> former_tables_;  // which snapshots still read
  Latest<ModelVersion> latest_;
};

}  // namespace rankops::detail
