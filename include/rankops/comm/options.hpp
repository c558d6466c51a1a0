// What the communicators that can time out have in common.
#pragma once

#include <chrono>

#include "rankops/core/error.hpp"

namespace rankops {

struct CommOptions {
  /// How long a call waits for the other ranks. After that it throws a `CommError`, and so does
  /// every later call on that communicator. `std::chrono::milliseconds::max()` waits for ever.
  std::chrono::milliseconds timeout = std::chrono::minutes(5);
};

namespace detail {

using Deadline = std::chrono::steady_clock::time_point;

inline void check(const char* op, const CommOptions& options) {
  require(options.timeout.count() > 0, op, "timeout must be positive", "milliseconds",
          options.timeout.count());
}

inline Deadline deadline_after(std::chrono::milliseconds timeout) {
  constexpr std::chrono::milliseconds century = std::chrono::years(100);  // still fits the clock
  return std::chrono::steady_clock::now() + (timeout < century ? timeout : century);
}

}  // namespace detail
}  // namespace rankops
