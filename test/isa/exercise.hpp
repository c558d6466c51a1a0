// Checks against plain loops with no test framework, for builds that run on an emulated processor.
// All of it is private to the file that includes it, and it avoids the containers that two such
// files would share.
#pragma once

#include <cstdio>
#include <cstdlib>

#include "rankops/comm/thread.hpp"
#include "rankops/cpu/all_reduce_sum.hpp"
#include "rankops/cpu/batch_fc.hpp"

namespace rankops {
namespace {  // NOLINT(google-build-namespaces)

void require_equal(const char* what, double got, double expected, double tolerance = 0) {
  if (got - expected <= tolerance && expected - got <= tolerance) return;
  std::printf("%s: got %g instead of %g\n", what, got, expected);
  std::exit(1);
}

/// Small whole numbers, so that every sum is exact, in 16 bits too.
template <class T>
struct Numbers {
  explicit Numbers(Index seed) {
    for (Index at = 0; T & value : values) {
      value = static_cast<T>(static_cast<float>((at++ * seed / 7) % 3 - 1));
    }
  }

  View<T> view(const Shape& shape) { return {values, shape}; }
  double operator[](Index at) const { return static_cast<SumType<T>>(values[at]); }

  T values[3000];
};

template <std::invocable<Index> Term>
double sum_of(Index count, const Term& term) {
  double total = 0;
  for (Index at = 0; at < count; ++at) total += term(at);
  return total;
}

template <class T>
void exercise_forward(Cpu& cpu, Index m, Index k, Index n) {
  static Numbers<T> x(3), w(5), b(11), y(1);
  batch_fc_forward<T>(cpu,
                      {x.view({1, m, k}), w.view({1, k, n}), b.view({1, n}), y.view({1, m, n})});
  for (Index i = 0; i < m; ++i) {
    for (Index j = 0; j < n; ++j) {
      require_equal("output", y[i * n + j],
                    b[j] + sum_of(k, [&](Index l) { return x[i * k + l] * w[l * n + j]; }));
    }
  }
}

/// What is shared between files whatever their flags: contexts, threads, errors.
void exercise_plumbing() {
  run_ranks(2, [](ThreadComm& comm) {
    Cpu cpu({.threads = 2});
    float values[40] = {1};
    const View<float> view = View<float>(values, {5, 8}).transposed().sliced(0, 0, 7);
    all_reduce_sum(cpu, comm, {view, view});
    require_equal("all_reduce_sum", values[0], 2);
    try {
      all_reduce_sum(cpu, comm, {view, comm.rank() == 0 ? view : View<float>()});
      require_equal("a refused call", 0, 1);
    } catch (const Error&) {
      return;
    }
  });
}

}  // namespace
}  // namespace rankops
