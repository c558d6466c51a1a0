// The directory that a save writes to, and the one step that replaces its checkpoint.
//
// A lock keeps other jobs out, but some file systems lock only within a host, so nothing depends on
// it. A save makes the draft of its manifest before any part, and commits by renaming that draft.
// Whoever removes a save's parts first removes its draft, and then reads the manifest. So that save
// has either committed, and the manifest shows it, or it never will.
#pragma once

#include <random>
#include <set>

#include "rankops/checkpoint/detail/checksum.hpp"
#include "rankops/checkpoint/detail/manifest.hpp"

namespace rankops::detail {

/// Makes its parents too. It does not look first, because NFS remembers for a while that a name was
/// missing, and only `mkdir` is sure to ask the server.
inline void make_directory(const Path& path) {
  const auto try_make = [&] { return ::mkdir(path.c_str(), 0777) == 0 ? 0 : errno; };
  int error = try_make();
  if (error == ENOENT && path.has_relative_path() && path.has_parent_path()) {
    make_directory(path.parent_path());
    error = try_make();
  }
  if (error == 0) return File::sync_directory(path / "..");
  struct stat status{};
  if (::stat(path.c_str(), &status) != 0) refuse_call(path, "make the directory", error);
  if (!S_ISDIR(status.st_mode)) {
    refuse_file(path, "it is a file, but must be a directory");
  }
}

/// Refuses a second job, where the file system can. Its file exists only during a save.
class SaveLock {
 public:
  static constexpr const char* name = "rankops-save-lock";

  explicit SaveLock(const Path& directory) : file_(File::to_lock(directory / name)) {
    if (!file_ || (file_->try_lock() && file_->is_in_place())) return;
    refuse_file(directory, "another job is saving to it");
  }

  SaveLock(const SaveLock&) = delete;
  SaveLock& operator=(const SaveLock&) = delete;

  ~SaveLock() {
    if (!file_) return;
    ::unlink(file_->path().c_str());
    file_->unlock();
  }

 private:
  std::optional<File> file_;
};

inline std::uint64_t random_id() {
  std::random_device random;
  return std::uint64_t{random()} << 32U | random();
}

/// What each rank needs to write its part. Every save has names of its own, so no file is ever
/// written twice.
struct SavePlan {
  /// Starts the names of all files of this save.
  std::string stem() const { return std::string(reserved_prefix) + hexadecimal(id); }

  std::string part_name(Index rank, std::string_view kind = "") const {
    return stem() + '-' + std::string(kind) + std::to_string(rank) + ".safetensors";
  }

  std::uint64_t id = 0;
  std::optional<Permissions> permissions;
};

/// Rank 0 alone holds one, and so it alone renames and removes.
class SaveDirectory {
 public:
  /// Makes the directory and takes it for this save.
  SaveDirectory(const Path& path, const Format& format)
      : path_(prepared(path, format)), format_(format) {}

  SaveDirectory(const SaveDirectory&) = delete;
  SaveDirectory& operator=(const SaveDirectory&) = delete;

  /// Removes the files of a save that failed.
  ~SaveDirectory() {
    if (!draft_) return;
    draft_.reset();
    try_to_tidy(/*own_only=*/true);
  }

  const Path& manifest_path() const { return manifest_; }

  /// Removes what earlier and interrupted saves left. It must not come between `begin` and
  /// `commit`.
  void tidy() const { tidy(reserved_prefix); }

  void try_to_tidy(bool own_only = false) const noexcept {
    try {
      own_only ? tidy(plan_.stem()) : tidy();
    } catch (const std::exception&) {
      // What is left does no harm, and a later save removes it or says why not.
    }
  }

  /// Makes the draft.
  const SavePlan& begin() {
    plan_ = {random_id(), old_permissions()};
    draft_.emplace(File::to_write(draft_of(plan_.stem()), plan_.permissions));
    return plan_;
  }

  /// For when all parts are on the disk. If it throws, the old manifest is still in place.
  void commit(const std::vector<Manifest::Part>& parts, const std::string& manifest) {
    try {
      replace_manifest(parts, manifest);
    } catch (const FileError&) {
      if (!is_missing(draft_->path())) throw;
      refuse_file(path_, "another job began to save to it, and overtook this save");
    }
    draft_.reset();
  }

 private:
  using Names = std::set<std::string>;

  static const Path& prepared(const Path& path, const Format& format) {
    make_directory(path);
    const Path manifest = path / manifest_name;
    try {
      if (!is_missing(manifest))
        require_known_format(manifest, format, read_manifest_text(manifest));
    } catch (const FileError& error) {
      throw FileError(error.what() + std::string("; a save does not replace it"));
    }
    return path;
  }

  static std::string stem_of(const std::string& name) {
    return name.substr(0, reserved_prefix.size() + 16);
  }

  Path draft_of(const std::string& stem) const { return path_ / (stem + ".json"); }

  // Returns whether there was such a file.
  static bool remove(const Path& path) {
    if (::unlink(path.c_str()) == 0) return true;
    if (errno != ENOENT && errno != EISDIR) refuse_call(path, "remove it");
    return false;
  }

  Names files_of_saves(std::string_view prefix) const {
    Names files;
    for (const std::string& name : names_in(path_)) {
      if (name.starts_with(prefix) && name != SaveLock::name) files.insert(name);
    }
    return files;
  }

  // New files allow nothing that one of the old ones forbids.
  std::optional<Permissions> old_permissions() const {
    Names files = files_of_saves(reserved_prefix);
    files.insert(manifest_name);
    std::optional<Permissions> common;
    for (const std::string& name : files) {
      struct stat status{};
      if (::stat((path_ / name).c_str(), &status) != 0 || !S_ISREG(status.st_mode)) continue;
      if (!common) common = {0666, status.st_gid};
      common->mode &= status.st_mode;
    }
    return common;
  }

  void replace_manifest(const std::vector<Manifest::Part>& parts, const std::string& text) {
    for (const Manifest::Part& part : parts) require_here(part);
    draft_->write(text.data(), std::ssize(text));
    draft_->finish();
    File::sync_directory(path_);
    if (::rename(draft_->path().c_str(), manifest_.c_str()) != 0) {
      refuse_call(manifest_, "rename the new manifest to it");
    }
  }

  // Ranks with directories of their own would otherwise replace a checkpoint by one with a hole.
  void require_here(const Manifest::Part& part) const {
    const Path path = path_ / part.file;
    std::error_code error;
    if (std::filesystem::file_size(path, error) == to_size(part.bytes)) return;
    refuse_file(path, "rank 0 does not see the file that was written (",
                error ? error.message() : "its size differs",
                "); all ranks must save to one directory, on a shared file system");
  }

  // Removes the files with this prefix that no checkpoint needs. Parts that had no draft were once
  // committed, and may be the last copy of a model, so they stay until a whole checkpoint is here.
  void tidy(std::string_view prefix) const {
    Names files = files_of_saves(prefix);
    std::map<std::string, bool> had_draft;
    for (const std::string& name : files) {
      const std::string stem = stem_of(name);
      if (!had_draft.contains(stem)) had_draft[stem] = remove(draft_of(stem));
    }
    const Manifest current =
        is_missing(manifest_)
            ? Manifest{}
            : parse_manifest(manifest_, format_, read_manifest_text(manifest_), no_name);
    bool is_whole = !current.parts.empty();
    for (const Manifest::Part& part : current.parts) {
      files.erase(part.file);
      is_whole = is_whole && !is_missing(path_ / part.file);
    }
    File::sync_directory(path_);  // or a loss of power could bring back an older manifest
    for (const std::string& name : files) {
      if (is_whole || had_draft[stem_of(name)]) remove(path_ / name);
    }
  }

  Path path_;
  const Format& format_;
  Path manifest_ = path_ / manifest_name;
  SaveLock lock_{path_};
  SavePlan plan_;
  std::optional<File> draft_;  // from `begin` to `commit`
};

}  // namespace rankops::detail
