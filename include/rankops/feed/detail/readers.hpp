// Lets one writer wait for the readers that may still be looking at what it has replaced.
#pragma once

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <new>
#include <thread>

namespace rankops::detail {

/// Counts the threads that are inside some code. After a `fork`, those of the parent no longer
/// count, since they will never leave.
class Occupancy {
 public:
  /// The calling thread is inside while this lives.
  class Stay {
   public:
    explicit Stay(Occupancy& place) noexcept : word_(place.word_) {
      const std::uint64_t nobody = place.nobody();
      std::uint64_t seen = word_.load(std::memory_order_relaxed);
      while (!word_.compare_exchange_weak(seen, std::max(seen, nobody) + 1)) {
      }
    }

    Stay(const Stay&) = delete;
    Stay& operator=(const Stay&) = delete;
    ~Stay() { --word_; }

   private:
    std::atomic<std::uint64_t>& word_;
  };

  /// A thread that enters afterwards sees all that the caller has written, as this writes too.
  void wait_until_empty() noexcept {
    while (word_.fetch_add(0) > nobody()) std::this_thread::yield();
  }

  /// Whether a thread was inside when this process was forked, and none has entered since.
  bool was_occupied_at_a_fork() const noexcept {
    const std::uint64_t word = word_;
    return word < nobody() && static_cast<std::uint32_t>(word) != 0;
  }

 private:
  // How many forks lie between the first use and this process.
  static const std::atomic<std::uint64_t>& count_forks() {
    static std::atomic<std::uint64_t> forks = 0;
    static const int error = pthread_atfork(nullptr, nullptr, [] { ++forks; });
    if (error != 0) throw std::bad_alloc();
    return forks;
  }

  std::uint64_t nobody() const { return forks_.load(std::memory_order_relaxed) << 32U; }

  const std::atomic<std::uint64_t>& forks_ = count_forks();
  std::atomic<std::uint64_t> word_ = 0;  // the threads, below the forks at the last one's entry
};

/// A reader counts itself on one of two *sides*, and the writer waits for one side at a time, which
/// new readers then avoid. This is Ramalhete and Correia's Left-Right. Readers never wait.
class alignas(64) Readers {
 public:
  [[nodiscard]] Occupancy::Stay enter() noexcept { return Occupancy::Stay(sides_[side_]); }

  /// Returns when all readers that had entered before the call have left.
  void wait() noexcept {
    const int side = side_;
    sides_[1 - side].wait_until_empty();
    side_ = 1 - side;
    sides_[side].wait_until_empty();
  }

 private:
  std::atomic<int> side_ = 0;
  Occupancy sides_[2];
};

}  // namespace rankops::detail
