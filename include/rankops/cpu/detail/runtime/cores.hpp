// How many cores this process may use, which in a container is fewer than the machine has.
#pragma once

#include <sched.h>

#include <fstream>
#include <string>
#include <thread>

#include "rankops/core/index.hpp"

namespace rankops::detail {

/// The cores that one cgroup's quota of processor time pays for, rounded up, or `max_index`.
/// Version 2 has the quota and its period in one file, and version 1 in two.
inline Index cores_in_quota(const std::string& group) {
  Index quota = 0;
  Index period = 0;
  if (!(std::ifstream(group + "/cpu.max") >> quota >> period)) {
    std::ifstream(group + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(group + "/cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? ceil_div(quota, period) : max_index;
}

/// The least such number among this process's cgroups and their parents. `root` stands for "/".
inline Index cores_in_quotas(const std::string& root = {}) {
  Index cores = max_index;
  std::ifstream groups(root + "/proc/self/cgroup");
  for (std::string number, controllers, path; std::getline(groups, number, ':') &&
                                              std::getline(groups, controllers, ':') &&
                                              std::getline(groups, path);) {
    const std::string mount = root + "/sys/fs/cgroup/" + controllers;
    for (std::size_t end = path.size(); end != std::string::npos; end = path.rfind('/')) {
      path.resize(end);
      cores = lesser(cores, cores_in_quota(mount + path));
    }
  }
  return cores;
}

/// Within the calling thread's affinity and the quotas, and at least 1.
inline int usable_cores() {
  Index cores = std::thread::hardware_concurrency();
#if defined(__linux__)
  cpu_set_t allowed[8];  // each has 1,024 bits
  if (sched_getaffinity(0, sizeof allowed, allowed) == 0)
    cores = CPU_COUNT_S(sizeof allowed, allowed);
#endif
  return static_cast<int>(greater(lesser(cores, cores_in_quotas()), 1));
}

}  // namespace rankops::detail
