// What a load reads from: the parts of a checkpoint, or one safetensors file as its only part.
#pragma once

#include "rankops/checkpoint/detail/any_ranks.hpp"
#include "rankops/checkpoint/detail/checksum.hpp"
#include "rankops/checkpoint/detail/manifest.hpp"
#include "rankops/checkpoint/detail/pieces.hpp"
#include "rankops/checkpoint/detail/wrong_paths.hpp"

namespace rankops::detail {

/// One file, and its checked header.
class SourcePart {
 public:
  SourcePart(File&& file, const Entries& wanted)
      : path(file.path()),
        stamp(file.stamp()),
        identity(file.identity()),
        header(file, stamp.bytes, wanted),
        file_(std::move(file)) {}

  /// Null if there is none of that name.
  const StoredTensor* find(const std::string& name) const {
    const auto found = header.tensors.find(name);
    return found == header.tensors.end() ? nullptr : &found->second;
  }

  /// Refuses a tensor that is missing, or of another type or shape. An extent may be `dynamic`.
  const StoredTensor& tensor(const std::string& name, ElementType type, const Shape& shape) const {
    const StoredTensor* const found = find(name);
    if (found == nullptr) {
      refuse_file(path, "it has no tensor ", in_quotes(name), "; it holds ", header.names.text());
    }
    if (found->type != dtype_name(type) || !matches(found->shape, shape)) {
      refuse_file(path, in_quotes(name), " is stored as ", described(found->type, found->shape),
                  ", but must be ", described(dtype_name(type), shape));
    }
    return *found;
  }

  void read(Index offset, void* to, Index bytes) {
    if (!file_) file_.emplace(File::to_read(path));
    file_->read(offset, to, bytes);
  }

  /// Reads all of it. `buffer` has room for `piece_bytes`.
  std::uint64_t checksum(std::byte* buffer) {
    return checksum_of([&](const auto& add) {
      for (Index at = 0; at < stamp.bytes; at += piece_bytes) {
        const Index count = lesser(piece_bytes, stamp.bytes - at);
        read(at, buffer, count);
        add(buffer, count);
      }
    });
  }

  /// The next read opens it again.
  void close() { file_.reset(); }

  /// For after the reading.
  void require_unchanged() const {
    if (file_ && file_->stamp() != stamp) refuse_file(path, "it changed while it was read");
  }

  Path path;
  File::Stamp stamp;
  File::Identity identity;
  SafetensorsHeader header;

 private:
  std::optional<File> file_;
};

class Source {
 public:
  /// Collective. Rank 0 alone reads the manifest, so all load one checkpoint even during a save.
  /// `buffer` has room for `piece_bytes`, and is used only when a part is first opened or verified.
  Source(AnyRanks& ranks, const Path& path, const Entries& wanted, std::byte* buffer)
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
    manifest_ = parse_manifest(index_, text, wanted);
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
      found = opened_.emplace(number, Opened{open(number), std::ssize(opened_) < most_open_}).first;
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
    const std::string found = hexadecimal(part.checksum(buffer_));
    if (const std::string& due = manifest_.parts[to_size(number)].checksum; found != due) {
      refuse_file(part.path, "it is damaged, or from another save: its checksum is ",
                  in_quotes(found), ", but ", manifest_name, " says ", in_quotes(due));
    }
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
    const Manifest::Part& listed = manifest_.parts[to_size(number)];
    File file = File::to_read(path_ / listed.file);
    if (const Index bytes = file.stamp().bytes; bytes != listed.bytes) {
      refuse_file(file.path(), "it is ", bytes < listed.bytes ? "cut short" : "too long",
                  ", or from another save: its size is ", bytes, " bytes, but ", manifest_name,
                  " says ", listed.bytes);
    }
    SourcePart part(std::move(file), wanted_);
    if (const std::string due = part_label(number, parts()); part.header.label != due) {
      refuse_file(part.path, "it calls itself part ", in_quotes(part.header.label), ", but ",
                  manifest_name, " lists it as part ", in_quotes(due));
    }
    return part;
  }

  AnyRanks& ranks_;
  const Entries& wanted_;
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
