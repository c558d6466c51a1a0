// Where thread ranks meet, and learn that one of them never will.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <span>
#include <vector>

#include "rankops/comm/options.hpp"
#include "rankops/core/index.hpp"
#include "rankops/core/spin.hpp"

namespace rankops::detail {

class ThreadGroup {
 public:
  ThreadGroup(int size, const CommOptions& options)
      : size_(size), timeout_(options.timeout), offers_(to_size(size)), meetings_(to_size(size)) {}

  int size() const { return size_; }
  bool closed() const { return closed_; }

  /// Waits for all ranks, and returns their offers. Either all of them return or all throw, so an
  /// offer is never read after its owner has given up.
  std::span<const void* const> meet(int rank, const void* offer) {
    std::unique_lock lock(mutex_);
    if (absent_ >= 0) refuse();
    offers_[to_size(rank)] = offer;
    const Index meeting = ++meetings_[to_size(rank)];
    const Index round = arrive();
    const auto settled = [&] { return round_ != round || absent_ >= 0; };
    lock.unlock();
    if (!spin_until(settled) || round_ == round) {
      lock.lock();
      if (!changed_.wait_until(lock, deadline_after(timeout_), settled)) {
        int late = 0;
        while (meetings_[to_size(late)] == meeting) ++late;
        closed_ = true;
        break_up(late, Absence::timed_out);
      }
      if (round_ == round) refuse();
    }
    return offers_;
  }

  /// Waits until all ranks have finished with the offers. They have all arrived, so they will.
  void part() noexcept {
    std::unique_lock lock(mutex_);
    const Index round = arrive();
    const auto done = [&] { return round_ != round; };
    lock.unlock();
    if (spin_until(done)) return;
    lock.lock();
    changed_.wait(lock, done);
  }

  void leave(int rank, bool threw) {
    const std::lock_guard lock(mutex_);
    if (absent_ < 0) break_up(rank, threw ? Absence::threw : Absence::returned);
  }

  void close(int rank) noexcept {
    const std::lock_guard lock(mutex_);
    closed_ = true;
    if (absent_ < 0) break_up(rank, Absence::closed);
  }

 private:
  enum class Absence : std::uint8_t { returned, threw, timed_out, closed };

  // Returns the round that this rank is in. The last to arrive ends it.
  Index arrive() {
    const Index round = round_;
    if (++arrived_ == size_) {
      arrived_ = 0;
      ++round_;
      changed_.notify_all();
    }
    return round;
  }

  void break_up(int rank, Absence absence) {
    absence_ = absence;
    absent_ = rank;
    changed_.notify_all();
  }

  [[noreturn]] void refuse() const {
    const int rank = absent_;
    if (absence_ == Absence::timed_out) {
      fail<CommError>("ThreadComm", "rank ", rank, " did not arrive within the timeout of ",
                      timeout_.count(), " ms; the communicator is now closed");
    }
    if (absence_ == Absence::closed) {
      fail<CommError>("ThreadComm", "rank ", rank, " gave up, and closed the communicator");
    }
    fail<CommError>("ThreadComm", "rank ", rank,
                    absence_ == Absence::threw ? " threw" : " returned",
                    " and left, so it cannot join this collective");
  }

  int size_;
  std::chrono::milliseconds timeout_;
  std::vector<const void*> offers_;
  std::vector<Index> meetings_;  // how many each rank has come to
  std::mutex mutex_;
  std::condition_variable changed_;
  int arrived_ = 0;
  Absence absence_ = Absence::returned;
  // Written under the mutex; atomic so that a waiter can poll them.
  std::atomic<Index> round_ = 0;
  std::atomic<int> absent_ = -1;
  std::atomic<bool> closed_ = false;
};

}  // namespace rankops::detail
