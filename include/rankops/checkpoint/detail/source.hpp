// What a load reads from: the parts of a checkpoint, or one safetensors file as its only part.
#pragma once

#include "rankops/checkpoint/detail/checksum.hpp"
#include "rankops/checkpoint/detail/manifest.hpp"
#include "rankops/checkpoint/detail/pieces.hpp"
#include "rankops/checkpoint/detail/team.hpp"

namespace rankops::detail::inline RANKOPS_ISA {

/// One file, and its checked header.
class SourcePart {
 public:
  SourcePart(File&& file, const Entries& wanted)
      : path(file.path()),
        stamp(file.stamp()),
        header(file, stamp.bytes, wanted),
        file_(std::move(file)) {}

  /// Null if there is none of that name.
  const StoredTensor* find(const std::string& name) const {
    const auto found = header.tensors.find(name);
    return found == header.tensors.end() ? nullptr : &found->second;
  }

  /// Refuses a tensor that is missing, or of another type or shape. An extent may be `dynamic`.
  const StoredTensor& tensor(const std::string& name, Dtype type, const Shape& shape) const {
    const StoredTensor* const found = find(name);
    if (found == nullptr) {
      refuse_file(path, "it has no tensor ", in_quotes(name), "; it holds ", header.names.text());
    }
    if (found->type != type.name || !matches(found->shape, shape)) {
      refuse_file(path, in_quotes(name), " is stored as ", described(found->type, found->shape),
                  ", but must be ", described(type.name, shape));
    }
    return *found;
  }

  void read(Index offset, void* to, Index bytes) {
    if (!file_) file_.emplace(File::to_read(path));
    file_->read(offset, to, bytes);
  }

  /// The next read opens it again.
  void close() { file_.reset(); }

  /// For after the reading.
  void require_unchanged() const {
    if (file_ && file_->stamp() != stamp) refuse_file(path, "it changed while it was read");
  }

  Path path;
  File::Stamp stamp;
  SafetensorsHeader header;

 private:
  std::optional<File> file_;
};

class Source {
 public:
  /// Collective. Rank 0 alone reads the manifest, so all load one checkpoint even during a save.
  Source(Team& team, const Path& path, const Entries& wanted)
      : wanted_(wanted), path_(path), most_open_(greater(256 / team.size, 4)) {
    std::error_code ignored;  // opening it as a file names the cause
    const bool asks = team.rank == 0 && std::filesystem::is_directory(path, ignored);
    has_manifest_ = !team.from_first(asks ? "directory" : "").empty();
    if (!has_manifest_) {
      open_single_file(team);
      return;
    }
    index_ = path / manifest_name;
    const std::string text = team.from_first(team.rank == 0 ? read_manifest_text(index_) : "");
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
    }
    SourcePart& part = found->second.part;
    use(part);
    part.require_unchanged();
    if (!found->second.stays_open) part.close();
  }

  /// Reads all of a part. `buffer` has room for `piece_bytes`.
  void verify(Index number, std::byte* buffer) {
    if (!has_manifest_) return;
    with_part(number, [&](SourcePart& part) {
      const std::string found = hexadecimal(checksum_of([&](const auto& add) {
        for (Index at = 0; at < part.stamp.bytes; at += piece_bytes) {
          const Index count = lesser(piece_bytes, part.stamp.bytes - at);
          part.read(at, buffer, count);
          add(buffer, count);
        }
      }));
      if (const std::string& due = manifest_.parts[to_size(number)].checksum; found != due) {
        refuse_file(part.path, "it is damaged, or from another save: its checksum is ",
                    in_quotes(found), ", but ", manifest_name, " says ", in_quotes(due));
      }
    });
  }

 private:
  struct Opened {
    SourcePart part;
    bool stays_open;
  };

  void open_single_file(Team& team) {
    index_ = path_;
    const SourcePart& part =
        opened_.emplace(0, Opened{{File::to_read(path_), wanted_}, true}).first->second.part;
    for (const File::Stamp& stamp : team.gather_values(std::vector{part.stamp})) {
      if (stamp.bytes != part.stamp.bytes) refuse_file(path_, "the ranks see different files");
    }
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

  const Entries& wanted_;
  Path path_;
  Path index_;
  Index most_open_;
  bool has_manifest_ = false;
  Manifest manifest_;
  std::map<Index, Opened> opened_;
};

}  // namespace rankops::detail
