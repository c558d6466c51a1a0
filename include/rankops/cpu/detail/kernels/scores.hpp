// Passes over logits and their labels: the check, the log loss, and the counts for the AUC.
#pragma once

#include "rankops/cpu/detail/kernels/lanes.hpp"
#include "rankops/ops/score_rules.hpp"

namespace rankops::detail {

template <class T>
struct Examples {
  Index count = 0;
  const T* logits = nullptr;
  const T* labels = nullptr;
  const T* weights = nullptr;  // null for 1
};

/// Whether any example fails `is_valid_example`.
template <class T>
struct AnyBadExample {
  Examples<T> examples{};
  Labels allowed = Labels::chances;
  bool* found = nullptr;
};

/// Writes scale · Σ weight · cross-entropy, and its gradient unless `grad_logits` is null.
template <class T>
struct SumLosses {
  Examples<T> examples{};
  double scale = 1;
  double* loss = nullptr;
  T* grad_logits = nullptr;
};

/// Adds valid examples to `counts`, which is [2, bins].
template <class T>
struct CountExamples {
  Examples<T> examples{};
  Matrix<Index> counts{};
  int bins = 0;
};

inline namespace RANKOPS_ISA {

template <Labels Allowed, class T>
bool any_bad_example(const Examples<T> examples) {
  int bad = 0;
  // Without weights it checks the labels in their place, so the loop needs no branch.
  const T* const weights = examples.weights != nullptr ? examples.weights : examples.labels;
  in_blocks(examples.count, [&](Index at) {
    bad |= int{!is_valid_example(Allowed, examples.logits[at], examples.labels[at], weights[at])};
  });
  return bad != 0;
}

template <class T>
void execute(const AnyBadExample<T>& job) {
  *job.found = job.allowed == Labels::binary ? any_bad_example<Labels::binary>(job.examples)
                                             : any_bad_example<Labels::chances>(job.examples);
}

/// The last examples go through a vector too, so that an example's gradient has the same bits
/// wherever it stands. Losses are weighted and summed in double, where no float can overflow.
template <class T>
void execute(const SumLosses<T>& shared_job) {
  using L = Lanes<T>;
  const SumLosses<T> job = shared_job;
  double sums[L::width] = {};
  const auto take = [&](auto lanes, Index at, Index used) __attribute__((always_inline)) {
    const T* const given = job.examples.weights;
    const auto weight = given != nullptr ? lanes.load(given + at) : L::splat(1);
    const CrossEntropy<T, L> entropy(lanes.load(job.examples.logits + at),
                                     lanes.load(job.examples.labels + at), weight);
    if (job.grad_logits != nullptr) {
      lanes.store(job.grad_logits + at,
                  entropy.slope * weight * L::splat(static_cast<T>(job.scale)));
    }
    T losses[L::width];
    T weights[L::width];
    L::store(losses, entropy.value);
    L::store(weights, weight);
    for (Index lane = 0; lane < used; ++lane) {
      sums[lane] +=
          job.scale * static_cast<double>(weights[lane]) * static_cast<double>(losses[lane]);
    }
  };
  const Index rest = job.examples.count % L::width;
  const Index whole = job.examples.count - rest;
  for (Index at = 0; at < whole; at += L::width) take(L{}, at, L::width);
  if (rest > 0) take(FirstLanes<L>{{}, rest}, whole, rest);
  *job.loss = 0;
  for (const double sum : sums) *job.loss += sum;
}

/// Bins are found a block at a time, which vectorises, and only the additions go one by one.
template <class T>
void execute(const CountExamples<T>& shared_job) {
  const CountExamples<T> job = shared_job;
  for (Index first = 0; first < job.examples.count; first += index_block) {
    const Index count = lesser(index_block, job.examples.count - first);
    const T* const logits = job.examples.logits + first;
    const T* const labels = job.examples.labels + first;
    int bins[index_block];
    in_blocks(count,
              [&](Index at) { bins[at] = bin_of(static_cast<double>(logits[at]), job.bins); });
    for (Index at = 0; at < count; ++at) ++*job.counts.at(static_cast<Index>(labels[at]), bins[at]);
  }
}

}  // namespace
}  // namespace rankops::detail
