// The CPU context: threads and scratch memory.
#pragma once

#include <atomic>
#include <concepts>
#include <functional>
#include <memory>
#include <thread>
#include <tuple>
#include <utility>

#include "rankops/core/error.hpp"
#include "rankops/cpu/detail/runtime/arena.hpp"
#include "rankops/cpu/detail/runtime/cores.hpp"
#include "rankops/cpu/detail/runtime/thread_pool.hpp"

namespace rankops {

/// The caller's own pool. It calls task(i) for each i < count, in any order and on any threads,
/// and returns when all are done. Tasks never wait for each other, and never throw.
using Executor = std::function<void(Index count, const std::function<void(Index)>& task)>;

struct CpuOptions {
  /// 0 is every core that the process may use, by its affinity and its cgroup's quota. With an
  /// executor, the most tasks that it gets at once, and 1 is those cores too.
  int threads = 1;
  /// Ranks compare their calls before they communicate. The same on all ranks.
  bool check_ranks = true;
  /// Takes the place of the context's own threads.
  Executor executor{};
  /// Leaves `all_reduce_sum` to a communicator that has its own, whose bits may vary. The same on
  /// all ranks.
  bool native_sums = false;
  /// Refuses what is almost always a mistake: an id past a table that has no `vocab_size`, offsets
  /// that leave ids out, a gradient that would ruin its row, and a shard taken for the whole.
  bool strict = true;
};

namespace detail {

struct CpuState {
  explicit CpuState(const CpuOptions& its_options) : options(its_options) {
    int& threads = options.threads;
    if (threads < 0) fail<ShapeError>("Cpu", "threads must be at least 0 (got ", threads, ')');
    const bool borrowed = options.executor != nullptr;
    if (threads == 0 || (threads == 1 && borrowed)) {
      threads = static_cast<int>(greater(usable_cores(), borrowed ? 2 : 1));
    }
    if (threads > 1 && !borrowed) pool = std::make_unique<ThreadPool>(threads - 1);
  }

  CpuState(const CpuState&) = delete;
  CpuState& operator=(const CpuState&) = delete;
  ~CpuState() {
    // After a fork, ending the pool would wait for threads that only the parent has.
    if (pool != nullptr && pool->was_forked()) std::ignore = pool.release();
  }

  CpuOptions options;
  Arena arena;
  Arena headers;  // apart, so that a failed exchange of headers sets little memory aside
  std::atomic<std::thread::id> caller{};  // the thread that is inside a call, if any
  std::atomic<bool> runs_tasks = false;   // those of `Cpu::for_each`
  std::unique_ptr<ThreadPool> pool;
};

struct CpuAccess;

}  // namespace detail

/// Threads and a scratch arena, for one caller at a time: a second gets an `Error`. `Cpu cpu;` uses
/// the calling thread alone. A context that was moved from may only be assigned to or destroyed.
class Cpu {
 public:
  Cpu() : Cpu(CpuOptions{}) {}
  /// A `ShapeError` if `threads` is negative.
  explicit Cpu(const CpuOptions& options) : state_(std::make_unique<detail::CpuState>(options)) {}

  int threads() const { return state_->options.threads; }
  bool check_ranks() const { return state_->options.check_ranks; }
  bool native_sums() const { return state_->options.native_sums; }
  bool strict() const { return state_->options.strict; }

  /// The scratch memory held between calls: what the largest call so far needed.
  Index scratch_bytes() const { return state_->arena.capacity() + state_->headers.capacity(); }

  /// Calls task(i) for each i < count, in any order, on all of the context's threads. If tasks
  /// throw, it starts no more of them, and rethrows the first exception. A task that uses this
  /// context gets an `Error`. It is defined in for_each.hpp.
  template <std::invocable<Index> Task>
  void for_each(Index count, Task&& task);

 private:
  friend detail::CpuAccess;

  explicit Cpu(detail::CpuState& borrowed) : state_(&borrowed) {}

  std::unique_ptr<detail::CpuState> state_;
};

struct detail::CpuAccess {
  static CpuState& state(Cpu& cpu) {
    if (cpu.state_->runs_tasks.load(std::memory_order_relaxed)) {
      fail<Error>("Cpu",
                  "this context is running the tasks of for_each, and serves one caller at a "
                  "time: give a task that calls an operator a context of its own");
    }
    return *cpu.state_;
  }

  /// A default context that takes no memory to make, for calls that must not fail before they can
  /// tell the other ranks.
  struct Local {
    Local() : state(CpuOptions{}), cpu(state) {}
    ~Local() { std::ignore = cpu.state_.release(); }

    CpuState state;
    Cpu cpu;
  };
};

}  // namespace rankops
