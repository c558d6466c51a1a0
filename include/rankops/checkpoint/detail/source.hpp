// What a load reads from: the parts of a checkpoint, or one safetensors file as its only part.
#pragma once

#include "rankops/checkpoint/detail/any_ranks.hpp"
#include "rankops/checkpoint/detail/source_part.hpp"
#include "rankops/checkpoint/detail/wrong_paths.hpp"

namespace rankops::detail {

class Source {
 public:
  /// Collective. Rank 0 alone reads the manifest, so all load one checkpoint even during a save.
  /// `buffer` has room for `piece_bytes`, and is used only from `verify` on.
  Source(AnyRanks& ranks, const Path& path, const Wanted& wanted, std::byte* buffer)
      : ranks_(ranks),
        wanted_(wanted),
        path_(path),
        buffer_(buffer),
        most_open_(greater(256 / ranks.size, 4)) {
    std::error_code ignored;  // opening it as a file names the cause
    const bool asks = ranks.rank == 0 && std::filesystem::is_directory(path, ignored);
    has_manifest_ = !ranks.from_first(asks ? "directory" : "").empty();
    if (!has_manifest_) {
      open_single_file();
      return;
    }
    index_ = path / manifest_name;
    if (ranks.rank == 0 && is_missing(index_)) refuse_without_manifest(path);
    const std::string text = ranks.from_first(ranks.rank == 0 ? read_manifest_text(index_) : "");
    manifest_ = parse_manifest(index_, checkpoint_format, text, wanted);
  }

  bool has_manifest() const { return has_manifest_; }

  /// For a single file, one that lists its tensors as replicated.
  const Manifest& manifest() const { return manifest_; }

  /// The file that lists the entries.
  const Path& index() const { return index_; }

  Index parts() const { return has_manifest_ ? std::ssize(manifest_.parts) : 1; }

  /// Calls use(part), which it opens the first time. The first few stay open, so that a save that
  /// removes them does no harm; all would be more than a process with many ranks may have.
  template <std::invocable<SourcePart&> Use>
  void with_part(Index number, const Use& use) {
    auto found = opened_.find(number);
    if (found == opened_.end()) {
      SourcePart opened = open(number);
      const bool stays_open = opened.may_stay_open && std::ssize(opened_) < most_open_;
      found = opened_.emplace(number, Opened{std::move(opened), stays_open}).first;
      verify_if_copy(number, found->second.part);
    }
    SourcePart& part = found->second.part;
    use(part);
    part.require_unchanged();
    if (!found->second.stays_open) part.close();
  }

  /// Collective. The ranks share out the parts, and compare each with its checksum.
  void verify() {
    if (!has_manifest_) return require_one_file();
    std::vector<File::Identity> own(to_size(ceil_div(parts(), ranks_.size)));
    for (Index number = ranks_.rank; number < parts(); number += ranks_.size) {
      with_part(number, [&](SourcePart& part) {
        require_checksum(number, part);
        own[to_size(number / ranks_.size)] = part.identity;
      });
    }
    verified_ = ranks_.gather_values(own);
  }

 private:
  struct Opened {
    SourcePart part;
    bool stays_open;
  };

  void require_checksum(Index number, SourcePart& part) const {
    part.require_checksum(manifest_.parts[to_size(number)], part.checksum(buffer_));
  }

  // Hosts may each have a copy of the directory. Then another rank's check says nothing of ours.
  void verify_if_copy(Index number, SourcePart& part) const {
    if (verified_.empty()) return;
    const Index at = number % ranks_.size * ceil_div(parts(), ranks_.size) + number / ranks_.size;
    if (verified_[to_size(at)] != part.identity) require_checksum(number, part);
  }

  // A single file has no checksum of its own, so the ranks compare theirs.
  void require_one_file() {
    if (ranks_.size == 1) return;
    std::vector<std::uint64_t> own;
    with_part(0, [&](SourcePart& part) { own.push_back(part.checksum(buffer_)); });
    const std::vector<std::uint64_t> all = ranks_.gather_values(own);
    if (all[0] == own[0]) return;
    refuse_file(path_, "the ranks see different files: its checksum is ", hexadecimal(own[0]),
                ", but that of rank 0's is ", hexadecimal(all[0]));
  }

  void open_single_file() {
    index_ = path_;
    File file = File::to_read(path_);
    refuse_other_formats(file);
    const SourcePart& part =
        opened_.emplace(0, Opened{{std::move(file), wanted_}, true}).first->second.part;
    manifest_.names = part.header.names;
    for (const auto& [name, tensor] : part.header.tensors) {
      manifest_.tensors[name] = {tensor.type, tensor.shape, {}};
    }
  }

  SourcePart open(Index number) const {
    return open_part(path_, manifest_.parts[to_size(number)], part_label(number, parts()), wanted_);
  }

  AnyRanks& ranks_;
  Wanted wanted_;
  Path path_;
  std::byte* buffer_;
  Path index_;
  Index most_open_;
  bool has_manifest_ = false;
  Manifest manifest_;
  std::map<Index, Opened> opened_;
  std::vector<File::Identity> verified_;  // [rank, round]: the files that the ranks verified
};

}  // namespace rankops::detail
