// A refresh: decides which sets lead to the last version, reads them aside, and switches over.
#pragma once

#include <mutex>

#include "rankops/feed/detail/latest.hpp"
#include "rankops/feed/detail/read_set.hpp"

namespace rankops::detail {

class Subscription {
 public:
  explicit Subscription(Path directory) : directory_(std::move(directory)) {}

  const Path& directory() const { return directory_; }
  std::shared_ptr<const ModelVersion> latest() const { return latest_.get(); }

  bool refresh(Cpu& cpu) {
    check_path("the directory", directory_);
    const std::lock_guard lock(refreshing_);
    Workspace work(cpu);
    free_unused();
    std::string text = read_text();
    for (int attempt = 1; text != handled_text_; ++attempt) {
      const FeedManifest manifest = parse_feed_manifest(manifest_path_, text);
      try {
        const bool is_new = catch_up(work, manifest);
        handled_text_ = std::move(text);
        free_unused();
        return is_new;
      } catch (const FileError&) {
        // A publisher may have removed a file since we read the manifest.
        text = read_text();
        if (attempt == most_attempts ||
            lists_all(parse_feed_manifest(manifest_path_, text), manifest))
          throw;
      }
    }
    return false;
  }

 private:
  using Tables = std::map<std::string, std::shared_ptr<LiveTable>>;

  static constexpr int most_attempts = 16;

  std::string read_text() const {
    if (is_missing(manifest_path_))
      refuse_file(manifest_path_, "it is missing, so the directory holds no version of a feed");
    return read_manifest_text(manifest_path_);
  }

  static bool lists_all(const FeedManifest& later, const FeedManifest& earlier) {
    const auto lists = [&later](const PartSet& set) {
      return later.changes_after(set.follows).has_value();
    };
    return later.whole.id == earlier.whole.id &&
           (earlier.changes.empty() || lists(earlier.changes.front()));
  }

  void free_unused() noexcept {
    latest_.free_unused();
    for (const auto& [name, table] : tables_) table->reclaim();
  }

  bool has_the_tables_of(const FeedManifest& manifest) const {
    return std::ranges::equal(
        tables_, manifest.entries.tables, [&](const auto& own, const auto& listed) {
          return own.first == listed.first &&
                 own.second->format() == ServedFormat{listed.second.width, manifest.bits};
        });
  }

  bool catch_up(Workspace& work, const FeedManifest& manifest) {
    const std::shared_ptr<const ModelVersion> now = latest();
    if (now != nullptr && now->feed != manifest.feed) {
      refuse_file(manifest_path_, "it is from another feed, ", in_quotes(manifest.feed),
                  ", than the one being served, ", in_quotes(now->feed),
                  "; a new Subscriber can follow that one");
    }
    if (now != nullptr && now->number >= manifest.last().version) return false;

    std::optional<std::span<const PartSet>> changes;
    if (now != nullptr && has_the_tables_of(manifest)) changes = manifest.changes_after(now->id);
    const bool starts_anew = !changes || changes->empty();
    if (starts_anew) changes = manifest.changes_after(manifest.whole.id);
    auto next = std::make_shared<ModelVersion>(
        ModelVersion{manifest.feed, manifest.last().id, manifest.last().version});
    Latest<ModelVersion>::Offer offer{next};
    // A copy that is under way shows here, before anything large is read.
    const auto count_bytes = [&](const PartSet& set) {
      for (const Manifest::Part& part : set.parts)
        next->bytes_read += open_listed(directory_, part).stamp().bytes;
    };
    if (starts_anew) count_bytes(manifest.whole);
    std::ranges::for_each(*changes, count_bytes);

    Tables tables;
    for (const auto& [name, listed] : manifest.entries.tables) {
      std::shared_ptr<LiveTable>& table = tables[name];
      table = starts_anew ? std::make_shared<LiveTable>(ServedFormat{listed.width, manifest.bits})
                          : tables_.at(name);
      if (table->needs_repacking()) table = table->repacked();
    }
    std::byte* const buffers = work.take<std::byte>(2 * piece_bytes);
    if (starts_anew) {
      // Nobody reads these tables yet, so each set can use the records that the one before
      // replaced.
      apply(manifest, {&manifest.whole, 1}, tables, *next, buffers);
      for (const PartSet& set : *changes) apply(manifest, {&set, 1}, tables, *next, buffers);
    } else {
      apply(manifest, *changes, tables, *next, buffers);
    }
    tables_.swap(tables);
    latest_.set(offer);
    return true;
  }

  // Applies all of the sets to all tables, or nothing. `next` gets their versions, and the tensors
  // of the feed's last version if that is among the sets.
  void apply(const FeedManifest& manifest, std::span<const PartSet> sets, const Tables& tables,
             ModelVersion& next, std::byte* buffers) const {
    next.tables.clear();
    std::map<std::string, LiveTable::Update> updates;
    for (const auto& [name, table] : tables) {
      table->reclaim();
      updates.emplace(name, *table);
    }
    for (const PartSet& set : sets) {
      SetReader reader(directory_, manifest.feed, set, buffers);
      for (auto& [name, update] : updates)
        reader.plan_table(name, tables.at(name)->format(), update);
      if (set.version == manifest.last().version) {
        for (const auto& [name, listed] : manifest.entries.tensors)
          reader.plan_tensor(name, listed, next.tensors[name]);
      }
      reader.run();
    }
    for (auto& [name, update] : updates) next.tables[name] = update.prepare();
    for (auto& [name, update] : updates) update.commit();
  }

  Path directory_;
  Path manifest_path_ = directory_ / manifest_name;
  std::mutex refreshing_;
  std::optional<std::string> handled_text_;  // the manifest of the last refresh that did not fail
  Tables tables_;
  Latest<ModelVersion> latest_;
};

}  // namespace rankops::detail
