// The linker sends this program's calls on files through here, so that tests can watch them and
// make them fail. Only main.cpp may include it.
#pragma once

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <functional>
#include <string_view>

namespace rankops::test {

/// While it lives, hook(name) runs before each of the calling thread's calls. It returns an `errno`
/// with which the call fails, 0 to let it be, or `in_part` to let a transfer move one byte and
/// a lock succeed whoever holds it. "open" and "fsync" of a directory end in " directory".
class Intercepted {
 public:
  using Hook = std::function<int(std::string_view call)>;
  static constexpr int in_part = -1;

  explicit Intercepted(Hook hook) : hook_(std::move(hook)) { current_ = &hook_; }
  Intercepted(const Intercepted&) = delete;
  Intercepted& operator=(const Intercepted&) = delete;
  ~Intercepted() { current_ = nullptr; }

  static int verdict(std::string_view call) {
    const Hook* const hook = std::exchange(current_, nullptr);  // its own calls go through
    const int error = hook != nullptr ? (*hook)(call) : 0;
    current_ = hook;
    if (error > 0) errno = error;
    return error;
  }

 private:
  static inline thread_local const Hook* current_ = nullptr;
  Hook hook_;
};

extern "C" {
decltype(::close) __real_close;
decltype(::flock) __real_flock;
decltype(::mkdir) __real_mkdir;
int __real_open(const char* path, int flags, ...);
decltype(::pread) __real_pread;
decltype(::rename) __real_rename;
decltype(::unlink) __real_unlink;
decltype(::write) __real_write;

// NOLINTBEGIN(misc-definitions-in-headers)
int __wrap_close(int file) {
  const int result = __real_close(file);  // a failed close has closed, too
  return Intercepted::verdict("close") > 0 ? -1 : result;
}

// As on NFS, a file must be open for writing to be locked.
int __wrap_flock(int file, int operation) {
  const int error = Intercepted::verdict("flock");
  if (error != 0) return error > 0 ? -1 : 0;
  return (::fcntl(file, F_GETFL) & O_ACCMODE) == O_RDONLY ? 0 : __real_flock(file, operation);
}

// No test can cut the power, so a flush would only make them wait for a busy disk.
int __wrap_fsync(int file) {
  struct stat status{};
  if (::fstat(file, &status) != 0) return -1;
  return Intercepted::verdict(S_ISDIR(status.st_mode) ? "fsync directory" : "fsync") > 0 ? -1 : 0;
}

int __wrap_mkdir(const char* path, mode_t mode) {
  return Intercepted::verdict("mkdir") > 0 ? -1 : __real_mkdir(path, mode);
}

int __wrap_open(const char* path, int flags, mode_t mode) {
  const char* const call = (flags & O_DIRECTORY) != 0 ? "open directory" : "open";
  return Intercepted::verdict(call) > 0 ? -1 : __real_open(path, flags, mode);
}

ssize_t __wrap_pread(int file, void* to, size_t bytes, off_t offset) {
  const int error = Intercepted::verdict("pread");
  return error > 0 ? -1 : __real_pread(file, to, error < 0 ? 1 : bytes, offset);
}

int __wrap_rename(const char* from, const char* to) {
  return Intercepted::verdict("rename") > 0 ? -1 : __real_rename(from, to);
}

int __wrap_unlink(const char* path) {
  return Intercepted::verdict("unlink") > 0 ? -1 : __real_unlink(path);
}

ssize_t __wrap_write(int file, const void* from, size_t bytes) {
  const int error = Intercepted::verdict("write");
  return error > 0 ? -1 : __real_write(file, from, error < 0 ? 1 : bytes);
}
// NOLINTEND(misc-definitions-in-headers)
}

}  // namespace rankops::test
