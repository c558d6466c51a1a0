// Open files, whose every failure is a `FileError` that names them.
#pragma once

#include <dirent.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <concepts>
#include <optional>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "rankops/checkpoint/detail/compiled_once.hpp"
#include "rankops/core/error.hpp"

namespace rankops::detail {

template <class... Pieces>
[[noreturn]] void refuse_file(const Path& path, const Pieces&... cause) {
  fail<FileError>(path.c_str(), cause...);
}

/// A system call failed in a way that says nothing of what the file holds.
class SystemCallError : public FileError {
 public:
  using FileError::FileError;
};

/// For a system call that has just failed.
[[noreturn]] inline void refuse_call(const Path& path, const char* action, int error = errno) {
  const std::string cause = std::generic_category().message(error);
  if (error == ENOENT) refuse_file(path, "cannot ", action, ": ", cause);
  fail<SystemCallError>(path.c_str(), "cannot ", action, ": ", cause);
}

/// Calls read(), and returns false if it finds a file missing or damaged.
template <std::invocable Read>
bool is_readable(const Read& read) try {
  read();
  return true;
} catch (const SystemCallError&) {
  throw;
} catch (const FileError&) {
  return false;
}

/// The system would cut a path short at a null character, and so name another file.
inline void check_path(const char* op, const Path& path) {
  if (path.empty() || path.native().find('\0') != std::string::npos) {
    fail<FileError>(op, "a path must not be empty, nor hold a null character");
  }
}

/// Not by `directory_iterator`, which in libstdc++ ends the program if an allocation fails.
inline std::vector<std::string> names_in(const Path& directory) {
  const auto close = [](DIR* open) { ::closedir(open); };
  const std::unique_ptr<DIR, decltype(close)> listing(::opendir(directory.c_str()));
  std::vector<std::string> names;
  while (listing != nullptr) {
    errno = 0;
    const dirent* const entry = ::readdir(listing.get());
    if (entry == nullptr) break;
    names.emplace_back(entry->d_name);
  }
  if (errno != 0) refuse_call(directory, "list the directory");
  return names;
}

/// Whether nothing has this name, not even a broken link.
inline bool is_missing(const Path& path) {
  struct stat status{};
  return ::lstat(path.c_str(), &status) != 0 && errno == ENOENT;
}

/// Who may read and write a file.
struct Permissions {
  mode_t mode = 0;
  gid_t group = 0;
};

class File {
 public:
  /// What changes when a file is written to or replaced.
  struct Fingerprint {
    Index bytes = 0;
    Index nanoseconds = 0;

    bool operator==(const Fingerprint&) const = default;
  };

  /// Tells a file from its copies, also on the hosts of a network file system.
  struct Identity {
    std::uint64_t inode = 0;
    Index changed = 0;

    bool operator==(const Identity&) const = default;
  };

  /// Refuses a pipe or a device, without waiting for it.
  static File to_read(const Path& path) {
    File file(path, O_RDONLY | O_NONBLOCK, "open it");
    if (!S_ISREG(file.status().st_mode)) refuse_file(path, "it is not a regular file");
    return file;
  }

  /// Refuses a name that is taken. Without `permissions`, the process's umask decides them.
  static File to_write(const Path& path, std::optional<Permissions> permissions) {
    File file(path, O_WRONLY | O_CREAT | O_EXCL, "create it", permissions ? 0600 : 0666);
    if (permissions) file.permit(*permissions);
    return file;
  }

  /// Opens or makes it for writing, without which NFS takes no lock. Returns nothing if it is
  /// another user's.
  static std::optional<File> to_lock(const Path& path) {
    return unless_forbidden(path, O_RDWR | O_CREAT | O_NOFOLLOW, "create it");
  }

  /// Returns when the directory's names would survive a loss of power, as far as that can be had:
  /// CIFS cannot flush a directory, and nobody can flush one that they may not read.
  static void sync_directory(const Path& path) {
    const std::optional<File> directory =
        unless_forbidden(path, O_RDONLY | O_DIRECTORY, "open the directory");
    const int error = directory ? directory->try_sync() : 0;
    if (error == 0 || error == EINVAL || error == ENOTSUP || error == ENOSYS) return;
    refuse_call(path, "flush it to the disk", error);
  }

  File(File&& other) noexcept
      : path_(std::move(other.path_)), descriptor_(std::exchange(other.descriptor_, -1)) {}
  File& operator=(File&&) = delete;

  ~File() {
    if (descriptor_ >= 0) ::close(descriptor_);
  }

  const Path& path() const { return path_; }

  /// All zeros if there is no such file.
  static Fingerprint fingerprint_of(const Path& path) {
    struct stat now{};
    return ::stat(path.c_str(), &now) == 0 ? Fingerprint{now.st_size, nanoseconds_of(now.st_mtim)}
                                           : Fingerprint{};
  }

  Fingerprint fingerprint() const {
    const struct stat now = status();
    return {now.st_size, nanoseconds_of(now.st_mtim)};
  }

  Identity identity() const {
    const struct stat now = status();
    return {now.st_ino, nanoseconds_of(now.st_ctim)};
  }

  /// Whether the process can afford to keep it open. A file gets the lowest number that is free, so
  /// this holds until half of those that the process may have are in use.
  bool may_stay_open() const {
    rlimit limit{};
    return ::getrlimit(RLIMIT_NOFILE, &limit) == 0 && to_size(descriptor_) < limit.rlim_cur / 2;
  }

  /// Whether its path still leads to this file.
  bool is_in_place() const {
    struct stat named{};
    return ::lstat(path_.c_str(), &named) == 0 && named.st_ino == status().st_ino;
  }

  void read(Index offset, void* to, Index bytes) const {
    for (Index done = 0; done < bytes;) {
      const Index count =
          ::pread(descriptor_, static_cast<char*>(to) + done, to_size(bytes - done), offset + done);
      if (count == 0) refuse_file(path_, "it is cut short: it ends before byte ", offset + bytes);
      if (count < 0 && errno != EINTR) refuse_call(path_, "read it");
      done += greater(count, 0);
    }
  }

  std::string read_text(Index offset, Index bytes) const {
    std::string text(to_size(bytes), '\0');
    read(offset, text.data(), bytes);
    return text;
  }

  void write(const void* from, Index bytes) {
    for (Index done = 0; done < bytes;) {
      const Index count =
          ::write(descriptor_, static_cast<const char*>(from) + done, to_size(bytes - done));
      if (count < 0 && errno != EINTR) refuse_call(path_, "write it");
      done += greater(count, 0);
    }
  }

  /// Has the disk start on what was written, so that it works while we prepare more. A failure
  /// shows in `finish`.
  void start_flushing() const {
#if defined(SYNC_FILE_RANGE_WRITE)
    ::sync_file_range(descriptor_, 0, 0, SYNC_FILE_RANGE_WRITE);
#endif
  }

  /// Ends the writing, and returns when the file would survive a loss of power. A network file
  /// system may report a failed write only here.
  void finish() {
    if (const int error = try_sync(); error != 0) refuse_call(path_, "flush it to the disk", error);
    if (::close(std::exchange(descriptor_, -1)) != 0 && errno != EINTR) {
      refuse_call(path_, "close it");
    }
  }

  /// Returns false if somebody else holds the lock. A file system without locks has no holder.
  bool try_lock() const {
    return ::flock(descriptor_, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK;
  }

  /// Closing is not enough if the process has forked in between.
  void unlock() const { ::flock(descriptor_, LOCK_UN); }

 private:
  explicit File(const Path& path) : path_(path) {}

  File(const Path& path, int flags, const char* action, mode_t mode = 0666) : File(path) {
    if (!try_open(flags, mode)) refuse_call(path_, action);
  }

  static std::optional<File> unless_forbidden(const Path& path, int flags, const char* action) {
    File file(path);
    if (file.try_open(flags, 0666)) return file;
    if (errno != EACCES) refuse_call(path, action);
    return std::nullopt;
  }

  static Index nanoseconds_of(const timespec& time) {
    return static_cast<Index>(to_size(time.tv_sec) * 1'000'000'000 + to_size(time.tv_nsec));
  }

  bool try_open(int flags, mode_t mode) {
    descriptor_ = ::open(path_.c_str(), flags | O_CLOEXEC, mode);
    return descriptor_ >= 0;
  }

  // Returns the error's number, or 0.
  int try_sync() const {
    while (::fsync(descriptor_) != 0) {
      if (errno != EINTR) return errno;
    }
    return 0;
  }

  // If the file cannot have that group, its own gets what everybody does. On a file system that has
  // no modes it stays as it was made.
  void permit(Permissions wanted) const {
    if (status().st_gid != wanted.group && ::fchown(descriptor_, ~uid_t{0}, wanted.group) != 0) {
      wanted.mode = (wanted.mode & 0707U) | (wanted.mode & 0007U) << 3U;
    }
    ::fchmod(descriptor_, wanted.mode);
  }

  struct stat status() const {
    struct stat now{};
    if (::fstat(descriptor_, &now) != 0) refuse_call(path_, "examine it");
    return now;
  }

  Path path_;
  int descriptor_ = -1;
};

}  // namespace rankops::detail
