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
  return {part.size(), all.logits + part.begin, all.labels + part.begin,
          all.weights != nullptr ? all.weights + part.begin : nullptr};
}

/// The call's examples, packed and widened, after refusing the first that is not valid.
template <class Real, class T>
Examples<Real> checked_examples(Workspace& work, const char* op, const char* logits_name,
                                const View<const T>& logits, const View<const T>& labels,
                                const View<const T>& weights, Labels allowed) {
  const Examples<Real> all{logits.size(), staged_input<Real>(work, logits, Need::row_major).data(),
                           staged_input<Real>(work, labels, Need::row_major).data(),
                           staged_input<Real>(work, weights, Need::row_major).data()};
  const Cycles cost = cycles_to_move(1, all.count * bytes_of<Real>);
  const bool any = any_range(work, all.count, cost, [&](Range part) {
    bool found = false;
    run_kernel(AnyBadExample<Real>{part_of(all, part), allowed, &found});
    return found;
  });
  for (Index at = 0; any && at < all.count; ++at) {
    const Real weight = all.weights != nullptr ? all.weights[at] : 1;
    if (is_valid_example(allowed, all.logits[at], all.labels[at], weight)) continue;
    BadExample{allowed, static_cast<double>(all.labels[at]), static_cast<double>(weight), at}
        .refuse(op, logits_name);
  }
  return all;
}

}  // namespace detail

/// Writes scale · Σ weight · cross-entropy(sigmoid(logit), label) to `loss`, and its gradient to
/// `grad_logits`. Both are finite for every finite logit, and an example of weight 0 gives 0
/// whatever its logit. Outputs must not overlap other tensors.
///
/// Throws a `ShapeError` for a missing tensor or a wrong shape, and a `ValueError` for a label
/// outside [0, 1], or a weight that is negative or not finite. It has then written nothing.
template <RealElement T = float>
void logistic_loss(Cpu& cpu, const LogisticLossArgs<T, Host>& args) {
  using namespace detail;
  using Real = SumType<T>;
  check(args);
  Workspace work(cpu);
  const auto examples = checked_examples<Real>(work, "logistic_loss", "logits", args.logits,
                                               args.labels, args.weights, Labels::chances);
  const StagedOutput<Real, T> grad(work, args.grad_logits, Need::row_major, Writer::overwrites);
  const Index tasks = ceil_div(examples.count, losses_in_a_task);
  auto* const sums = work.take<double>(tasks);
  const Cycles cost = static_cast<Cycles>(examples.count * bytes_of<Real>);
  work.for_each(tasks, work.workers_for(cost), [&](Index task, int /*worker*/) {
    const Range part = nth_range(task, losses_in_a_task, examples.count);
    run_kernel(
        SumLosses<Real>{.examples = part_of(examples, part),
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
  run_kernel(
      CountExamples<Real>{checked_examples<Real, T>(work, "count_scores", "logits", args.logits,
                                                    args.labels, {}, Labels::binary),
                          matrix_of(args.counts), static_cast<int>(args.counts.shape()[1])});
}

}  // namespace rankops
