// What the operating system lets this process have, and what it has.
#pragma once

#include <sys/resource.h>
#include <unistd.h>

#include <fstream>
#include <string>

#include "rankops/core/index.hpp"

namespace rankops::test {

/// A line of /proc/self/status, such as "VmRSS:", in bytes.
inline Index status_bytes(std::string_view name) {
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word && word != name;) continue;
  Index kib = 0;
  status >> kib;
  return 1024 * kib;
}

inline Index resident_bytes() { return status_bytes("VmRSS:"); }

/// The most that was resident since the last call.
inline Index peak_resident_bytes() {
  const Index peak = status_bytes("VmHWM:");
  std::ofstream("/proc/self/clear_refs") << "5";
  return peak;
}

/// A sanitizer keeps freed memory, and adds its own.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
inline constexpr bool counts_resident_memory = false;
#else
inline constexpr bool counts_resident_memory = true;
#endif

/// While it lives, the process may have only so many files open.
class OpenFileLimit {
 public:
  explicit OpenFileLimit(rlim_t most) {
    ::getrlimit(RLIMIT_NOFILE, &before_);
    const rlimit lower{most, before_.rlim_max};
    ::setrlimit(RLIMIT_NOFILE, &lower);
  }

  OpenFileLimit(const OpenFileLimit&) = delete;
  OpenFileLimit& operator=(const OpenFileLimit&) = delete;
  ~OpenFileLimit() { ::setrlimit(RLIMIT_NOFILE, &before_); }

 private:
  rlimit before_{};
};

}  // namespace rankops::test
