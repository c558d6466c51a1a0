// Open files, whose every failure is a `FileError` that names them.
#pragma once

#include <dirent.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <memory>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "rankops/core/error.hpp"
#include "rankops/core/index.hpp"

namespace rankops::detail::inline RANKOPS_ISA {

using Path = std::filesystem::path;

template <class... Pieces>
[[noreturn]] void refuse_file(const Path& path, const Pieces&... cause) {
  fail<FileError>(path.c_str(), cause...);
}

/// For a system call that has just failed.
[[noreturn]] inline void refuse_call(const Path& path, const char* action, int error = errno) {
  refuse_file(path, "cannot ", action, ": ", std::generic_category().message(error));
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

class File {
 public:
  /// What changes when a file is written to or replaced.
  struct Stamp {
    Index bytes = 0;
    Index nanoseconds = 0;

    bool operator==(const Stamp&) const = default;
  };

  /// Refuses a pipe or a device, without waiting for it.
  static File to_read(const Path& path) {
    File file(path, O_RDONLY | O_NONBLOCK, "open it");
    if (!S_ISREG(file.status().st_mode)) refuse_file(path, "it is not a regular file");
    return file;
  }

  /// Refuses a name that is taken.
  static File to_write(const Path& path) {
    return {path, O_WRONLY | O_CREAT | O_EXCL, "create it"};
  }

  static File directory(const Path& path) {
    return {path, O_RDONLY | O_DIRECTORY, "open the directory"};
  }

  File(File&& other) noexcept
      : path_(std::move(other.path_)), descriptor_(std::exchange(other.descriptor_, -1)) {}
  File& operator=(File&&) = delete;

  ~File() {
    if (descriptor_ >= 0) ::close(descriptor_);
  }

  const Path& path() const { return path_; }

  Stamp stamp() const {
    const struct stat now = status();
    const auto seconds = static_cast<std::uint64_t>(now.st_mtim.tv_sec);
    return {now.st_size,
            static_cast<Index>(seconds * 1'000'000'000 + to_size(now.st_mtim.tv_nsec))};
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
  /// shows in `sync`.
  void start_flushing() const {
#if defined(SYNC_FILE_RANGE_WRITE)
    ::sync_file_range(descriptor_, 0, 0, SYNC_FILE_RANGE_WRITE);
#endif
  }

  /// Returns when what was written would survive a loss of power.
  void sync() const {
    while (::fsync(descriptor_) != 0) {
      if (errno != EINTR) refuse_call(path_, "flush it to the disk");
    }
  }

  /// Ends the writing. A network file system may report a failed write only here.
  void finish() {
    sync();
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
  File(const Path& path, int flags, const char* action)
      : path_(path), descriptor_(::open(path.c_str(), flags | O_CLOEXEC, 0666)) {
    if (descriptor_ < 0) refuse_call(path_, action);
  }

  struct stat status() const {
    struct stat now{};
    if (::fstat(descriptor_, &now) != 0) refuse_call(path_, "examine it");
    return now;
  }

  Path path_;
  int descriptor_;
};

}  // namespace rankops::detail
