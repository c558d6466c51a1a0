// The log loss and the counts for the AUC, on the CPU.
#pragma once

#include <numeric>

#include "rankops/cpu/detail/tensors/indices.hpp"
#include "rankops/cpu/detail/tensors/staging.hpp"
#include "rankops/ops/scores.hpp"

namespace rankops {
namespace detail {

template <class Real>
Examples<Real> part_of(const Examples<Real>& all, Range part) {
  return {part.size(), all.logits + part.begin, all.labels + part.begin};
}

/// The call's examples, packed and widened, after refusing the first that is not valid.
template <class Real, class Args>
Examples<Real> checked_examples(Workspace& work, const char* op, const Args& args, Labels allowed) {
  const Examples<Real> all{args.logits.size(),
                           staged_input<Real>(work, args.logits, Need::row_major).data(),
                           staged_input<Real>(work, args.labels, Need::row_major).data()};
  const Cycles cost = cycles_to_move(1, all.count * bytes_of<Real>);
  const bool any = any_range(work, all.count, cost, [&](Range part) {
    bool found = false;
    run_kernel(AnyBadExample<Real>{part_of(all, part), allowed, &found});
    return found;
  });
  for (Index at = 0; any && at < all.count; ++at) {
    if (is_valid_example(allowed, all.logits[at], all.labels[at])) continue;
    BadExample{allowed, static_cast<double>(all.labels[at]), at}.refuse(op);
  }
  return all;
}

}  // namespace detail

/// Writes scale · Σ weight · cross-entropy(sigmoid(logit), label) to `loss`, and its gradient to
/// `grad_logits`. Both are finite for every finite logit. Outputs must not overlap other tensors.
///
/// Throws a `ShapeError` for a missing tensor or a wrong shape, and a `ValueError` for a label
/// outside [0, 1]. It has then written nothing.
template <RealElement T = float>
void logistic_loss(Cpu& cpu, const LogisticLossArgs<T, Host>& args) {
  using namespace detail;
  using Real = SumType<T>;
  check(args);
  Workspace work(cpu);
  const auto examples = checked_examples<Real>(work, "logistic_loss", args, Labels::chances);
  const Real* const weights = staged_input<Real>(work, args.weights, Need::row_major).data();
  const StagedOutput<Real, T> grad(work, args.grad_logits, Need::row_major, Writer::overwrites);
  const Index tasks = ceil_div(examples.count, losses_in_a_task);
  auto* const sums = work.take<double>(tasks);
  const Cycles cost = static_cast<Cycles>(examples.count * bytes_of<Real>);
  work.for_each(tasks, work.workers_for(cost), [&](Index task, int /*worker*/) {
    const Range part = nth_range(task, losses_in_a_task, examples.count);
    run_kernel(
        SumLosses<Real>{.examples = part_of(examples, part),
                        .weights = weights != nullptr ? weights + part.begin : nullptr,
                        .scale = args.scale,
                        .loss = sums + task,
                        .grad_logits = grad.present() ? grad.view().data() + part.begin : nullptr});
  });
  grad.commit();
  if (args.loss.present()) *args.loss.data() = std::accumulate(sums, sums + tasks, 0.0);
}

/// Adds each example to `counts`, in the row of its label and the bin of its logit. Start from
/// zeros, and pass the counts of all batches to `area_under_roc`.
///
/// Throws a `ShapeError` for a missing tensor or a wrong shape, and a `ValueError` for a label that
/// is neither 0 nor 1, or a logit that is NaN. It has then counted nothing.
template <RealElement T = float>
void count_scores(Cpu& cpu, const CountScoresArgs<T, Host>& args) {
  using namespace detail;
  using Real = SumType<T>;
  check(args);
  Workspace work(cpu);
  run_kernel(CountExamples<Real>{checked_examples<Real>(work, "count_scores", args, Labels::binary),
                                 matrix_of(args.counts), static_cast<int>(args.counts.shape()[1])});
}

}  // namespace rankops
