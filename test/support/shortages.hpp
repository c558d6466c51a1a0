// Makes the allocations of a call that spans ranks fail, one after another.
#pragma once

#include <optional>

#include "support/allocations.hpp"
#include "support/ranks.hpp"

namespace rankops::test {

template <Communicator C>
Index sum_over_ranks(C& comm, Index value) {
  Cpu cpu;
  all_reduce_sum<Index>(cpu, comm, {{&value, {}}, {&value, {}}});
  return value;
}

struct Outcome {
  bool threw = false;
  bool struck = false;
};

/// Runs `call` with this rank's allocation number `first` failing, or none if that is −1.
inline Outcome short_of_memory(long first, bool lasting, const std::function<void()>& call) {
  std::optional<Shortage> shortage;
  if (first >= 0) shortage.emplace(first, lasting);
  Outcome outcome;
  try {
    call();
  } catch (const std::bad_alloc&) {
    outcome.threw = true;
  } catch (const Error&) {
    outcome.threw = true;
  }
  outcome.struck = shortage && shortage->struck();
  return outcome;
}

/// Fails each allocation of each rank in turn, once and for good. check(how many ranks threw) sees
/// each attempt.
template <Communicator C>
void fail_each_allocation(C& comm, const CpuOptions& options, const std::function<void(Cpu&)>& call,
                          const std::function<void(Index)>& check) {
  for (int victim = 0; victim < comm.size(); ++victim) {
    for (const bool lasting : {false, true}) {
      long first = 0;
      for (bool struck = true; struck; ++first) {
        Cpu cpu(options);
        const Outcome outcome =
            short_of_memory(comm.rank() == victim ? first : -1, lasting, [&] { call(cpu); });
        check(sum_over_ranks(comm, outcome.threw ? 1 : 0));
        struck = sum_over_ranks(comm, outcome.struck ? 1 : 0) > 0;
      }
      expect(first > 2, "the call allocates");
    }
  }
}

}  // namespace rankops::test
