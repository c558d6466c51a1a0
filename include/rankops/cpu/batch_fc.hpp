// batch_fc on the CPU.
#pragma once

#include "rankops/cpu/detail/products/group_sums.hpp"
#include "rankops/cpu/detail/products/products.hpp"
#include "rankops/ops/batch_fc.hpp"

namespace rankops {

namespace detail::inline RANKOPS_ISA {

/// How many slots, rows and columns of the output one task takes.
struct ForwardCut {
  Index slots;
  Index rows;
  Index columns;
};

template <class Sum>
ForwardCut cut_forward(const Shape& output, Cycles cost, int workers, bool staged) {
  const ForwardCut all{output[0], output[1], output[2]};
  ForwardCut cut = all;
  if (workers > 1) {  // tiny slots share a task, of some microseconds
    const Cycles worth = cost / (20'000.0 * workers);
    const Index tasks_each = worth < 16 ? 1 + static_cast<Index>(worth) : 16;
    cut.slots = ceil_div(all.slots, tasks_each * workers);
  }
  if (workers > 1 && all.rows <= band_rows) {
    // The weights are what takes time to read, so each is read by one task, in long runs.
    cut.columns = round_up(ceil_div(all.columns, ceil_div(workers, all.slots)), 32);
  } else if (workers > 1) {
    // Whole slots if there are enough, as every band of rows packs its weights again.
    cut.columns = gemm_width<Sum>;
    const Index pieces = all.slots * ceil_div(all.columns, cut.columns);
    cut.rows = round_up(ceil_div(all.rows, ceil_div(Index{4} * workers, pieces)), band_rows / 2);
  }
  if (staged) {  // a task's sums then wait in the second cache
    constexpr Index most_sums = 5 * band_rows * gemm_width<Sum>;
    cut.rows = lesser(lesser(cut.rows, all.rows), most_sums / lesser(all.columns, gemm_width<Sum>));
    cut.columns = lesser(lesser(cut.columns, all.columns), most_sums / cut.rows);
    cut.slots = lesser(cut.slots, most_sums / (cut.rows * cut.columns));
  }
  return cut;
}

template <class T>
void multiply_slots(Workspace& work, const BatchFcForwardArgs<T, Host>& args) {
  using Sum = SumType<T>;
  const Index slots = args.output.shape()[0];
  const Index rows = args.output.shape()[1];
  const Index inputs = args.input.shape()[2];
  const Index outputs = args.output.shape()[2];
  const auto input = read_rows(work, args.input);
  const auto weight = read_weights(work, args.weight);
  const auto bias = read_rows(work, args.bias);
  const Cycles cost = static_cast<Cycles>(slots) * cycles_to_multiply(rows, outputs, inputs);
  const Team team = work.team_for(cost);
  const ForwardCut cut = cut_forward<Sum>(args.output.shape(), cost, team.size,
                                          ProductOutput<T>::is_staged(args.output));
  const ProductOutput<T> output(work, args.output, team.size, cut.slots * cut.rows * cut.columns);
  const WorkerBuffers<Sum> packs(work, team.size, pack_size<Sum>(inputs, outputs));

  const Index strips = ceil_div(outputs, cut.columns);
  const Index bands = ceil_div(rows, cut.rows);
  work.for_each(ceil_div(slots, cut.slots) * strips * bands, team, [&](Index task, int worker) {
    const Range own = nth_range(task / (strips * bands), cut.slots, slots);
    const Part part{own.begin, nth_range(task % bands, cut.rows, rows),
                    nth_range(task / bands % strips, cut.columns, outputs)};
    run_kernel(Multiply<Stored<T>>{
        .m = part.rows.size(),
        .n = part.columns.size(),
        .k = inputs,
        .a = input.rows_of(own.begin).from(part.rows.begin, 0),
        .b = weight[own.begin].from(0, part.columns.begin),
        .c = output.sums(part, worker),
        .bias = args.bias.present() ? bias[own.begin].at(0, part.columns.begin) : nullptr,
        .pack = packs[worker],
        .as_dots = suits_dots(weight.first, nominal_rows, inputs, outputs),
        .series = {own.size(), input.stride, weight.stride, output.step_from(part), bias.stride}});
    output.commit(part, worker, own.size());
  });
}

/// A single column would fill one lane of each vector, so it is summed as a row instead.
template <class S>
void sum_outer_products(OuterSum<S> job) {
  job.as_dots =
      job.n == 1 && job.b.stride == 1 && (job.m == 0 || (job.m == 1 && job.a.stride == 1));
  if (job.n != 1 || job.m < 2 || job.c.stride != 1) return run_kernel(job);
  run_kernel(OuterSum<S>{.m = 1,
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
template <class T>
void differentiate_slots(Workspace& work, const BatchFcBackwardArgs<T, Host>& args) {
  using Sum = SumType<T>;
  const Index slots = args.grad_output.shape()[0];
  const Index rows = args.grad_output.shape()[1];
  const Index outputs = args.grad_output.shape()[2];
  const Index inputs = args.weight.shape()[1];
  const auto input = read_rows(work, args.input);
  const auto turned_weight = read_weights(work, args.weight).transposed();
  const auto grad_output = read_rows(work, args.grad_output);
  const Team team =
      work.team_for(2 * static_cast<Cycles>(slots) * cycles_to_multiply(rows, outputs, inputs));
  const Index band = lesser(inputs, gemm_width<Sum>);
  const ProductOutput<T> grad_input(work, args.grad_input, team.size,
                                    lesser(rows, gemm_depth) * band);
  const ProductOutput<T> grad_weight(work, args.grad_weight, team.size, band * outputs);
  const ProductOutput<T> grad_bias(work, args.grad_bias, team.size, outputs);
  const WorkerBuffers<Sum> packs(
      work, team.size,
      greater(pack_size<Sum>(outputs, inputs),
              pack_size<Sum>(lesser(rows, gemm_depth), outputs == 1 ? inputs + 1 : outputs)));
  const Index bias_at = inputs * outputs;  // in a partial result
  GroupSums<Sum> sums(work, slots * rows, rows, inputs, bias_at + outputs);

  const auto sum = [&](const SumPiece<Sum>& piece, int worker) {
    const auto& [slot, terms, own, partial] = piece;
    const bool whole = partial == nullptr;
    const Part weight_part{slot, own, {0, outputs}};
    const Part bias_part{slot, {0, 1}, {0, outputs}};
    OuterSum<Stored<T>> outer{.n = outputs, .pack = packs[worker]};
    if (grad_weight.present()) {
      outer.m = own.size();
      outer.c = whole ? grad_weight.sums(weight_part, worker)
                      : AdjacentRows<Sum>{partial + own.begin * outputs, outputs};
      outer.accumulate = whole && grad_weight.accumulates();
    }
    if (grad_bias.present() && own.begin == 0) {
      outer.b_total = whole ? grad_bias.sums(bias_part, worker).data : partial + bias_at;
      outer.accumulate_total = whole && grad_bias.accumulates();
    }
    Index row = terms.begin - slot * rows;
    const Index end = terms.end - slot * rows;
    do {
      outer.k = lesser(gemm_depth, end - row);
      outer.a = input.rows_of(slot).from(row, own.begin);
      outer.b = grad_output.rows_of(slot).from(row, 0);
      if (grad_input.present()) {
        const Part part{slot, {row, row + outer.k}, own};
        run_kernel(
            Multiply<Stored<T>>{.m = outer.k,
                                .n = own.size(),
                                .k = outputs,
                                .a = outer.b,
                                .b = turned_weight[slot].from(0, own.begin),
                                .c = grad_input.sums(part, worker),
                                .accumulate = grad_input.accumulates(),
                                .pack = outer.pack,
                                .as_dots = suits_dots(turned_weight.first, rows, outputs, inputs)});
        grad_input.commit(part, worker);
      }
      if (outer.m > 0 || outer.b_total != nullptr) sum_outer_products(outer);
      outer.accumulate = outer.accumulate_total = true;
      row += outer.k;
    } while (row < end);
    if (whole) grad_weight.commit(weight_part, worker);
    if (whole && own.begin == 0) grad_bias.commit(bias_part, worker);
  };
  const auto finish = [&](Index slot, const Sum* total) {
    if (grad_weight.present())
      grad_weight.write({slot, {0, inputs}, {0, outputs}}, {total, outputs});
    if (grad_bias.present()) grad_bias.write({slot, {0, 1}, {0, outputs}}, {total + bias_at});
  };
  sums.run(slots, team, [rows](Index slot) { return slot * rows; }, sum, finish);
}

}  // namespace detail

inline namespace RANKOPS_ISA {

/// output[s] = input[s] · weight[s] + bias[s]. A row's bits do not depend on the other rows.
template <RealElement T = float>
void batch_fc_forward(Cpu& cpu, const BatchFcForwardArgs<T, Host>& args) {
  using namespace detail;
  check(args);
  if (args.output.size() == 0) return;
  Workspace work(cpu);
  multiply_slots(work, args);
}

/// grad_input[s] = grad_output[s] · weight[s]ᵀ; grad_weight[s] = input[s]ᵀ · grad_output[s];
/// grad_bias[s] = the sum of the rows of grad_output[s].
template <RealElement T = float>
void batch_fc_backward(Cpu& cpu, const BatchFcBackwardArgs<T, Host>& args) {
  using namespace detail;
  check(args);
  if (args.grad_input.view().size() == 0 && args.grad_weight.view().size() == 0 &&
      args.grad_bias.view().size() == 0) {
    return;
  }
  Workspace work(cpu);
  differentiate_slots(work, args);
}

}  // namespace
}  // namespace rankops
