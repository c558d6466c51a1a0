// The threads that a context owns.
#pragma once

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "rankops/core/index.hpp"
#include "rankops/core/spin.hpp"
#include "rankops/cpu/detail/tuning.hpp"

namespace rankops::detail {

/// Lends helpers to one caller at a time. The caller never waits for a helper to wake up: it does
/// what none has taken.
///
/// Passing a cache line between cores can take 0.2 µs, so caller and helpers meet in a single one,
/// and take a lock or ask the system only if one of them sleeps.
class ThreadPool {
 public:
  struct Work {
    void (*call)(const void* data, Index worker);
    const void* data;
    std::span<const std::byte> soon_read;  // helpers fetch all of this at once
  };

  explicit ThreadPool(int helpers) {
    try {
      while (std::ssize(threads_) < helpers) threads_.emplace_back([this] { serve(); });
    } catch (...) {
      stop();
      throw;
    }
  }

  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool() { stop(); }

  /// Whether this process is a fork of the one that started the helpers. It has none of them then,
  /// and a lock that one of them held is never released.
  bool was_forked() const { return getpid() != process_; }

  /// Does the work once for each worker: for 0 here, and for the others wherever a thread is free.
  void run(int workers, const Work& work) noexcept {
    board_.work = work;
    board_.state = static_cast<std::uint64_t>(workers - 1);
    if (asleep_ > 0 && !was_forked()) {
      {
        const std::lock_guard lock(mutex_);
      }  // a helper that is falling asleep has then done so
      for (int helper = 1; helper < workers; ++helper) offered_.notify_one();
    }
    work.call(work.data, 0);
    while (const Index offer = take_offer(0)) work.call(work.data, offer);
    const auto idle = [this] { return board_.state == 0; };
    if (poll(idle)) return;
    std::unique_lock lock(mutex_);
    caller_sleeps_ = true;
    finished_.wait(lock, idle);
    caller_sleeps_ = false;
  }

  /// Whether to offer work that takes about as long as waking a helper: if one is still awake, or
  /// if such work has been coming so often that it would stay awake.
  bool takes_brief_work() {
    if (asleep_ < std::ssize(threads_)) return true;
    const auto now = std::chrono::steady_clock::now();
    brief_streak_ = now - last_brief_ < spin_time ? brief_streak_ + 1 : 0;
    last_brief_ = now;
    return brief_streak_ >= offers_that_pay;
  }

 private:
  /// The state counts the open offers in its low half, and the busy helpers in its high half.
  static constexpr std::uint64_t one_busy = std::uint64_t{1} << 32U;

  /// Returns a worker's number, or 0 if none is left.
  Index take_offer(std::uint64_t busy) {
    std::uint64_t state = board_.state;
    while (state % one_busy > 0 && !board_.state.compare_exchange_weak(state, state - 1 + busy)) {
    }
    return static_cast<Index>(state % one_busy);
  }

  template <std::predicate Ready>
  static bool poll(const Ready& ready) {
    for (int polls = 0; polls < polls_without_yielding; ++polls) {
      if (ready()) return true;
#if defined(__SSE2__) && !defined(__CUDACC__)
      __builtin_ia32_pause();
#endif
    }
    return spin_until(ready);
  }

  void serve() {
    const auto wanted = [this] { return board_.state % one_busy > 0 || stopping_; };
    while (!stopping_) {
      if (!poll(wanted)) {
        std::unique_lock lock(mutex_);
        ++asleep_;
        offered_.wait(lock, wanted);
        --asleep_;
      }
      const Index offer = take_offer(one_busy);
      if (offer == 0) continue;
      const Work work = board_.work;
      __builtin_prefetch(work.data);
      for (std::size_t at = 0; at < work.soon_read.size(); at += cache_line) {
        __builtin_prefetch(&work.soon_read[at]);
      }
      work.call(work.data, offer);
      if ((board_.state -= one_busy) == 0 && caller_sleeps_) {
        const std::lock_guard lock(mutex_);
        finished_.notify_one();
      }
    }
  }

  void stop() {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    offered_.notify_all();
    for (std::thread& helper : threads_) helper.join();
  }

  std::vector<std::thread> threads_;
  pid_t process_ = getpid();
  std::mutex mutex_;
  std::condition_variable offered_;
  std::condition_variable finished_;
  std::chrono::steady_clock::time_point last_brief_;
  int brief_streak_ = 0;
  struct alignas(2 * cache_line) {  // some processors fetch lines in pairs
    std::atomic<std::uint64_t> state = 0;
    Work work{};
  } board_;
  std::atomic<int> asleep_ = 0;
  std::atomic<bool> caller_sleeps_ = false;
  std::atomic<bool> stopping_ = false;
};

}  // namespace rankops::detail
