// Cuts batch_fc's backward pass into tasks.
#pragma once

#include "rankops/cpu/detail/products/products.hpp"
#include "rankops/cpu/detail/products/split_sums.hpp"
#include "rankops/ops/batch_fc.hpp"

namespace rankops::detail {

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
  const auto output = read_rows(work, needed_output(args));
  const Crew crew =
      work.crew_for(2 * static_cast<Cycles>(slots) * cycles_to_multiply(rows, outputs, inputs));
  const Index band = lesser(inputs, gemm_width<Sum>);
  const ProductOutput<T> grad_input(work, args.grad_input, crew.size,
                                    lesser(rows, gemm_depth) * band);
  const ProductOutput<T> grad_weight(work, args.grad_weight, crew.size, band * outputs);
  const ProductOutput<T> grad_bias(work, args.grad_bias, crew.size, outputs);
  const WorkerBuffers<Sum> packs(
      work, crew.size,
      greater(pack_size<Sum>(outputs, inputs),
              pack_size<Sum>(lesser(rows, gemm_depth), outputs == 1 ? inputs + 1 : outputs)));
  const ReluGate<Stored<T>> gate(work, args.activation, crew.size, rows, outputs);
  const Index bias_at = inputs * outputs;  // in a partial result
  SplitSums<Sum> sums(work, slots * rows, rows, inputs, bias_at + outputs);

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
      outer.b =
          gate.pass(grad_output.rows_of(slot), output.rows_of(slot), {row, row + outer.k}, worker);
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
  sums.run(slots, crew, [rows](Index slot) { return slot * rows; }, sum, finish);
}

}  // namespace rankops::detail
