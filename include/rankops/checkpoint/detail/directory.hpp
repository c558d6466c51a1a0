// The directory that a save writes to, and the one step that replaces its checkpoint.
#pragma once

#include <random>
#include <set>

#include "rankops/checkpoint/detail/checksum.hpp"
#include "rankops/checkpoint/detail/manifest.hpp"

namespace rankops::detail::inline RANKOPS_ISA {

/// Rank 0 alone holds one, and so it alone renames and removes. No file is ever written twice: each
/// save has names of its own, and renaming its manifest makes it the checkpoint.
class SaveDirectory {
 public:
  /// Makes the directory and takes it for this save. It also frees the room of interrupted ones.
  explicit SaveDirectory(const Path& path) : directory_(File::directory(made(path))) {
    if (!directory_.try_lock()) refuse_file(path, "another job is saving to it");
    std::random_device random;
    stem_ = std::string(reserved_prefix) + hexadecimal(std::uint64_t{random()} << 32U | random());
    try {
      if (has_manifest()) require_known_format(manifest_, read_manifest_text(manifest_));
    } catch (const FileError& error) {
      throw FileError(error.what() + std::string("; a save does not replace it"));
    }
    tidy();
  }

  SaveDirectory(const SaveDirectory&) = delete;
  SaveDirectory& operator=(const SaveDirectory&) = delete;

  /// Takes back a save that failed.
  ~SaveDirectory() {
    if (!finished_) tidy();
    directory_.unlock();
  }

  /// Starts the names of this save's files.
  const std::string& stem() const { return stem_; }

  /// For when all parts are on the disk.
  void commit(const Manifest& manifest) {
    for (const Manifest::Part& part : manifest.parts) require_here(part);
    const std::string text = manifest_text(manifest_, manifest);
    File draft = File::to_write(directory_.path() / (stem_ + ".json"));
    draft.write(text.data(), std::ssize(text));
    draft.finish();
    directory_.sync();
    if (::rename(draft.path().c_str(), manifest_.c_str()) != 0) {
      refuse_call(manifest_, "rename the new manifest to it");
    }
    finished_ = true;
    try {
      remove_all_but(manifest);
    } catch (const FileError& error) {
      throw FileError(error.what() + std::string("; the new checkpoint is in place"));
    }
  }

 private:
  // A new directory survives a loss of power only once its parent is flushed.
  static const Path& made(const Path& path) {
    Path reached = path.is_absolute() ? "" : ".";
    for (const Path& step : path) {
      const Path parent = std::exchange(reached, reached / step);
      if (::access(reached.c_str(), F_OK) == 0) continue;
      if (::mkdir(reached.c_str(), 0777) != 0 && errno != EEXIST) {
        refuse_call(path, "make the directory");
      }
      File::directory(parent).sync();
    }
    return path;
  }

  bool has_manifest() const {
    struct stat status{};
    return ::lstat(manifest_.c_str(), &status) == 0 || errno != ENOENT;
  }

  // Ranks with directories of their own would otherwise replace a checkpoint by one with a hole.
  void require_here(const Manifest::Part& part) const {
    const Path path = directory_.path() / part.file;
    std::error_code error;
    if (std::filesystem::file_size(path, error) == to_size(part.bytes)) return;
    refuse_file(path, "rank 0 does not see the file that was written (",
                error ? error.message() : "its size differs",
                "); all ranks must save to one directory, on a shared file system");
  }

  void remove_all_but(const Manifest& current) const {
    directory_.sync();  // or a loss of power could bring back a manifest whose parts are gone
    std::set<std::string> kept;
    for (const Manifest::Part& part : current.parts) kept.insert(part.file);
    for (const std::string& name : names_in(directory_.path())) {
      if (!name.starts_with(reserved_prefix) || kept.contains(name)) continue;
      const Path path = directory_.path() / name;
      if (::unlink(path.c_str()) != 0 && errno != ENOENT && errno != EISDIR) {
        refuse_call(path, "remove it");
      }
    }
  }

  // It asks the manifest on the disk, because a rename that reports a failure may have happened.
  void tidy() const noexcept {
    try {
      remove_all_but(has_manifest() ? parse_manifest(manifest_, read_manifest_text(manifest_), {})
                                    : Manifest{});
    } catch (const std::exception&) {
      // What is left does no harm, and the next save that finishes removes it or says why not.
    }
  }

  File directory_;
  Path manifest_ = directory_.path() / manifest_name;
  std::string stem_;
  bool finished_ = false;
};

}  // namespace rankops::detail
