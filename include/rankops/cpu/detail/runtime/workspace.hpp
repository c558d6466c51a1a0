// One call's use of its context: scratch that lasts until the call ends, and parallel loops.
#pragma once

#include <atomic>
#include <cfenv>
#include <concepts>
#include <span>
#include <thread>

#include "rankops/cpu/context.hpp"

namespace rankops::detail {

/// A rough cost in processor cycles. It only decides how many threads are worth waking.
using Cycles = double;

constexpr Cycles cycles_to_move(Index rows, Index row_bytes) {
  return static_cast<Cycles>(rows) * (4 + static_cast<Cycles>(row_bytes) / 8);
}

constexpr Cycles cycles_to_multiply(Index m, Index n, Index k) {
  return static_cast<Cycles>(m + 4) * static_cast<Cycles>(n + 4) * static_cast<Cycles>(k + 4) / 16;
}

/// A half-open run of indices.
struct Range {
  Index begin = 0;
  Index end = 0;

  constexpr Index size() const { return end - begin; }
};

/// The `part`-th run of `length` indices out of `count`.
constexpr Range nth_range(Index part, Index length, Index count) {
  return {lesser(part * length, count), lesser((part + 1) * length, count)};
}

/// The first i < count for which `holds`, or `count`. Once true, it stays true.
template <std::predicate<Index> Holds>
constexpr Index first_where(Index count, const Holds& holds) {
  Index low = 0;
  while (low < count) {
    const Index middle = low + (count - low) / 2;
    if (holds(middle)) {
      count = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

/// Lends the floating-point mode of the thread that made it to other threads: flush-to-zero and the
/// direction of rounding change bits, and each thread has its own.
class CallersFloatMode {
 public:
  CallersFloatMode() { get_mode(&mode_); }

  template <std::invocable Work>
  void run(const Work& work) const {
    const bool elsewhere = std::this_thread::get_id() != caller_;
    Mode own;
    if (elsewhere) {
      get_mode(&own);
      set_mode(&mode_);
    }
    work();
    if (elsewhere) set_mode(&own);
  }

 private:
#if defined(FE_DFL_MODE)  // these take a tenth of the time of the whole environment's
  using Mode = femode_t;
  static int get_mode(Mode* mode) { return fegetmode(mode); }
  static int set_mode(const Mode* mode) { return fesetmode(mode); }
#else
  using Mode = std::fenv_t;
  static int get_mode(Mode* mode) { return std::fegetenv(mode); }
  static int set_mode(const Mode* mode) { return std::fesetenv(mode); }
#endif

  std::thread::id caller_ = std::this_thread::get_id();
  Mode mode_;
};

/// The tasks of a loop on several threads. Each worker has its own share of them, so that from call
/// to call it meets the data that its cache holds. When that is done it helps with the others'.
class alignas(cache_line) SharedLoop {
 public:
  using Call = void (*)(const void* task, Index at, int worker);

  SharedLoop(Index count, int workers, const void* task, Call call)
      : task_(task),
        call_(call),
        count_(count),
        batch_(ceil_div(count, Index{16} * workers)),
        share_count_(lesser(workers, max_shares)),
        share_length_(ceil_div(count, share_count_)) {
    for (Index share = 0; batch_ < share_length_ && share < share_count_; ++share) {
      shares_[share].taken.store(batch_, std::memory_order_relaxed);
    }
  }

  /// Must be called once for each worker, as the first batch of a share is left to its own.
  void work_as(Index worker) const {
    mode_.run([&] {
      if (worker < share_count_) run_batch(worker, 0, worker);
      for (Index step = 0; batch_ < share_length_ && step < share_count_; ++step) {
        const Index share = (worker + step) % share_count_;
        std::atomic<Index>& taken = shares_[share].taken;
        while (taken.load(std::memory_order_relaxed) < share_length_) {
          run_batch(share, taken.fetch_add(batch_, std::memory_order_relaxed), worker);
        }
      }
    });
  }

 private:
  static constexpr Index max_shares = 32;

  void run_batch(Index share, Index first, Index worker) const {
    const Range own = nth_range(share, share_length_, count_);
    for (Index at = own.begin + first; at < lesser(own.begin + first + batch_, own.end); ++at) {
      call_(task_, at, static_cast<int>(worker));
    }
  }

  const void* task_;
  Call call_;
  Index count_;
  Index batch_;
  Index share_count_;
  Index share_length_;
  CallersFloatMode mode_;
  mutable struct alignas(cache_line) {
    std::atomic<Index> taken;
  } shares_[max_shares];
};

/// The workers that a loop is cut for. A `brief` one is not worth waking a thread.
struct Crew {
  int size = 1;
  bool brief = false;
};

/// Holds the context for the calling thread, which may nest calls, as a communicator's might.
class Workspace {
 public:
  explicit Workspace(Cpu& cpu) : Workspace(CpuAccess::state(cpu)) {}
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;

  ~Workspace() {
    state_.arena.release(mark_);
    if (outermost_) state_.caller.store({}, std::memory_order_release);
  }

  /// Uninitialised. Take all scratch before writing an output, and size it by shapes, never by the
  /// values in a tensor: then a second call of the same size allocates nothing.
  template <class T>
  T* take(Index count) {
    if (!product_fits(count, bytes_of<T>)) throw std::bad_alloc();
    return static_cast<T*>(state_.arena.take(count * bytes_of<T>));
  }

  /// The objects make_one(0) to make_one(count − 1), in scratch. They are never destroyed.
  template <class T, std::invocable<Index> MakeOne>
    requires std::is_trivially_destructible_v<T>
  std::span<T> make(Index count, const MakeOne& make_one) {
    T* const all = take<T>(count);
    for (Index at = 0; at < count; ++at) new (all + at) T(make_one(at));
    return {all, to_size(count)};
  }

  /// For one step of the call, whose scratch the next step then finds in the cache. This one must
  /// take nothing while that lives.
  Workspace for_a_step() { return Workspace(state_); }

  int threads() const { return state_.options.threads; }

  int workers_for(Cycles cost) const {
    const Cycles worth = cost / cycles_per_worker;
    const int threads = state_.options.threads;
    return worth < 2 ? 1 : worth < threads ? static_cast<int>(worth) : threads;
  }

  /// The same for tasks that take no longer if one thread does them all. Even a brief loop of these
  /// gets a second worker, if one of the context's own threads is awake.
  Crew crew_for(Cycles cost) const {
    const int workers = workers_for(cost);
    if (workers == 1 && cost > least_shared_cycles && state_.pool != nullptr) return {2, true};
    return {workers};
  }

  template <std::invocable<Index, int> Task>
  void for_each(Index count, Crew crew, const Task& task) {
    for_each(count, crew.brief && !state_.pool->takes_brief_work() ? 1 : crew.size, task);
  }

  /// Calls task(i, worker) for each i < count. No two tasks run at once as one `worker`. Helpers
  /// fetch the task itself at once, so a brief one is quicker if it holds copies and not
  /// references.
  template <std::invocable<Index, int> Task>
  void for_each(Index count, int workers, const Task& task) {
    run(count, workers, std::as_bytes(std::span(&task, 1)),
        [](const void* erased, Index at, int worker) {
          (*static_cast<const Task*>(erased))(at, worker);
        });
  }

  /// Calls body(range) for runs that together cover [0, count). Results must not depend on where
  /// the runs are cut, because that depends on the number of threads.
  template <std::invocable<Range> Body>
  void for_ranges(Index count, Cycles cost, const Body& body) {
    if (count == 0) return;
    const int workers = workers_for(cost);
    const Index length = workers == 1 ? count : ceil_div(count, Index{8} * workers);
    for_each(workers == 1 ? 1 : ceil_div(count, length), workers,
             [&](Index part, int /*worker*/) { body(nth_range(part, length, count)); });
  }

 private:
  explicit Workspace(CpuState& state)
      : state_(state), outermost_(claim(state)), mark_(state.arena.used()) {}

  // Returns whether the context was free.
  static bool claim(CpuState& state) {
    const std::thread::id self = std::this_thread::get_id();
    std::thread::id holder;
    if (state.caller.compare_exchange_strong(holder, self, std::memory_order_acquire)) return true;
    if (holder == self) return false;
    fail<Error>("Cpu",
                "another thread is in a call on this context, which serves one caller at a "
                "time: give each thread its own");
  }

  void run(Index count, int workers, std::span<const std::byte> task, SharedLoop::Call call) {
    if (workers == 1 || count <= 1) {
      for (Index at = 0; at < count; ++at) call(task.data(), at, 0);
    } else {
      run_in_parallel(count, static_cast<int>(lesser(workers, count)), task, call);
    }
  }

  [[gnu::noinline]] void run_in_parallel(Index count, int workers, std::span<const std::byte> task,
                                         SharedLoop::Call call) {
    const SharedLoop loop(count, workers, task.data(), call);
    if (state_.pool == nullptr) {
      return state_.options.executor(workers, [&loop](Index worker) { loop.work_as(worker); });
    }
    const auto work = [](const void* its, Index worker) {
      static_cast<const SharedLoop*>(its)->work_as(worker);
    };
    state_.pool->run(workers, {work, &loop, task});
  }

  CpuState& state_;
  bool outermost_;
  Index mark_;
};

}  // namespace rankops::detail
