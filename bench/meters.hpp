// The time and the memory of calls that are too long to race.
#pragma once

#include <algorithm>
#include <chrono>
#include <fstream>

#include "race.hpp"

namespace rankops::bench {

inline double seconds_of(const Call& call) {
  const auto start = std::chrono::steady_clock::now();
  call();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

inline double quantile(std::vector<double> values, double share) {
  std::ranges::sort(values);
  return values[static_cast<std::size_t>(share * static_cast<double>(values.size()))];
}

/// A line of /proc/self/status, such as "VmRSS:".
inline double status_kib(std::string_view name) {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != name) continue;
  double kib = 0;
  status >> kib;
  return kib;
}

/// By how much the resident memory rises during a call.
inline double peak_kib_of(const Call& call) {
  std::ofstream("/proc/self/clear_refs") << "5";  // resets the peak
  const double before = status_kib("VmHWM:");
  call();
  return status_kib("VmHWM:") - before;
}

}  // namespace rankops::bench
