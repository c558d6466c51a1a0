// Counts what `operator new` hands out, and makes it fail. allocations.cpp replaces it.
#pragma once

#include <atomic>

namespace rankops::test {

/// Of all threads, since the program started.
extern std::atomic<long> allocations;

/// Of the calling thread, since it started.
long allocated_bytes();

/// While it lives, the calling thread's allocation number `first`, counted from 0, fails; and every
/// later one too if the shortage is `lasting`.
class Shortage {
 public:
  Shortage(long first, bool lasting);
  Shortage(const Shortage&) = delete;
  Shortage& operator=(const Shortage&) = delete;
  ~Shortage();

  /// Whether an allocation has failed.
  bool struck() const { return seen_ > first_; }

  /// Counts an allocation, and returns whether it fails.
  bool refuses() { return seen_++ == first_ || (lasting_ && struck()); }

 private:
  long first_;
  bool lasting_;
  long seen_ = 0;
};

}  // namespace rankops::test
