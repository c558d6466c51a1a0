// Attention within sequences of any lengths, on the CPU.
#pragma once

#include "rankops/cpu/detail/attention/sequences.hpp"

namespace rankops {

/// For each query and head, output = Σ weight · value over the keys that the query sees, or zeros
/// if it sees none. A key or a value that it does not see may be NaN. A sequence's bits depend on
/// no other sequence, and a candidate's only on its history and itself. Outputs must not overlap
/// other tensors.
///
/// Throws a `ShapeError` for a missing tensor, a wrong shape or setting, and an `IndexError` for
/// bad offsets or more candidates than keys. It has then written nothing.
template <RealElement T = float>
void sequence_attention_forward(Cpu& cpu, const SequenceAttentionForwardArgs<T, Host>& args) {
  using namespace detail;
  using Real = SumType<T>;
  constexpr const char* op = "sequence_attention_forward";
  check(op, args);
  Workspace work(cpu);
  Sequences<Real> sequences(work, op, args);
  const StagedOutput<Real, T> output(work, args.output, Need::unit_stride);
  const View<Real> kept = args.weighting == Weighting::softmax ? args.log_sums : View<Real>();
  sequences.for_each_band([&](const AttentionTask& task, const AttentionTask* next, Real* scratch) {
    const Attend<Real> job{.head = sequences.head_of(task.sequence, task.head),
                           .begin = task.queries.begin,
                           .end = task.queries.end,
                           .output = sequences.of_queries(output.view(), task),
                           .log_sums = sequences.of_queries(kept, task),
                           .next = sequences.upcoming(next),
                           .scratch = scratch};
    if constexpr (std::same_as<Real, float>) {
      if (args.precision == Precision::bfloat16) return run_kernel(AttendRounded{job});
    }
    run_kernel(job);
  });
  output.commit();
}

/// Writes the gradients that are asked for. All else must be as in the forward pass, and a softmax
/// needs that pass's `output` and `log_sums`. It throws as that pass does.
template <RealElement T = float>
void sequence_attention_backward(Cpu& cpu, const SequenceAttentionBackwardArgs<T, Host>& args) {
  using namespace detail;
  using Real = SumType<T>;
  using Gradient = StagedOutput<Real, T>;
  constexpr const char* op = "sequence_attention_backward";
  check(op, args);
  Workspace work(cpu);
  Sequences<Real> sequences(work, op, args);
  const bool softmax = args.weighting == Weighting::softmax;
  const auto output =
      staged_input<Real>(work, softmax ? args.output : View<const T>(), Need::unit_stride);
  const auto log_sums =
      staged_input<Real>(work, softmax ? args.log_sums : View<const Real>(), Need::unit_stride);
  const auto grad_output = staged_input<Real>(work, args.grad_output, Need::unit_stride);
  const Gradient grad_query(work, args.grad_query, Need::unit_stride, Writer::overwrites);
  const Gradient grad_key(work, args.grad_key, Need::unit_stride, Writer::overwrites);
  const Gradient grad_value(work, args.grad_value, Need::unit_stride, Writer::overwrites);
  sequences.for_each_head([&](const AttentionTask& task, const AttentionTask* next, Real* scratch) {
    DifferentiateAttention<Real> job{.head = sequences.head_of(task.sequence, task.head),
                                     .query_begin = task.queries.begin,
                                     .query_end = task.queries.end,
                                     .key_begin = task.keys.begin,
                                     .key_end = task.keys.end,
                                     .output = sequences.of_queries(output, task),
                                     .log_sums = sequences.of_queries(log_sums, task),
                                     .grad_output = sequences.of_queries(grad_output, task),
                                     .next = sequences.upcoming(next, grad_output),
                                     .scratch = scratch};
    if (task.writes_queries) job.grad_query = sequences.of_queries(grad_query.view(), task);
    if (task.writes_keys) {
      job.grad_key = sequences.of_keys(grad_key.view(), task);
      job.grad_value = sequences.of_keys(grad_value.view(), task);
    }
    if (job.grad_query.data != nullptr || job.grad_key.data != nullptr ||
        job.grad_value.data != nullptr)
      run_kernel(job);
  });
  grad_query.commit();
  grad_key.commit();
  grad_value.commit();
}

}  // namespace rankops
