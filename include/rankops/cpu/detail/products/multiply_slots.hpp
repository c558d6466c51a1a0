// Cuts batch_fc's forward pass into tasks.
#pragma once

#include "rankops/cpu/detail/products/products.hpp"
#include "rankops/ops/batch_fc.hpp"

namespace rankops::detail {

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
  if (workers > 1) {  // small slots share a task
    const Cycles worth = cost / (cycles_per_task * workers);
    const Index tasks_each =
        worth < most_tasks_per_worker ? 1 + static_cast<Index>(worth) : most_tasks_per_worker;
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
  if (staged) {
    constexpr Index most_sums = most_staged_sums<Sum>;
    cut.rows = lesser(lesser(cut.rows, all.rows), most_sums / lesser(all.columns, gemm_width<Sum>));
    cut.columns = lesser(lesser(cut.columns, all.columns), most_sums / cut.rows);
    cut.slots = lesser(cut.slots, most_sums / (cut.rows * cut.columns));
  }
  return cut;
}

/// For few rows and fewer slots than threads. Cutting the weights into strips of columns would make
/// each thread fetch its neighbours' too, so they are cut into blocks of terms instead. Those are
/// the ones in which a single task sums, and are added in the same order.
template <class T, class W>
void multiply_by_terms(Workspace& work, Crew crew, const Multiply<Stored<T>, W>& all,
                       const View<T>& target) {
  using Sum = SumType<T>;
  const Index blocks = ceil_div(all.k, gemm_depth);
  const Index size = all.m * all.n;
  const ProductOutput<T> output(work, target, 1, 0);
  const WorkerBuffers<Sum> packs(work, crew.size, pack_size<Sum>(gemm_depth, all.n));
  const Index stride = round_up(size, cache_line / bytes_of<Sum>);
  Sum* const sums = work.take<Sum>(all.series.count * blocks * stride);
  work.for_each(all.series.count * blocks, crew, [&](Index task, int worker) {
    const Range terms = nth_range(task % blocks, gemm_depth, all.k);
    Multiply<Stored<T>, W> job = series_from(all, task / blocks);
    job.series.count = 1;
    job.k = terms.size();
    job.a = job.a.from(0, terms.begin);
    job.b = job.b.from(terms.begin, 0);
    job.c = {sums + task * stride, all.n};
    if (terms.begin > 0) job.bias = nullptr;
    job.pack = packs[worker];
    job.activation = Activation::none;
    run_kernel(job);
  });
  for (Index slot = 0; slot < all.series.count; ++slot) {
    Sum* const total = sums + slot * blocks * stride;
    for (Index block = 1; block < blocks; ++block) {
      run_kernel(Convert<Sum, Sum>{1, size, {total + block * stride}, {total}, true});
    }
    if (all.activation == Activation::relu) run_kernel(ActivateRows<Sum>{1, size, {total}});
    output.write({slot, {0, all.m}, {0, all.n}}, {total, all.n});
  }
}

template <class Weight, class T>
void multiply_slots(Workspace& work, const BatchFcForwardArgs<Weight, Host, T>& args) {
  using W = Stored<Weight>;
  using Sum = SumType<T>;
  const Index slots = args.output.shape()[0];
  const Index rows = args.output.shape()[1];
  const Index inputs = args.input.shape()[2];
  const Index outputs = args.output.shape()[2];
  const auto input = read_rows(work, args.input);
  const auto weight = read_weights(work, args.weight);
  const auto bias = read_rows(work, args.bias);
  const Multiply<Stored<T>, W> all{
      .m = rows,
      .n = outputs,
      .k = inputs,
      .a = input.rows_of(0),
      .b = weight.first,
      .bias = bias.first.data,
      .as_dots = suits_dots(weight.first, nominal_rows, inputs, outputs),
      .series = {slots, input.stride, weight.stride, 0, bias.stride},
      .activation = args.activation,
      .cold = is_cold(args.input, args.weight, args.output)};
  const Cycles cost = static_cast<Cycles>(slots) * cycles_to_multiply(rows, outputs, inputs);
  const Crew crew = work.crew_for(cost);
  if (rows <= most_few_rows && slots < crew.size && slots * (inputs / gemm_depth) >= crew.size &&
      !all.as_dots && all.b.column_stride == 1) {
    return multiply_by_terms(work, crew, all, args.output);
  }

  const ForwardCut cut = cut_forward<Sum>(args.output.shape(), cost, crew.size,
                                          ProductOutput<T>::is_staged(args.output));
  const ProductOutput<T> output(work, args.output, crew.size, cut.slots * cut.rows * cut.columns);
  const WorkerBuffers<Sum> packs(work, crew.size,
                                 greater(pack_size<Sum>(inputs, outputs), first_cache_room<Sum>));
  const Index strips = ceil_div(outputs, cut.columns);
  const Index bands = ceil_div(rows, cut.rows);
  work.for_each(ceil_div(slots, cut.slots) * strips * bands, crew, [&](Index task, int worker) {
    const Range own = nth_range(task / (strips * bands), cut.slots, slots);
    const Part part{own.begin, nth_range(task % bands, cut.rows, rows),
                    nth_range(task / bands % strips, cut.columns, outputs)};
    Multiply<Stored<T>, W> job = series_from(all, own.begin);
    job.m = part.rows.size();
    job.n = part.columns.size();
    job.a = job.a.from(part.rows.begin, 0);
    job.b = job.b.from(0, part.columns.begin);
    job.c = output.sums(part, worker);
    if (job.bias != nullptr) job.bias += part.columns.begin;
    job.pack = packs[worker];
    job.series.count = own.size();
    job.series.c = output.step_from(part);
    run_kernel(job);
    output.commit(part, worker, own.size());
  });
}

}  // namespace rankops::detail
