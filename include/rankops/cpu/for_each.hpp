// A parallel loop of the user's own, on a context's threads.
#pragma once

#include <atomic>
#include <exception>

#include "rankops/cpu/detail/runtime/workspace.hpp"

namespace rankops {

template <std::invocable<Index> Task>
void Cpu::for_each(Index count, Task&& task) {
  detail::require(count >= 0, "Cpu::for_each", "count must be at least 0", "count", count);
  detail::Workspace work(*this);
  std::atomic<bool> failed = false;
  std::exception_ptr first;
  state_->runs_tasks = true;
  try {
    work.for_each(count, work.threads(), [&](Index at, int /*worker*/) {
      try {
        if (!failed.load(std::memory_order_relaxed)) task(at);
      } catch (...) {
        if (!failed.exchange(true)) first = std::current_exception();
      }
    });
  } catch (...) {
    first = std::current_exception();  // the executor's own
  }
  state_->runs_tasks = false;
  if (first) std::rethrow_exception(first);
}

}  // namespace rankops
