// What a keyed table's long life costs: its slowest step, and the memory that it holds.
#include <unistd.h>

#include <chrono>
#include <fstream>

#include "keyed_step.hpp"
#include "rows.hpp"

namespace rankops::bench {
namespace {

constexpr Index most_rows = 20'000'000;

double resident_kib() {
  double pages[2] = {};
  std::ifstream("/proc/self/statm") >> pages[0] >> pages[1];
  return pages[1] * static_cast<double>(sysconf(_SC_PAGESIZE)) / 1024;
}

/// Steps in which half of the keys are new, and the others are any of those that came before.
class Stream {
 public:
  static constexpr Index new_keys = 20'000;

  explicit Stream(const KeyedTableOptions& options) : table(options) {}

  /// Returns the seconds of each of `count` steps, in ascending order.
  std::vector<double> run(Index count) {
    std::vector<double> seconds;
    while (std::ssize(seconds) < count) {
      for (Index at = 0; at < new_keys; ++at) {
        keys_[2 * at] = key_of(met_++);
        keys_[2 * at + 1] = key_of(static_cast<Index>(random_() % met_));
      }
      const auto start = std::chrono::steady_clock::now();
      pull_rows(cpu_, table, pulled_, {.keys = keys_});
      push_rows(cpu_, table, pulled_, keyed_optimizer);
      seconds.push_back(
          std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    }
    std::ranges::sort(seconds);
    return seconds;
  }

  Keyed table;

 private:
  Cpu cpu_;
  Pulled<> pulled_;
  Buffer<std::uint64_t> keys_ = Buffer<std::uint64_t>(2 * new_keys);
  std::mt19937_64 random_;
  Index met_ = 0;
};

void report_steps(benchmark::State& state, const std::vector<double>& seconds) {
  const double median = seconds[seconds.size() / 2];
  for ([[maybe_unused]] const auto once : state) state.SetIterationTime(median);
  state.counters["worst step"] = seconds.back() / median;
}

void grow_and_evict(benchmark::State& state) {
  const double at_first = resident_kib();
  Stream stream({.width = 16});
  stream.run(1);  // which takes the scratch
  report_steps(state, stream.run(most_rows / Stream::new_keys - 1));
  const double when_full = resident_kib() - at_first;
  stream.table.evict(most_rows / Stream::new_keys / 40);
  state.counters["of the rows kept"] = static_cast<double>(stream.table.size()) / most_rows;
  state.counters["of the memory kept"] = (resident_kib() - at_first) / when_full;
}

void stay_full(benchmark::State& state) {
  Stream stream({.width = 16, .max_rows = most_rows, .when_full = WhenFull::evict});
  stream.run(most_rows / Stream::new_keys - 1);
  report_steps(state, stream.run(500));
}

void many_small_tables(benchmark::State& state) {
  const double at_first = resident_kib();
  Cpu cpu;
  std::vector<Keyed> tables;
  double bytes = 0;
  while (tables.size() < 1000) {
    fill(cpu, tables.emplace_back(KeyedTableOptions{.width = 11}), 100, key_of);
    bytes += static_cast<double>(tables.back().bytes());
  }
  for ([[maybe_unused]] const auto once : state) state.SetIterationTime(0);
  state.counters["held KiB"] = bytes / 1024;
  state.counters["resident KiB"] = resident_kib() - at_first;
}

}  // namespace

void add_keyed_life_rows() {
  add_one_row("scale/keyed life/1000 tables of (100, 11)/threads:1", many_small_tables);
  add_one_row("scale/keyed life/growing to (20000000, 16)/threads:1", grow_and_evict);
  add_one_row("scale/keyed life/full at (20000000, 16)/threads:1", stay_full);
}

}  // namespace rankops::bench
