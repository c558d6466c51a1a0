// Training steps on a keyed table, with a fault on one rank in every fifth call.
#pragma once

#include "support/keyed_trial.hpp"
#include "support/shortages.hpp"

namespace rankops::test {

template <Communicator C>
void soak_keyed(C& comm, Index steps) {
  constexpr Index width = 3;
  const KeyedTableOptions options{
      .width = width, .seed = 2, .max_rows = 8, .admit_after = 2, .when_full = WhenFull::evict};
  Keyed<Adagrad, float, C> table(options, comm);
  Keyed<Adagrad, float, C> stranger(options, comm);
  Random shared(1);
  KeyedTrial trial(table, comm.rank(), comm.size(), shared);
  const Keys too_many = keys_from(1000, 500);
  const Values rows = Values::zeros(500 * width);
  Cpu cpu;
  Index faults = 0;

  const auto attempt = [&](const std::function<void(Cpu&)>& call) {
    const Index fault = shared.between(0, 24);
    const bool guilty = shared.between(0, comm.size() - 1) == comm.rank();
    const Index allocation = shared.between(0, 24);
    if (fault > 4) return plainly(cpu)(call);
    const auto faulty_call = [&] {
      if (fault == 1) {
        stranger.stage(guilty ? rows : Values(), Order::row_major);
        stranger.assign(cpu, view_of_keys(guilty ? too_many : Keys()));
      } else if (!guilty) {
        call(cpu);
      } else if (fault == 2) {
        table.pull(cpu, {});
      } else if (fault == 3) {
        stranger.push(cpu, telling_rate);
      } else {
        sum_over_ranks(comm, 1);
      }
    };
    Cpu fresh;
    const bool threw = fault == 0 ? short_of_memory(guilty ? allocation : -1, allocation % 2 == 0,
                                                    [&] { call(fresh); })
                                        .threw
                                  : short_of_memory(-1, false, faulty_call).threw;
    expect(threw || fault == 0, "a fault throws on every rank");
    faults += threw ? 1 : 0;
    return !threw;
  };
  for (Index step = 0; step < steps; ++step) trial.step(attempt);
  expect(faults > steps / 4, "the soak has faults");
}

}  // namespace rankops::test
