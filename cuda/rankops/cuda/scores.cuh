// The log loss and the counts for the AUC, on CUDA.
#pragma once

#include "rankops/cuda/detail/runtime/call.cuh"
#include "rankops/cuda/detail/tensors/rows.cuh"
#include "rankops/ops/scores.hpp"
#include "rankops/ops/step_rule.hpp"

namespace rankops {
namespace detail::on_gpu {

template <class T>
struct CheckedExamples {
  Index count;
  Elements<const T> logits;
  Elements<const T> labels;
  Elements<const T> weights;  // absent for 1
  Labels allowed;
  FaultSink<BadExample> faults;

  Index size() const { return count; }

  __device__ SumType<T> weight(Index at) const {
    return weights.data != nullptr ? widen(weights[at]) : 1;
  }

  /// Reports the example if it is not valid.
  __device__ void operator()(Index at) const {
    const SumType<T> label = widen(labels[at]);
    if (!is_valid_example(allowed, widen(logits[at]), label, weight(at)))
      faults.report(at, {allowed, label, weight(at), at});
  }
};

template <class T, class Args>
CheckedExamples<T> examples_of(Call& call, const Args& args, Elements<const T> weights,
                               Labels allowed) {
  return {args.logits.size(),
          elements_of(args.logits),
          elements_of(args.labels),
          weights,
          allowed,
          call.fault_sink<BadExample>()};
}

/// Each warp checks its examples, writes their gradients, and leaves their loss in `sums`.
template <class T>
__global__ void sum_losses(Team warp, CheckedExamples<T> examples, double scale,
                           Elements<T> grad_logits, bool adds, double* sums) {
  using Real = SumType<T>;
  for (const Index part : warp.rows(ceil_div(examples.count, losses_in_a_warp))) {
    const Index first = part * losses_in_a_warp;
    double sum = 0;
    for (const Index column : warp.columns(lesser(losses_in_a_warp, examples.count - first))) {
      const Index at = first + column;
      examples(at);
      const Real weight = examples.weight(at);
      const CrossEntropy<Real, OneLane<Real>> entropy(widen(examples.logits[at]),
                                                      widen(examples.labels[at]), weight);
      sum += scale * weight * entropy.value;
      if (grad_logits.data == nullptr) continue;
      deliver(grad_logits[at], entropy.slope * weight * static_cast<Real>(scale), adds);
    }
    sum = warp.sum(sum);
    if (warp.leads()) sums[part] = sum;
  }
}

/// For a grid of one warp.
template <std::floating_point Sum>
__global__ void add_up(Team warp, const Sum* sums, Index count, Sum* total) {
  Sum sum = 0;
  for (const Index at : warp.columns(count)) sum += sums[at];
  sum = warp.sum(sum);
  if (warp.leads()) *total = sum;
}

/// Counts outlast a call, as a table does, so they too stay as they are after any fault.
template <class T>
__global__ void count_examples(CheckedExamples<T> examples, Rows<std::uint64_t> counts,
                               const FaultLog* log) {
  if (log->has_fault()) return;
  for (const Index at : thread_items(examples.count)) {
    const auto label = static_cast<Index>(widen(examples.labels[at]));
    const int bin = bin_of(widen(examples.logits[at]), static_cast<int>(counts.width));
    atomicAdd(reinterpret_cast<unsigned long long*>(&counts(label, bin)), 1ULL);
  }
}

}  // namespace detail::on_gpu

/// Queues scale · Σ weight · cross-entropy(sigmoid(logit), label) for `loss`, and its gradient for
/// `grad_logits`. Both are finite for every finite logit, and an example of weight 0 gives 0.
///
/// All tensors, `loss` too, must lie on the context's device until the work has run. A missing
/// tensor or a wrong shape is a `ShapeError`, and nothing is queued. `synchronize()` throws a
/// `ValueError` for a label outside [0, 1], or a weight that is negative or not finite.
template <RealElement T = float>
void logistic_loss(Cuda& gpu, const LogisticLossArgs<T, Device>& args) {
  using namespace detail::on_gpu;
  detail::check(args);
  Call call(gpu, "logistic_loss");
  const Team warp(warp_threads);
  const Index parts = detail::ceil_div(args.logits.size(), losses_in_a_warp);
  auto* const sums = call.scratch<double>(parts);
  call.launch(
      sum_losses<Stored<T>>, warp.grid_for(parts), warp,
      examples_of<Stored<T>>(call, args, elements_of(args.weights), detail::Labels::chances),
      args.scale, elements_of(args.grad_logits.view()), args.grad_logits.accumulates(), sums);
  if (!args.loss.present()) return;
  call.launch(add_up<double>, {1, warp_threads}, warp, sums, parts, args.loss.data());
}

/// Queues the addition of each example to `counts`, in the row of its label and the bin of its
/// logit. Copy the counts to the host for `area_under_roc`.
///
/// All tensors must lie on the context's device until the work has run. A missing tensor or a wrong
/// shape is a `ShapeError`, and nothing is queued. `synchronize()` throws a `ValueError` for a
/// label that is neither 0 nor 1, or a logit that is NaN; the counts are then unchanged.
template <RealElement T = float>
void count_scores(Cuda& gpu, const CountScoresArgs<T, Device>& args) {
  using namespace detail::on_gpu;
  detail::check(args);
  Call call(gpu, "count_scores");
  const auto examples = examples_of<Stored<T>>(call, args, {}, detail::Labels::binary);
  check_all(call, examples);
  call.launch(count_examples<Stored<T>>, threads_for(examples.count), examples,
              rows_of(args.counts), call.fault_log());
}

}  // namespace rankops
