// Races rankops against its peers: results compared first, then timed in interleaved rounds.
#pragma once

#include <benchmark/benchmark.h>

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "rankops/core/index.hpp"

namespace rankops::bench {

using Call = std::function<void()>;

struct Contender {
  std::string name;
  Call run;              ///< empty for a peer that this build lacks
  Call publish{};        ///< untimed: copies results that `run` kept to itself into the outputs
  bool compared = true;  ///< false for what computes something else, such as a hardware limit
};

/// Memory that every contender writes, and that is put back before each one's comparison.
struct Output {
  std::span<std::byte> bytes;
  std::function<double(const std::byte*, Index)> read;
  Index count = 0;
  double tolerance = 0;  ///< as a share of each value or of a typical one

  template <class Buffer>
  Output(Buffer& buffer)  // NOLINT(google-explicit-constructor)
      : bytes(std::as_writable_bytes(std::span(buffer))),
        read([](const std::byte* data, Index at) {
          return static_cast<double>(
              reinterpret_cast<const typename Buffer::value_type*>(data)[at]);
        }),
        count(std::ssize(buffer)),
        tolerance(sizeof(typename Buffer::value_type) == 2 ? 0.03 : 0.001) {}
};

/// Gives all processes of a race the largest of their values.
using Agree = std::function<Index(Index)>;

/// Reports our median time, and for each rival the median over the rounds of its time over ours.
/// Returns the first, in seconds.
double race(benchmark::State& state, const Call& ours, const std::vector<Contender>& rivals,
            const std::vector<Output>& outputs, const Agree& agree = std::identity());

/// Of several ways to do one job, the one that is quickest here.
Call fastest_of(const std::vector<Call>& forms);

void add_one_row(const std::string& name, const std::function<void(benchmark::State&)>& row);

/// Registers "name/threads:T" for one thread and for two.
void add_row(const std::string& name,
             const std::function<void(benchmark::State&, int threads)>& row);

/// The same work at the processor's peak rate of multiply-adds, or at memcpy's bandwidth.
Contender fma_limit(double multiply_adds, Index element_bytes, int threads);
Contender memcpy_limit(Index bytes, int threads);

/// "(1, 2, 3)"
std::string label(std::initializer_list<Index> extents);

}  // namespace rankops::bench
