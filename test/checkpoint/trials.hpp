// Saves and loads of samples on thread ranks, which the tests share.
#pragma once

#include "checkpoint/folder.hpp"
#include "checkpoint/sample.hpp"
#include "support/checks.hpp"

namespace rankops::test {

using Build = std::function<void(Sample&)>;

inline void small(Sample& sample) { sample.small(); }
inline void everything(Sample& sample) { sample.all_tensors().all_tables(); }

/// The generation of a sample before it is loaded into.
inline constexpr Index stale = 1000;

inline void on_threads(int nranks, const std::function<void(Cpu&, ThreadComm&)>& body) {
  run_ranks(nranks, [&](ThreadComm& comm) {
    Cpu cpu;
    body(cpu, comm);
  });
}

inline Sample sample_of(const ThreadComm& comm, Index generation, const Build& build = small) {
  Sample sample(comm.rank(), comm.size());
  build(sample);
  sample.fill(generation);
  return sample;
}

inline void save_sample(const fs::path& path, int nranks, Index generation,
                        const Build& build = small) {
  on_threads(nranks, [&](Cpu& cpu, ThreadComm& comm) {
    sample_of(comm, generation, build).checkpoint.save(cpu, comm, path, {.replace = true});
  });
}

/// The path loads as one of these generations, the same on all ranks. Returns it.
inline Index expect_loads(const fs::path& path, int nranks,
                          std::initializer_list<Index> generations, const Build& build = small) {
  std::vector<Index> found(static_cast<std::size_t>(nranks), -1);
  on_threads(nranks, [&](Cpu& cpu, ThreadComm& comm) {
    const Sample sample = sample_of(comm, stale, build);
    sample.checkpoint.load(cpu, comm, path);
    for (const Index generation : generations) {
      if (sample.holds(generation)) found[static_cast<std::size_t>(comm.rank())] = generation;
    }
  });
  expect(found[0] >= 0 && std::ranges::count(found, found[0]) == nranks,
         "all ranks hold one generation, of those that were saved");
  return found[0];
}

/// Every rank gets a `FileError` with these words, nothing changes, and the ranks stay in step.
inline void expect_refused(const fs::path& path, int nranks,
                           std::initializer_list<std::string_view> words,
                           const Build& build = small) {
  on_threads(nranks, [&](Cpu& cpu, ThreadComm& comm) {
    const Sample sample = sample_of(comm, stale, build);
    expect_error<FileError>([&] { sample.checkpoint.load(cpu, comm, path); }, words);
    expect(sample.holds(stale), "a refused load changes nothing");
    expect(!comm.closed(), "the communicator stays open");
  });
}

}  // namespace rankops::test
