// batch_fc on the CPU.
#pragma once

#include "rankops/cpu/detail/products/products.hpp"
#include "rankops/cpu/detail/tensors/staging.hpp"
#include "rankops/ops/batch_fc.hpp"

namespace rankops {

namespace detail::inline RANKOPS_ISA {

template <class T>
AdjacentRows<T> slot_rows(const View<T>& view, Index slot) {
  return {view.data() + slot * view.stride(0), view.stride(1)};
}

/// A short dot product would spend its time on adding up lanes, unless it has just one term.
constexpr bool suits_dots(Index terms, Index columns) {
  return terms >= 16 || terms * columns == 1;
}

/// With few rows the weights are read once, from memory, which is fastest a few rows at a time.
template <class T>
constexpr Index depth_for(Index rows, Index columns) {
  return rows <= 4 && columns * bytes_of<T> > 4 * cache_line ? 16 : gemm_depth;
}

template <class T>
void multiply_slots(Workspace& work, const View<const T>& input, const View<const T>& weight,
                    const View<const T>& bias, const View<T>& output) {
  const Index slots = output.shape()[0];
  const Index rows = output.shape()[1];
  const Index inputs = input.shape()[2];
  const Index outputs = output.shape()[2];
  const int workers =
      work.workers_for(static_cast<Cycles>(slots) * cycles_to_multiply(rows, outputs, inputs));
  const PackBuffers<T> packs(work, workers, pack_size<T>(inputs, outputs));

  // Whole slots if there are enough, as every band of rows packs its weights again.
  const Index strip = workers == 1 ? outputs : gemm_width<T>;
  const Index strips = ceil_div(outputs, strip);
  const Index band =
      workers == 1 ? rows
                   : round_up(ceil_div(rows, ceil_div(Index{4} * workers, slots * strips)), 24);
  const Index bands = ceil_div(rows, band);
  const Index run =
      workers == 1 ? slots : ceil_div(slots, Index{16} * workers);  // tiny slots share a task
  work.for_each(ceil_div(slots, run) * strips * bands, workers, [&](Index task, int worker) {
    const Range own_slots = nth_range(task / (strips * bands), run, slots);
    const Range own_columns = nth_range(task / bands % strips, strip, outputs);
    const Range own_rows = nth_range(task % bands, band, rows);
    Multiply<T> job{
        .m = own_rows.size(),
        .n = own_columns.size(),
        .k = inputs,
        .pack = packs[worker],
        .depth = depth_for<T>(rows, outputs),
        .as_dots = outputs == 1 && suits_dots(inputs, outputs) && weight.stride(1) == 1};
    if (!job.as_dots && job.k <= job.depth && job.n <= gemm_width<T>) {
      job.series = {own_slots.size(), input.stride(0), weight.stride(0), output.stride(0),
                    bias.present() ? bias.stride(0) : 0};
    }
    for (Index slot = own_slots.begin; slot < own_slots.end; slot += job.series.count) {
      job.a = slot_rows(input, slot).from(own_rows.begin, 0);
      job.b = {slot_rows(weight, slot).data + own_columns.begin, weight.stride(1)};
      job.c = slot_rows(output, slot).from(own_rows.begin, own_columns.begin);
      if (bias.present()) job.bias = slot_rows(bias, slot).data + own_columns.begin;
      run_kernel(job);
    }
  });
}

/// A single column would fill one lane of each vector, so it is summed as a row instead.
template <class T>
void sum_outer_products(OuterSum<T> job) {
  job.as_dots =
      job.n == 1 && job.b.stride == 1 && (job.m == 0 || (job.m == 1 && job.a.stride == 1));
  if (job.n != 1 || job.m < 2 || job.c.stride != 1) return run_kernel(job);
  run_kernel(OuterSum<T>{.m = 1,
                         .n = job.m,
                         .k = job.k,
                         .a = job.b,
                         .b = job.a,
                         .c = job.c,
                         .accumulate = job.accumulate,
                         .pack = job.pack});
  job.m = 0;
  sum_outer_products(job);
}

/// All three gradients in one pass, so that each band of grad_output is read from memory once.
template <class T, class Output>
void differentiate_slots(Workspace& work, const View<const T>& input, const View<const T>& weight,
                         const View<const T>& grad_output, const Output& grad_input,
                         const Output& grad_weight, const Output& grad_bias) {
  const Index slots = grad_output.shape()[0];
  const Index rows = grad_output.shape()[1];
  const Index outputs = grad_output.shape()[2];
  const Index inputs = weight.shape()[1];
  const int workers =
      work.workers_for(2 * static_cast<Cycles>(slots) * cycles_to_multiply(rows, outputs, inputs));
  const PackBuffers<T> packs(
      work, workers,
      greater(pack_size<T>(outputs, inputs),
              pack_size<T>(rows, outputs == 1 ? greater(inputs, 1) : outputs)));
  const Index bias_at = inputs * outputs;  // in a partial result
  GroupSums<T> sums(work, slots * rows, rows, inputs, bias_at + outputs);

  const auto sum = [&](const SumPiece<T>& piece, int worker) {
    const auto& [slot, terms, own, partial] = piece;
    const AdjacentRows<const T> w = slot_rows(weight, slot);
    OuterSum<T> outer{.n = outputs, .pack = packs[worker]};
    if (grad_weight.present()) {
      outer.m = own.size();
      outer.c = partial != nullptr ? AdjacentRows<T>{partial, outputs}
                                   : slot_rows(grad_weight.view(), slot);
      outer.c = outer.c.from(own.begin, 0);
      outer.accumulate = partial == nullptr && grad_weight.accumulates();
    }
    if (grad_bias.present() && own.begin == 0) {
      outer.b_total =
          partial != nullptr ? partial + bias_at : slot_rows(grad_bias.view(), slot).data;
      outer.accumulate_total = partial == nullptr && grad_bias.accumulates();
    }
    Index row = terms.begin - slot * rows;
    const Index end = terms.end - slot * rows;
    do {
      outer.k = lesser(gemm_depth, end - row);
      outer.a = slot_rows(input, slot).from(row, own.begin);
      outer.b = slot_rows(grad_output, slot).from(row, 0);
      if (grad_input.present()) {
        run_kernel(
            Multiply<T>{.m = outer.k,
                        .n = own.size(),
                        .k = outputs,
                        .a = outer.b,
                        .b = {w[own.begin], 1, w.stride},
                        .c = slot_rows(grad_input.view(), slot).from(row, own.begin),
                        .accumulate = grad_input.accumulates(),
                        .pack = outer.pack,
                        .as_dots = (rows <= 2 || inputs == 1) && suits_dots(outputs, inputs)});
      }
      if (outer.m > 0 || outer.b_total != nullptr) sum_outer_products(outer);
      outer.accumulate = outer.accumulate_total = true;
      row += outer.k;
    } while (row < end);
  };
  const auto merge = [&](Index slot, const T* partial) {
    if (grad_weight.present()) {
      add_partial(work, partial, inputs, outputs, slot_rows(grad_weight.view(), slot));
    }
    if (grad_bias.present()) {
      add_partial(work, partial + bias_at, 1, outputs, slot_rows(grad_bias.view(), slot));
    }
  };
  sums.run(slots, workers, [rows](Index slot) { return slot * rows; }, sum, merge);
}

}  // namespace detail

inline namespace RANKOPS_ISA {

/// output[s] = input[s] · weight[s] + bias[s]
template <RealElement T = float>
void batch_fc_forward(Cpu& cpu, const BatchFcForwardArgs<T, Host>& args) {
  using namespace detail;
  using Sum = SumType<T>;
  check(args);
  if (args.output.size() == 0) return;
  Workspace work(cpu);
  const StagedOutput<Sum, T> output(work, args.output, Need::unit_stride);
  multiply_slots(work, staged_input<Sum>(work, args.input, Need::unit_stride),
                 staged_input<Sum>(work, args.weight, Need::unit_stride),
                 staged_input<Sum>(work, args.bias, Need::unit_stride), output.view());
  output.commit();
}

/// grad_input[s] = grad_output[s] · weight[s]ᵀ; grad_weight[s] = input[s]ᵀ · grad_output[s];
/// grad_bias[s] = the sum of the rows of grad_output[s].
template <RealElement T = float>
void batch_fc_backward(Cpu& cpu, const BatchFcBackwardArgs<T, Host>& args) {
  using namespace detail;
  using Sum = SumType<T>;
  check(args);
  if (args.grad_input.view().size() == 0 && args.grad_weight.view().size() == 0 &&
      args.grad_bias.view().size() == 0) {
    return;
  }
  Workspace work(cpu);
  const StagedOutput<Sum, T> grad_input(work, args.grad_input, Need::unit_stride, Writer::can_add);
  const StagedOutput<Sum, T> grad_weight(work, args.grad_weight, Need::unit_stride,
                                         Writer::can_add);
  const StagedOutput<Sum, T> grad_bias(work, args.grad_bias, Need::unit_stride, Writer::can_add);
  differentiate_slots(work, staged_input<Sum>(work, args.input, Need::unit_stride),
                      staged_input<Sum>(work, args.weight, Need::unit_stride),
                      staged_input<Sum>(work, args.grad_output, Need::unit_stride), grad_input,
                      grad_weight, grad_bias);
  grad_input.commit();
  grad_weight.commit();
  grad_bias.commit();
}

}  // namespace
}  // namespace rankops
