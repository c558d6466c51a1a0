// The threads that a context owns.
#pragma once

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "rankops/core/index.hpp"
#include "rankops/core/spin.hpp"
#include "rankops/cpu/detail/tuning.hpp"

namespace rankops::detail {

/// Lends helpers to one caller at a time. The caller never waits for a helper to wake up, so the
/// work has to be such that any number of helpers, or none, completes it.
class ThreadPool {
 public:
  using Work = std::function<void(Index)>;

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

  /// Calls work(0) here, and offers work(1) to work(workers − 1) to helpers until that returns.
  void run(int workers, const Work& work) noexcept {
    if (was_forked()) return work(0);
    work_ = &work;
    {
      const std::lock_guard lock(mutex_);
      offers_ = workers - 1;
    }
    for (int helper = 1; helper < workers; ++helper) offered_.notify_one();
    work(0);
    offers_ = 0;
    const auto idle = [this] { return busy_ == 0; };
    if (spin_until(idle)) return;
    std::unique_lock lock(mutex_);
    finished_.wait(lock, idle);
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
  void serve() {
    const auto wanted = [this] { return offers_ > 0 || stopping_; };
    while (!stopping_) {
      if (!spin_until(wanted)) {
        std::unique_lock lock(mutex_);
        ++asleep_;
        offered_.wait(lock, wanted);
        --asleep_;
      }
      ++busy_;  // before taking an offer, so that the caller cannot miss this helper
      int offer = offers_;
      while (offer > 0 && !offers_.compare_exchange_weak(offer, offer - 1)) {
      }
      if (offer > 0) (*work_)(offer);
      if (--busy_ == 0) {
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
  const Work* work_ = nullptr;
  std::atomic<int> offers_ = 0;
  std::atomic<int> busy_ = 0;
  std::atomic<int> asleep_ = 0;
  std::atomic<bool> stopping_ = false;
  std::chrono::steady_clock::time_point last_brief_;
  int brief_streak_ = 0;
};

}  // namespace rankops::detail
