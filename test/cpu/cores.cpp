// How many threads `threads = 0` means.
#include <sched.h>

#include "checkpoint/folder.hpp"
#include "support/checks.hpp"

namespace rankops::test::cores_tests {

TEST_CASE("a context has no more threads than the process has cores", "[cores]") {
  int threads = 0;
  std::jthread([&] {
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(static_cast<std::size_t>(sched_getcpu()), &one);
    if (sched_setaffinity(0, sizeof one, &one) == 0) threads = Cpu({.threads = 0}).threads();
  }).join();
  CHECK(threads == 1);
}

TEST_CASE("the least quota of a process's cgroups and their parents counts", "[cores]") {
  const Folder root;
  const auto write = [&](const fs::path& file, std::string_view text) {
    fs::create_directories(root / file.parent_path());
    write_file(root / file, text);
  };
  const auto cores = [&] { return detail::cores_in_quotas(root.path); };
  CHECK(cores() == detail::max_index);
  write("proc/self/cgroup", "0::/pods/web:1\n");
  write("sys/fs/cgroup/pods/web:1/cpu.max", "max 100000\n");
  CHECK(cores() == detail::max_index);
  write("sys/fs/cgroup/pods/cpu.max", "650000 100000\n");
  CHECK(cores() == 7);

  // In version 1, a container sees its own group as the root.
  write("proc/self/cgroup", "5:memory:/docker/a\n4:cpu,cpuacct:/docker/a\n");
  write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n");
  write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "-1\n");
  CHECK(cores() == detail::max_index);
  write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "300000\n");
  CHECK(cores() == 3);
}

}  // namespace rankops::test::cores_tests
