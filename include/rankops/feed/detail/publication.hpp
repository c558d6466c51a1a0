// A publish: a save that adds a set of parts to those of earlier versions, and keeps as many as
// fit.
#pragma once

#include "rankops/checkpoint/detail/save.hpp"
#include "rankops/feed/detail/outgoing_table.hpp"

namespace rankops::detail {

inline void require_finite(const std::string& name, const BorrowedTensor& tensor,
                           std::byte* buffer) {
  Index before = 0;
  stream_out(tensor, buffer, [&](const std::byte* piece, Index bytes) {
    const Index count = bytes / tensor.type.bytes();
    if (const Index at = first_not_finite(piece, tensor.type, 0, count); at < count) {
      fail<ValueError>(publish_op, in_quotes(name), " holds ", real_at(piece, tensor.type, at),
                       " at position ", before + at, ", but must be finite");
    }
    before += count;
  });
}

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
  Publication(Path directory, int bits) : path_(std::move(directory)), bits_(bits) {}

  /// Collective. Rank 0 fills `directory`, which the caller keeps until all ranks have left the
  /// call.
  void write(Cpu& cpu, AnyRanks& ranks, const Entries& entries,
             std::optional<SaveDirectory>& directory) {
    check_path("the directory", path_);
    require_finite_tensors(entries);
    Manifest listed = checked_manifest(ranks, entries, cpu.strict());
    ranks.require_same("bits", {std::to_string(bits_)});
    watch(entries);
    ranks.meet();

    FeedManifest manifest;
    std::vector<Turn> turns;
    if (ranks.rank == 0)
      turns.push_back(take_turn(directory.emplace(path_, feed_format), manifest));
    const Turn turn = ranks.gather_values(turns)[0];
    manifest.feed = ranks.from_first(manifest.feed);
    manifest.bits = bits_;
    manifest.entries = std::move(listed);
    attempted_ = {manifest.feed, hexadecimal(turn.plan.id), turn.version};
    if (ranks.rank != 0) make_directory(path_);  // this host may remember that it was missing
    write_sets(cpu, ranks, entries, turn, manifest);
    ranks.meet();  // after which no other rank can fail
    if (ranks.rank != 0) return;

    directory->commit(manifest.all_parts(),
                      feed_manifest_text(directory->manifest_path(), manifest));
    directory
        ->try_to_tidy();  // the version is out, so a failure is left for the next publish to report
    directory.reset();
  }

  /// For when all ranks know that `write` succeeded. Returns the version.
  Index finish() noexcept {
    for (const auto& [name, changes] : changes_) changes->clear();
    knows_changes_ = true;
    published_ = std::exchange(attempted_, {});
    return published_.version;
  }

 private:
  struct Mark {
    std::string feed{};
    std::string id{};
    Index version = 0;
  };

  // What rank 0 finds in the directory.
  struct Turn {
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

  static void require_finite_tensors(const Entries& entries) {
    std::vector<std::byte> buffer(piece_bytes);
    for (const auto& [name, tensor] : entries.tensors) {
      if (is_real(tensor.type)) require_finite(name, tensor, buffer.data());
    }
  }

  void watch(const Entries& entries) {
    for (const auto& [name, table] : entries.tables) {
      if (changes_.contains(name) && table->is_watched_by(changes_.at(name))) continue;
      knows_changes_ = false;
      changes_.insert_or_assign(name, table->watch());
    }
  }

  // The manifest is read after the draft is made, so that a job which commits later overtakes us.
  Turn take_turn(SaveDirectory& directory, FeedManifest& found) {
    directory.tidy();
    Turn turn{directory.begin(), published_.version + 1};
    const Path& path = directory.manifest_path();
    if (is_missing(path)) {
      found.feed = published_.version > 0 ? published_.feed : hexadecimal(random_id());
      return turn;
    }
    found = parse_feed_manifest(path, read_manifest_text(path));
    turn.version = found.last().version + 1;
    if (published_.version == 0) return turn;
    // A publish that ended with a lost rank may have taken effect.
    if (found.last().id == attempted_.id) published_ = attempted_;
    if (found.last().id != published_.id) {
      refuse_file(
          path, "it has version ", found.last().version,
          ", which is not the last that this publisher wrote; a feed has one publisher at a time");
    }
    turn.may_add_changes =
        std::ranges::all_of(found.all_parts(), [this](const Manifest::Part& part) {
          std::error_code ignored;
          return std::filesystem::file_size(path_ / part.file, ignored) == to_size(part.bytes);
        });
    if (turn.may_add_changes)
      turn.needed = FeedRoom::of(found.whole, *found.changes_after(found.whole.id));
    return turn;
  }

  // Writes the changes, all of the version, or both, and enters them in the manifest.
  void write_sets(Cpu& cpu, AnyRanks& ranks, const Entries& entries, const Turn& turn,
                  FeedManifest& manifest) const {
    PartSet whole{turn.version, attempted_.id};
    PartSet changes{turn.version, attempted_.id,
                    ranks.from_first(turn.may_add_changes ? manifest.last().id : "")};
    const auto writer_for = [&](const PartSet& set, const char* kind) {
      return PartWriter(path_ / turn.plan.part_name(ranks.rank, kind),
                        set.label(manifest.feed, ranks.rank, ranks.size), entries, ranks.rank);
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
    const bool adds_changes =
        turn.may_add_changes && all.unknown_changes == 0 && all.changes < all.whole;
    if (adds_changes) {
      changes.parts = write_parts(ranks, changes_part, turn.plan, changes_kind);
      manifest.changes.push_back(std::move(changes));
    } else {
      manifest.changes.clear();
    }
    if (!adds_changes || (turn.needed + FeedRoom::of(all.changes, ranks.size)).exceeds(allowed)) {
      whole.parts = write_parts(ranks, whole_part, turn.plan, whole_kind);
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
  std::map<std::string, std::shared_ptr<Changes>>
      changes_;                 // since the last publish that succeeded
  bool knows_changes_ = false;  // whether those are complete
  Mark published_;
  Mark attempted_;
};

}  // namespace rankops::detail
