// The threads that a context owns.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include "rankops/core/index.hpp"
#include "rankops/core/spin.hpp"
#include "rankops/cpu/detail/tuning.hpp"

namespace rankops::detail {

/// Lends helpers to one caller at a time. The caller never waits for a helper to wake up, so the
/// work has to be such that any number of helpers, or none, completes it.
class ThreadPool {
 public:
  using Work = std::function<void(Index)>;

  RANKOPS_PER_ISA explicit ThreadPool(int helpers) : threads_(new std::thread[to_size(helpers)]) {
    try {
      for (; started_ < helpers; ++started_) {
        threads_[to_size(started_)] = std::thread([this] { serve(); });
      }
    } catch (...) {
      stop();
      throw;
    }
  }

  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  RANKOPS_PER_ISA ~ThreadPool() { stop(); }

  /// Calls work(0) here, and offers work(1) to work(workers − 1) to helpers until that returns.
  RANKOPS_PER_ISA void run(int workers, const Work& work) noexcept {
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
  RANKOPS_PER_ISA bool takes_brief_work() {
    if (asleep_ < started_) return true;
    const auto now = std::chrono::steady_clock::now();
    brief_streak_ = now - last_brief_ < spin_time ? brief_streak_ + 1 : 0;
    last_brief_ = now;
    return brief_streak_ >= offers_that_pay;
  }

 private:
  RANKOPS_PER_ISA void serve() {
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

  RANKOPS_PER_ISA void stop() {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    offered_.notify_all();
    for (int helper = 0; helper < started_; ++helper) threads_[to_size(helper)].join();
  }

  std::unique_ptr<std::thread[]> threads_;
  int started_ = 0;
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
