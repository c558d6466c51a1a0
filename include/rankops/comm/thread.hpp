// Ranks as threads of one process.
#pragma once

#include <concepts>
#include <cstring>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "rankops/comm/communicator.hpp"
#include "rankops/comm/shared_buffers.hpp"
#include "rankops/comm/thread_group.hpp"

namespace rankops {

/// One rank of `run_ranks`.
class ThreadComm {
 public:
  ThreadComm(detail::ThreadGroup& group, int rank) : group_(group), rank_(rank) {}
  ThreadComm(const ThreadComm&) = delete;
  ThreadComm& operator=(const ThreadComm&) = delete;

  int rank() const { return rank_; }
  int size() const { return group_.size(); }

  /// See `ClosableCommunicator`. The ranks share one state, so it closes for all of them at once.
  void close() noexcept { group_.close(rank_); }
  bool closed() const { return group_.closed(); }

  /// See `SharedMemoryCommunicator`.
  template <std::invocable<std::span<const void* const>> Use>
  void share(Cpu& /*cpu*/, const void* mine, const Use& use) {
    const std::span<const void* const> all = group_.meet(rank_, mine);
    try {
      use(all);
    } catch (...) {
      group_.part();
      throw;
    }
    group_.part();
  }

  /// See `Communicator`.
  void all_gather(Cpu& cpu, const void* send, void* receive, std::span<const Index> bytes) {
    using namespace detail;
    constexpr const char* op = "ThreadComm::all_gather";
    const Index total = check_or_close(*this, [&] { return checked_total(op, bytes, size()); });
    const SharedBuffers buffers{.purpose = op,
                                .rows = 1,
                                .row_bytes = total,
                                .input = send,
                                .input_stride = bytes[to_size(rank_)]};
    share(cpu, &buffers, [&](std::span<const void* const> shared) {
      require_same_call(shared);
      for (int rank = 0; rank < size(); ++rank) {
        if (buffers_of(shared, rank).input_stride == bytes[to_size(rank)]) continue;
        close();  // other ranks may expect the right counts, and go on
        fail<CommError>(op, "rank ", rank, " gives ", buffers_of(shared, rank).input_stride,
                        " bytes, but rank ", rank_, " expects ", bytes[to_size(rank)]);
      }
      auto* next = static_cast<std::byte*>(receive);
      for (int rank = 0; rank < size(); ++rank) {
        const Index count = bytes[to_size(rank)];
        if (count > 0) std::memcpy(next, buffers_of(shared, rank).input, to_size(count));
        next += count;
      }
    });
  }

  /// See `AllToAllCommunicator`.
  void all_to_all(Cpu& cpu, std::span<const Transfer> transfers) {
    using namespace detail;
    constexpr const char* op = "ThreadComm::all_to_all";
    check_or_close(*this, [&] { check_per_rank(op, "transfers", transfers.size(), size()); });
    const SharedBuffers buffers{.purpose = op, .input = transfers.data()};
    share(cpu, &buffers, [&](std::span<const void* const> shared) {
      require_same_call(shared);
      const auto to_us_from = [&](int peer) {
        return static_cast<const Transfer*>(buffers_of(shared, peer).input)[rank_];
      };
      for (int peer = 0; peer < size(); ++peer) {
        const Transfer ours = transfers[to_size(peer)];
        const Transfer theirs = to_us_from(peer);
        if (ours.send_bytes == theirs.receive_bytes && ours.receive_bytes == theirs.send_bytes) {
          continue;
        }
        close();  // the other pairs may agree, and go on
        fail<CommError>(op, "rank ", rank_, " sends ", ours.send_bytes, " bytes and expects ",
                        ours.receive_bytes, ", but rank ", peer, " sends ", theirs.send_bytes,
                        " and expects ", theirs.receive_bytes);
      }
      for (int peer = 0; peer < size(); ++peer) {
        const Transfer& ours = transfers[to_size(peer)];
        if (ours.receive_bytes <= 0) continue;
        std::memcpy(ours.receive, to_us_from(peer).send, to_size(ours.receive_bytes));
      }
    });
  }

 private:
  detail::ThreadGroup& group_;
  int rank_;
};

namespace detail {

/// The earliest error that is no CommError, since those mostly follow from it; else the earliest.
class FirstCause {
 public:
  /// Call inside a handler.
  void note(bool is_comm_error) {
    const std::lock_guard lock(mutex_);
    std::exception_ptr& first = is_comm_error ? comm_error_ : cause_;
    if (!first) first = std::current_exception();
  }

  void rethrow() const {
    if (cause_) std::rethrow_exception(cause_);
    if (comm_error_) std::rethrow_exception(comm_error_);
  }

 private:
  std::mutex mutex_;
  std::exception_ptr cause_;
  std::exception_ptr comm_error_;
};

}  // namespace detail

/// Runs body(comm) on `nranks` threads, rank 0 on the caller's, and waits for all of them. A rank
/// that throws or returns wakes any that wait for it. Rethrows the first cause: the earliest error
/// that is no `CommError`, if there is one. It is a `ShapeError` unless `nranks` and the timeout
/// are positive.
template <std::invocable<ThreadComm&> Body>
void run_ranks(int nranks, Body&& body, const CommOptions& options = {}) {
  detail::require(nranks >= 1, "run_ranks", "nranks must be at least 1", "nranks", nranks);
  detail::check("run_ranks", options);
  detail::ThreadGroup group(nranks, options);
  detail::FirstCause first_cause;
  const auto run_rank = [&](int rank) {
    bool threw = true;
    try {
      ThreadComm comm(group, rank);
      body(comm);
      threw = false;
    } catch (const CommError&) {
      first_cause.note(true);
    } catch (...) {
      first_cause.note(false);
    }
    group.leave(rank, threw);
  };

  std::vector<std::thread> threads(detail::to_size(nranks));
  int started = 1;
  try {
    for (; started < nranks; ++started) {
      threads[detail::to_size(started)] = std::thread(run_rank, started);
    }
    run_rank(0);
  } catch (...) {  // no more threads were to be had
    first_cause.note(false);
    group.leave(started, true);
  }
  for (int rank = 1; rank < started; ++rank) threads[detail::to_size(rank)].join();
  first_cause.rethrow();
}

}  // namespace rankops
