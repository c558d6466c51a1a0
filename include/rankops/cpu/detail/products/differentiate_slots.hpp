// Cuts batch_fc's backward pass into tasks.
#pragma once

#include "rankops/cpu/detail/products/products.hpp"
#include "rankops/cpu/detail/products/split_sums.hpp"
#include "rankops/ops/batch_fc.hpp"

namespace rankops::detail {

/// How many slots one task takes. Small ones share their set-up, and are too short to be split.
template <class Sum>
Index slots_together(Index slots, Index rows, Index inputs, Index outputs, Crew crew) {
  if (rows > gemm_depth || inputs > gemm_width<Sum>) return 1;
  const Index elements = rows * (2 * inputs + outputs) + (2 * inputs + 1) * outputs;
  const Index most = greater(1, shared_task_bytes / greater(elements * bytes_of<Sum>, 1));
  return ceil_div(greater(slots, 1), round_up(ceil_div(greater(slots, 1), most), crew.size));
}

/// The gradient of all sums of a product with an activation, in scratch.
template <class T>
Matrices<const Stored<T>> sum_gradients_at_once(Workspace& work, Crew crew,
                                                const BatchFcBackwardArgs<T, Host>& args) {
  const Shape& shape = args.grad_output.shape();
  const auto grad = read_rows(work, args.grad_output);
  const auto kept = read_rows(work, kept_tensor(args));
  auto* const all = work.take<Stored<T>>(args.grad_output.size());
  const Index bands = ceil_div(shape[1], band_rows);
  work.for_each(shape[0] * bands, crew, [&](Index task, int /*worker*/) {
    const Index slot = task / bands;
    const Range own = nth_range(task % bands, band_rows, shape[1]);
    run_kernel(DifferentiateRows<Stored<T>>{
        own.size(), shape[2], args.activation, grad.rows_of(slot).from(own.begin, 0),
        kept.rows_of(slot).from(own.begin, 0), all + (slot * shape[1] + own.begin) * shape[2]});
  });
  return {{all, shape[2]}, shape[1] * shape[2]};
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
  const Crew crew =
      work.crew_for(2 * static_cast<Cycles>(slots) * cycles_to_multiply(rows, outputs, inputs));
  // Each strip of inputs would otherwise go back through the activation again.
  const bool at_once = args.activation != Activation::none && inputs > gemm_width<Sum> &&
                       args.grad_output.size() > 0;
  const Activation activation = at_once ? Activation::none : args.activation;
  const auto grad_output =
      at_once ? sum_gradients_at_once(work, crew, args) : read_rows(work, args.grad_output);
  const auto kept = read_rows(work, at_once ? View<const T>() : kept_tensor(args));
  const bool cold = is_cold(args.input, args.weight, args.grad_output);
  const Index together = slots_together<Sum>(slots, rows, inputs, outputs, crew);
  const bool long_bands = inputs * outputs > most_light_weights && activation == Activation::none &&
                          !ProductOutput<T>::is_staged(args.grad_input.view());
  const Index band = lesser(rows, long_bands ? long_band_rows : gemm_depth);
  const Index strip = lesser(inputs, gemm_width<Sum>);
  const ProductOutput<T> grad_input(work, args.grad_input, crew.size, together * band * strip);
  const ProductOutput<T> grad_weight(work, args.grad_weight, crew.size, together * strip * outputs);
  const ProductOutput<T> grad_bias(work, args.grad_bias, crew.size, together * outputs);
  const WorkerBuffers<Sum> packs(
      work, crew.size,
      greater(greater(pack_size<Sum>(outputs, inputs), together > 1 ? first_cache_room<Sum> : 0),
              pack_size<Sum>(band, outputs == 1 ? inputs + 1 : outputs)));
  const SumGradients<Stored<T>> grad_sums(work, activation, crew.size, together * band, outputs);
  const Index bias_at = inputs * outputs;  // in a partial result
  const Index groups = ceil_div(slots, together);
  SplitSums<Sum> sums(work, groups * rows, rows, inputs, bias_at + outputs);
  // If that makes too few tasks, each group comes a second time, for grad_input alone.
  const bool apart = grad_input.present() && !sums.may_split() &&
                     groups * ceil_div(inputs, gemm_width<Sum>) < crew.size;

  const auto sum = [&](const SumPiece<Sum>& piece, int worker) {
    const auto& [group, terms, own, partial] = piece;
    const Range own_slots = nth_range(group % groups, together, slots);
    const Index slot = own_slots.begin;
    const Index count = own_slots.size();
    const bool whole = partial == nullptr;
    const bool of_weights = group < groups;
    const bool of_input = apart ? !of_weights : grad_input.present();
    const Part weight_part{slot, own, {0, outputs}};
    const Part bias_part{slot, {0, 1}, {0, outputs}};
    OuterSum<Stored<T>> outer{.n = outputs,
                              .pack = packs[worker],
                              .series = {count, input.stride, 0, 0, 0},
                              .cold = cold};
    if (of_weights && grad_weight.present()) {
      outer.m = own.size();
      outer.c = whole ? grad_weight.sums(weight_part, worker)
                      : AdjacentRows<Sum>{partial + own.begin * outputs, outputs};
      outer.accumulate = whole && grad_weight.accumulates();
      outer.series.c = grad_weight.step_from(weight_part);
    }
    if (of_weights && grad_bias.present() && own.begin == 0) {
      outer.b_total = whole ? grad_bias.sums(bias_part, worker).data : partial + bias_at;
      outer.accumulate_total = whole && grad_bias.accumulates();
      outer.series.bias = grad_bias.step_from(bias_part);
    }
    Index row = terms.begin - group * rows;
    const Index end = terms.end - group * rows;
    do {
      const Part part{slot, {row, lesser(row + band, end)}, own};
      const auto grad = grad_sums.of(grad_output, kept, own_slots, part.rows, worker);
      outer.k = part.rows.size();
      outer.a = input.rows_of(slot).from(row, own.begin);
      outer.b = grad.rows_of(0);
      outer.series.b = grad.stride;
      outer.later_terms = grad_sums.are_copies() ? 0 : end - part.rows.end;
      if (of_input) {
        run_kernel(Multiply<Stored<T>>{
            .m = outer.k,
            .n = own.size(),
            .k = outputs,
            .a = outer.b,
            .b = turned_weight[slot].from(0, own.begin),
            .c = grad_input.sums(part, worker),
            .accumulate = grad_input.accumulates(),
            .pack = outer.pack,
            .series = {count, grad.stride, turned_weight.stride, grad_input.step_from(part), 0},
            .destination = grad_input.destination(part),
            .cold = cold,
            .usual_rows = rows,
            .all_columns = inputs});
      }
      if (outer.m > 0 || outer.b_total != nullptr) run_kernel(outer);
      outer.accumulate = outer.accumulate_total = true;
      row += outer.k;
    } while (row < end);
    if (whole && outer.m > 0) grad_weight.finish(weight_part, worker, count);
    if (whole && outer.b_total != nullptr) grad_bias.finish(bias_part, worker, count);
  };
  const auto finish = [&](Index slot, Sum* total) {
    if (grad_weight.present()) {
      grad_weight.finish({slot, {0, inputs}, {0, outputs}}, {total, outputs});
    }
    if (grad_bias.present())
      grad_bias.finish({slot, {0, 1}, {0, outputs}}, {total + bias_at, outputs});
  };
  sums.run(
      apart ? 2 * groups : groups, crew, [rows](Index group) { return group * rows; }, sum, finish);
}

}  // namespace rankops::detail
