#include "race.hpp"

#include <omp.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstring>
#include <memory>
#include <xsimd/xsimd.hpp>

#include "problems.hpp"

namespace rankops::bench {
namespace {

constexpr int rounds = 9;
constexpr double turn_seconds = 0.01;
constexpr double slow_seconds = 0.25;  // a rival this slow runs in three rounds only

double seconds_of(const Call& call, Index repeats) {
  const auto start = std::chrono::steady_clock::now();
  for (Index repeat = 0; repeat < repeats; ++repeat) call();
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  return elapsed.count() / static_cast<double>(repeats);
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

using Snapshot = std::vector<std::vector<std::byte>>;

Snapshot save(const std::vector<Output>& outputs) {
  Snapshot snapshot;
  for (const Output& output : outputs) {
    snapshot.emplace_back(output.bytes.begin(), output.bytes.end());
  }
  return snapshot;
}

/// Equal but for rounding.
bool agrees(const Output& output, const std::vector<std::byte>& ours) {
  const Index sample = std::min<Index>(output.count, 10'000);
  double typical = 0;
  for (Index at = 0; at < sample; ++at) typical += std::abs(output.read(ours.data(), at)) / sample;
  const Index size = std::ssize(ours) / output.count;
  for (auto next = ours.begin();
       (next =
            std::mismatch(next, ours.end(), output.bytes.begin() + (next - ours.begin())).first) !=
       ours.end();) {
    const Index at = (next - ours.begin()) / size;
    const double expected = output.read(ours.data(), at);
    const double error = std::abs(output.read(output.bytes.data(), at) - expected);
    if (!(error <= output.tolerance * (std::abs(expected) + typical))) return false;
    next = ours.begin() + (at + 1) * size;
  }
  return true;
}

/// The name of the first rival whose results differ from ours, if any.
std::string first_to_differ(const Call& ours, const std::vector<Contender>& rivals,
                            const std::vector<Output>& outputs, const Agree& agree) {
  const Snapshot before = save(outputs);
  ours();
  const Snapshot expected = save(outputs);
  for (const Contender& rival : rivals) {
    if (!rival.run || !rival.compared) continue;
    for (std::size_t at = 0; at < outputs.size(); ++at) {
      std::ranges::copy(before[at], outputs[at].bytes.begin());
    }
    agree(0);
    rival.run();
    if (rival.publish) rival.publish();
    bool same = true;
    for (std::size_t at = 0; at < outputs.size(); ++at) same &= agrees(outputs[at], expected[at]);
    if (agree(same ? 0 : 1) != 0) return rival.name;
  }
  return {};
}

/// One contender's turns. Each starts with untimed calls, which warm the caches and give the
/// previous contender's threads time to stop spinning.
class Turns {
 public:
  Turns(const Call& call, const Agree& agree) : call_(call), agree_(agree) {
    agree_(0);
    double seconds = seconds_of(call_, 1);
    slow_ = agree_(seconds > slow_seconds ? 1 : 0) != 0;
    if (!slow_) seconds = seconds_of(call_, 1);
    repeats_ = -agree_(-std::lround(std::ceil(turn_seconds / seconds)));  // the fewest
  }

  bool plays(int round) const { return !slow_ || round % (rounds / 3) == 0; }

  double take() const {
    agree_(0);
    if (!slow_) seconds_of(call_, (repeats_ + 2) / 3);
    return seconds_of(call_, repeats_);
  }

 private:
  const Call& call_;
  const Agree& agree_;
  bool slow_ = false;
  Index repeats_ = 1;
};

}  // namespace

double race(benchmark::State& state, const Call& ours, const std::vector<Contender>& rivals,
            const std::vector<Output>& outputs, const Agree& agree) {
  if (const std::string name = first_to_differ(ours, rivals, outputs, agree); !name.empty()) {
    state.SkipWithError(("the results of " + name + " differ from ours").c_str());
    return 0;
  }
  struct Entry {
    std::string name;
    Turns turns;
    std::vector<double> ratios;
  };
  const Turns our_turns(ours, agree);
  std::vector<Entry> entries;
  std::string missing;
  for (const Contender& rival : rivals) {
    if (rival.run) {
      entries.push_back({rival.name, Turns(rival.run, agree), {}});
    } else {
      missing += (missing.empty() ? "missing: " : ", ") + rival.name;
    }
  }
  std::vector<double> our_times;
  for ([[maybe_unused]] const auto once : state) {
    for (int round = 0; round < rounds; ++round) {
      our_times.push_back(our_turns.take());
      for (Entry& entry : entries) {
        if (entry.turns.plays(round)) entry.ratios.push_back(entry.turns.take() / our_times.back());
      }
    }
    state.SetIterationTime(median(our_times));
  }
  agree(0);
  for (const Entry& entry : entries) state.counters[entry.name] = median(entry.ratios);
  state.SetLabel(missing);
  return median(our_times);
}

Call fastest_of(const std::vector<Call>& forms) {
  if (forms.size() == 1) return forms.front();
  const Agree alone = std::identity();
  std::vector<Turns> turns;
  for (const Call& form : forms) turns.emplace_back(form, alone);
  std::vector<double> best(forms.size(), INFINITY);
  for (int round = 0; round < 2; ++round) {
    for (std::size_t at = 0; at < forms.size(); ++at) {
      if (turns[at].plays(round)) best[at] = std::min(best[at], turns[at].take());
    }
  }
  return forms[static_cast<std::size_t>(std::ranges::min_element(best) - best.begin())];
}

void add_one_row(const std::string& name, const std::function<void(benchmark::State&)>& row) {
  benchmark::RegisterBenchmark(name.c_str(), row)
      ->Iterations(1)
      ->UseManualTime()
      ->Unit(benchmark::kMicrosecond);
}

void add_row(const std::string& name, const std::function<void(benchmark::State&, int)>& row) {
  for (const int threads : {1, 2}) {
    add_one_row(name + "/threads:" + std::to_string(threads), [=](benchmark::State& state) {
      omp_set_num_threads(threads);
      row(state, threads);
    });
  }
}

Contender fma_limit(double multiply_adds, Index element_bytes, int threads) {
  using Vector = xsimd::batch<float>;
  constexpr int chains = 12;
  const Index lanes = Index{sizeof(Vector)} / element_bytes;
  const double per_step = chains * threads * static_cast<double>(lanes);
  const auto run = [steps = std::lround(multiply_adds / per_step)] {
#pragma omp parallel
    {
      Vector sums[chains];
      float start = 0;
      benchmark::DoNotOptimize(start);
      for (Vector& sum : sums) sum = Vector(++start);
      const Vector factor(1 / start);
      for (Index step = 0; step < steps; ++step) {
#pragma GCC unroll 12
        for (Vector& sum : sums) sum = xsimd::fma(sum, factor, factor);
      }
      Vector total(0);
      for (const Vector& sum : sums) total += sum;
      benchmark::DoNotOptimize(total);
    }
  };
  return {.name = "of FMA peak", .run = run, .compared = false};
}

Contender memcpy_limit(Index bytes, int threads) {
  const auto share = static_cast<std::size_t>(bytes / threads);
  const auto from = std::make_shared<Buffer<char>>(bytes, 1);
  const auto to = std::make_shared<Buffer<char>>(bytes, 0);
  const auto run = [=] {
#pragma omp parallel
    {
      const std::size_t at = share * static_cast<std::size_t>(omp_get_thread_num());
      std::memcpy(to->data() + at, from->data() + at, share);
    }
  };
  return {.name = "of memcpy", .run = run, .compared = false};
}

std::string label(std::initializer_list<Index> extents) {
  std::string text;
  for (const Index extent : extents) text += (text.empty() ? "(" : ", ") + std::to_string(extent);
  return text + ")";
}

}  // namespace rankops::bench
