// The short wait before a thread goes to sleep.
#pragma once

#include <chrono>
#include <concepts>
#include <thread>

#include "rankops/core/isa.hpp"

namespace rankops::detail::inline RANKOPS_ISA {

/// Polls `ready` for about as long as going to sleep and waking would take, and yields so that
/// threads with work get the core. Returns whether it became true.
template <std::predicate Ready>
bool spin_until(const Ready& ready) {
  using Clock = std::chrono::steady_clock;
  if (ready()) return true;
  const Clock::time_point end = Clock::now() + std::chrono::microseconds(100);
  while (Clock::now() < end) {
    if (ready()) return true;
    std::this_thread::yield();
  }
  return false;
}

}  // namespace rankops::detail
