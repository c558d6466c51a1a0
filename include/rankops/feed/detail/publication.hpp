// A publish: a save that adds a set of parts to those of earlier versions, and keeps as many as
// fit.
#pragma once

#include "rankops/checkpoint/detail/save.hpp"
#include "rankops/feed/detail/outgoing_table.hpp"
#include "rankops/feed/detail/takeover.hpp"

namespace rankops::detail {

inline constexpr ValueRule rule_of_a_publish{publish_op, true, true, ", but must be finite"};

/// The room that some sets take in the directory, or may take.
struct FeedRoom {
  /// A little under three whole versions. Few enough sets keep the manifest quick to read.
  static FeedRoom allowed(Index whole_bytes, int nranks) {
    return {whole_bytes * 5 / 2 + (Index{512} << 10U), greater(lesser(16384 / nranks, 256), 2)};
  }

  /// Of one set. Each part also has its lines in the manifest.
  static FeedRoom of(Index bytes, Index parts) { return {bytes + 320 * parts, 1}; }

  static FeedRoom of(const PartSet& whole, std::span<const PartSet> changes) {
    FeedRoom sum = of(whole.bytes(), std::ssize(whole.parts));
    for (const PartSet& set : changes) sum = sum + of(set.bytes(), std::ssize(set.parts));
    return sum;
  }

  FeedRoom operator+(const FeedRoom& other) const {
    return {bytes + other.bytes, sets + other.sets};
  }
  bool exceeds(const FeedRoom& limit) const { return bytes > limit.bytes || sets > limit.sets; }

  Index bytes = 0;
  Index sets = 0;
};

/// What a publisher remembers from one publish to the next.
class Publication {
 public:
  Publication(Path directory, int bits, bool replaces)
      : path_(std::move(directory)), bits_(bits), replaces_(replaces) {}

  void write(Cpu& cpu, AnyRanks& ranks, const Entries& entries,
             std::shared_ptr<SaveDirectory>& directory) {
    check_path("the directory", path_);
    Manifest listed = checked_manifest(ranks, entries, cpu.strict(), rule_of_a_publish);
    ranks.require_same("the options", {"bits " + std::to_string(bits_),
                                       replaces_ ? "replace true" : "replace false"});
    add_row_counts(ranks, entries, listed);
    watch(entries);
    ranks.meet();

    FeedManifest manifest;
    std::vector<NextVersion> planned;
    if (ranks.rank == 0) planned.push_back(plan_version(directory, listed, manifest));
    const NextVersion next = ranks.gather_values(planned)[0];
    manifest.feed = ranks.from_first(manifest.feed);
    manifest.bits = bits_;
    manifest.entries = std::move(listed);
    attempted_ = {manifest.feed, hexadecimal(next.plan.id), next.version};
    if (ranks.rank != 0) make_directory(path_);  // this host may remember that it was missing
    write_sets(cpu, ranks, entries, next, manifest);
    ranks.meet();  // after which no other rank can fail
    if (ranks.rank != 0) return;

    attempted_.lineage = manifest.lineage = manifest.lineage.continued_by(id_);
    const std::vector<Manifest::Part> parts = manifest.all_parts();
    for (const Manifest::Part& part : parts) {
      const auto known = published_.fingerprints.find(part.file);
      attempted_.fingerprints[part.file] = known != published_.fingerprints.end()
                                               ? known->second
                                               : File::fingerprint_of(path_ / part.file);
    }
    directory->commit(parts, feed_manifest_text(directory->manifest_path(), manifest));
    // The version is out, so a failure is left for the next publish to report.
    directory->try_to_tidy();
    directory.reset();
  }

  Index finish() noexcept {
    for (const auto& [name, changes] : changes_) changes->clear();
    knows_changes_ = true;
    published_ = std::exchange(attempted_, {});
    return published_.version;
  }

 private:
  // A version of this publisher's. Only rank 0 knows the last two members.
  struct Mark {
    std::string feed{};
    std::string id{};
    Index version = 0;
    Lineage lineage{};
    std::map<std::string, File::Fingerprint>
        fingerprints{};  // of the parts that its manifest lists
  };

  // What rank 0 decides from the directory, and tells the others.
  struct NextVersion {
    SavePlan plan;
    Index version = 0;
    bool may_add_changes = false;
    FeedRoom needed{};  // by a new subscriber
  };

  struct Sizes {
    Index whole = 0;
    Index changes = 0;
    Index unknown_changes = 0;
  };

  static void add_row_counts(AnyRanks& ranks, const Entries& entries, Manifest& listed) {
    std::vector<Index> own;
    for (const auto& [name, table] : entries.tables) own.push_back(table->size());
    const std::vector<Index> all = ranks.gather_values(own);
    for (std::size_t first = 0; auto& [name, table] : listed.tables) {
      table.rows = 0;
      for (std::size_t at = first++; at < all.size(); at += own.size()) *table.rows += all[at];
    }
  }

  void watch(const Entries& entries) {
    for (const auto& [name, table] : entries.tables) {
      if (changes_.contains(name) && table->is_watched_by(changes_.at(name))) continue;
      knows_changes_ = false;
      changes_.insert_or_assign(name, table->watch());
    }
  }

  // Whether the parts of this publisher's last version are as it left them.
  bool are_parts_intact() const {
    return !published_.fingerprints.empty() &&
           std::ranges::all_of(published_.fingerprints, [this](const auto& part) {
             return part.second.bytes > 0 &&
                    File::fingerprint_of(path_ / part.first) == part.second;
           });
  }

  // Another publisher would have removed our parts, so with those in place a manifest that fails
  // its checksum is our own. Nobody can read it, and the next version is written as if it were
  // missing.
  void remove_damaged_manifest() const {
    const Path path = path_ / manifest_name;
    if (published_.version == 0 || is_missing(path) || is_sealed(read_manifest_text(path)) ||
        !are_parts_intact())
      return;
    if (::unlink(path.c_str()) != 0) refuse_call(path, "remove it");
  }

  // Whether an earlier publisher found the directory deleted, and wrote to it, before it could
  // learn that this one had replaced it.
  bool is_from_a_predecessor(const Lineage& found) const {
    return !found.publishers.empty() && !found.has(id_) &&
           published_.lineage.has(found.publishers.back()) &&
           found.published > published_.lineage.published;
  }

  // For rank 0. Leaves in `found` the manifest that the new version is to be entered in. That is
  // read after the draft is made, so that a job which commits later overtakes us.
  NextVersion plan_version(std::shared_ptr<SaveDirectory>& directory, const Manifest& listed,
                           FeedManifest& found) {
    if (!replaced_.empty()) throw FileError(replaced_);
    remove_damaged_manifest();
    directory = std::make_shared<SaveDirectory>(path_, feed_format);
    directory->tidy();
    NextVersion next{directory->begin(), published_.version + 1};
    if (id_.empty()) id_ = hexadecimal(random_id());
    const Path& path = directory->manifest_path();
    if (is_missing(path)) {
      found.feed = published_.version > 0 ? published_.feed : hexadecimal(random_id());
      found.lineage = published_.lineage;
      return next;
    }
    found = parse_feed_manifest(path, read_manifest_text(path));
    // A publish that ended with a lost rank may have taken effect.
    if (found.last().id == attempted_.id) published_ = attempted_;
    next.version = greater(found.last().version, published_.version) + 1;
    if (published_.version == 0) {
      if (!replaces_) require_same_model(path_, found, listed);
    } else if (found.last().id == published_.id) {
      next.may_add_changes = are_parts_intact();
      next.needed = FeedRoom::of(found.whole, *found.changes_after(found.whole.id));
    } else if (is_from_a_predecessor(found.lineage)) {
      found.lineage = {published_.lineage.publishers, found.lineage.published};
    } else {
      replaced_ = path.native() + ": it has had version " + std::to_string(found.last().version) +
                  ", which is not the last that this publisher wrote, version " +
                  std::to_string(published_.version) +
                  "; a feed has one publisher at a time, and only a new Publisher can take it back";
      throw FileError(replaced_);
    }
    return next;
  }

  // Writes the changes, all of the version, or both, and enters them in the manifest.
  void write_sets(Cpu& cpu, AnyRanks& ranks, const Entries& entries, const NextVersion& next,
                  FeedManifest& manifest) const {
    PartSet whole{next.version, attempted_.id};
    PartSet changes{next.version, attempted_.id,
                    ranks.from_first(next.may_add_changes ? manifest.last().id : "")};
    const auto writer_for = [&](const PartSet& set, const char* kind) {
      return PartWriter(path_ / next.plan.part_name(ranks.rank, kind),
                        set.label(manifest.feed, ranks.rank, ranks.size), entries, ranks.rank,
                        rule_of_a_publish);
    };
    PartWriter whole_part = writer_for(whole, whole_kind);
    PartWriter changes_part = writer_for(changes, changes_kind);
    std::deque<OutgoingTable> tables;
    for (const auto& [name, table] : entries.tables) {
      tables.emplace_back(name, *table, *changes_.at(name), bits_).add_all_to(whole_part);
      tables.back().add_changes_to(changes_part, cpu);
    }
    Sizes all;
    for (const Sizes& its : ranks.gather_values(
             std::vector<Sizes>{{whole_part.bytes(), changes_part.bytes(), !knows_changes_}})) {
      all = {all.whole + its.whole, all.changes + its.changes,
             all.unknown_changes + its.unknown_changes};
    }

    const FeedRoom allowed = FeedRoom::allowed(all.whole, ranks.size);
    // Changes that pile up are written a second time, and a new server reads them all. From half of
    // a whole version on, they would cost more than they save.
    const bool adds_changes =
        next.may_add_changes && all.unknown_changes == 0 && all.changes < all.whole / 2;
    if (adds_changes) {
      changes.parts = write_parts(ranks, changes_part, next.plan, changes_kind);
      manifest.changes.push_back(std::move(changes));
    } else {
      manifest.changes.clear();
    }
    if (!adds_changes || (next.needed + FeedRoom::of(all.changes, ranks.size)).exceeds(allowed)) {
      whole.parts = write_parts(ranks, whole_part, next.plan, whole_kind);
      manifest.whole = std::move(whole);
    }
    // Changes from before the whole set only serve subscribers that are behind.
    std::span<const PartSet> kept = manifest.changes;
    while (kept.size() > 1 && kept[0].version <= manifest.whole.version &&
           FeedRoom::of(manifest.whole, kept).exceeds(allowed)) {
      kept = kept.subspan(1);
    }
    manifest.changes.erase(manifest.changes.begin(), manifest.changes.end() - std::ssize(kept));
  }

  static constexpr const char* whole_kind = "whole-";
  static constexpr const char* changes_kind = "changes-";

  Path path_;
  int bits_;
  bool replaces_;
  std::string id_;        // in the feed's lineage
  std::string replaced_;  // the refusal, once the feed has had another publisher's version
  std::map<std::string, std::shared_ptr<Changes>> changes_;  // since `published_`
  bool knows_changes_ = false;                               // whether those are complete
  Mark published_;
  Mark attempted_;
};

RANKOPS_COMPILED_ONCE Opaque<Publication> new_publication(const Path& directory, int bits,
                                                          bool replaces) {
  return {new Publication(directory, bits, replaces), [](Publication* own) { delete own; }};
}

RANKOPS_COMPILED_ONCE void write_version(Publication& publication, Cpu& cpu, AnyRanks& ranks,
                                         const Entries& entries,
                                         std::shared_ptr<SaveDirectory>& directory) {
  publication.write(cpu, ranks, entries, directory);
}

RANKOPS_COMPILED_ONCE Index finish_version(Publication& publication) noexcept {
  return publication.finish();
}

}  // namespace rankops::detail
