// The short wait before a thread goes to sleep.
#pragma once

#include <chrono>
#include <concepts>
#include <thread>

namespace rankops::detail {

/// About as long as going to sleep and waking would take.
inline constexpr std::chrono::microseconds spin_time{100};

/// Polls `ready` for `spin_time`, and yields now and then so that threads with work get the core.
/// Returns whether it became true.
template <std::predicate Ready>
bool spin_until(const Ready& ready) {
  using Clock = std::chrono::steady_clock;
  if (ready()) return true;
  const Clock::time_point end = Clock::now() + spin_time;
  while (Clock::now() < end) {
    for (int poll = 0; poll < 64; ++poll) {
      if (ready()) return true;
#if defined(__SSE2__) && !defined(__CUDACC__)
      __builtin_ia32_pause();
#endif
    }
    std::this_thread::yield();
  }
  return false;
}

}  // namespace rankops::detail
