// Cuts the forward passes of batch_fc and packed_fc into tasks.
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

/// Columns are cut at multiples of `step`. For many rows, a task takes at most `widest` of them.
template <class Sum>
ForwardCut cut_forward(const Shape& output, Cycles cost, int workers, bool staged, Index step,
                       Index widest) {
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
    cut.columns = round_up(ceil_div(all.columns, ceil_div(workers, all.slots)), step);
  } else if (workers > 1) {
    // Whole slots if there are enough, as every band of rows reads its weights again.
    cut.columns = widest;
    const Index pieces = all.slots * ceil_div(all.columns, cut.columns);
    const Index tasks_each = lesser(4, ceil_div(pieces * all.rows, workers * least_task_rows));
    cut.rows = round_up(ceil_div(all.rows, ceil_div(tasks_each * workers, pieces)), band_rows / 4);
  }
  if (staged) {
    constexpr Index most_sums = most_staged_sums<Sum>;
    cut.rows = lesser(lesser(cut.rows, all.rows), most_sums / lesser(all.columns, gemm_width<Sum>));
    cut.columns = lesser(lesser(cut.columns, all.columns), round_up(most_sums / cut.rows, step));
    cut.slots = lesser(cut.slots, greater(1, most_sums / (cut.rows * cut.columns)));
  }
  return cut;
}

/// Cuts `all`, a `Multiply` or a `MultiplyPacked` of the whole output, into tasks. Calls
/// run(job, part) for each, with all of the job's fields but B set for the part.
template <class T, class Job, std::invocable<Job&, const Part&> Run>
void multiply_in_parts(Workspace& work, Crew crew, const ForwardCut& cut, const Job& all,
                       const View<T>& target, const Ending<Stored<T>>& ending, Index scratch,
                       const Run& run) {
  const ProductOutput<T> output(work, target, crew.size, cut.slots * cut.rows * cut.columns,
                                ending);
  const WorkerBuffers<SumType<T>> packs(work, crew.size, scratch);
  const Index slots = all.series.count;
  const Index strips = ceil_div(all.n, cut.columns);
  const Index bands = ceil_div(all.m, cut.rows);
  work.for_each(ceil_div(slots, cut.slots) * strips * bands, crew, [=](Index task, int worker) {
    const Range own = nth_range(task / (strips * bands), cut.slots, slots);
    const Part part{own.begin, nth_range(task % bands, cut.rows, all.m),
                    nth_range(task / bands % strips, cut.columns, all.n)};
    Job job = all;
    job.m = part.rows.size();
    job.n = part.columns.size();
    job.a = job.a.from(part.rows.begin, own.begin * job.series.a);
    job.c = output.sums(part, worker);
    if (job.bias != nullptr) job.bias += own.begin * job.series.bias + part.columns.begin;
    job.pack = packs[worker];
    job.series.count = own.size();
    job.series.c = output.step_from(part);
    job.destination = output.destination(part);
    run(job, part);
  });
}

/// For few rows and fewer slots than threads. Cutting the weights into strips of columns would make
/// each thread fetch its neighbours' too, so they are cut into blocks of terms instead. Those are
/// the ones in which a single task sums, and are added in the same order.
template <class T, class W>
void multiply_by_terms(Workspace& work, Crew crew, const Multiply<Stored<T>, W>& all,
                       const View<T>& target, const Ending<Stored<T>>& ending) {
  using Sum = SumType<T>;
  const Index blocks = ceil_div(all.k, gemm_depth);
  const Index size = all.m * all.n;
  const ProductOutput<T> output(work, target, 1, 0, ending);
  const WorkerBuffers<Sum> packs(work, crew.size, pack_size<Sum>(gemm_depth, all.n));
  const Index stride = round_up(size, cache_line / bytes_of<Sum>);
  Sum* const sums = work.take<Sum>(all.series.count * blocks * stride);
  work.for_each(all.series.count * blocks, crew, [&](Index task, int worker) {
    const Index slot = task / blocks;
    const Range terms = nth_range(task % blocks, gemm_depth, all.k);
    Multiply<Stored<T>, W> job = all;
    job.series.count = 1;
    job.k = terms.size();
    job.a = job.a.from(0, slot * all.series.a + terms.begin);
    job.b.data = job.b.at(terms.begin) + slot * all.series.b;
    job.c = {sums + task * stride, all.n};
    job.bias =
        all.bias != nullptr && terms.begin == 0 ? all.bias + slot * all.series.bias : nullptr;
    job.pack = packs[worker];
    run_kernel(job);
  });
  for (Index slot = 0; slot < all.series.count; ++slot) {
    Sum* const total = sums + slot * blocks * stride;
    for (Index block = 1; block < blocks; ++block) {
      run_kernel(Convert<Sum, Sum>{1, size, {total + block * stride}, {total}, true});
    }
    output.finish({slot, {0, all.m}, {0, all.n}}, {total, all.n});
  }
}

template <class Weight, class T>
void multiply_slots(Workspace& work, const BatchFcForwardArgs<Weight, Host, T>& args) {
  using Job = Multiply<Stored<T>, Stored<Weight>>;
  using Sum = SumType<T>;
  const Index slots = args.output.shape()[0];
  const Index rows = args.output.shape()[1];
  const Index inputs = args.input.shape()[2];
  const Index outputs = args.output.shape()[2];
  const auto input = read_rows(work, args.input);
  const auto weight = read_weights(work, args.weight);
  const auto bias = read_rows(work, args.bias);
  const Job all{.m = rows,
                .n = outputs,
                .k = inputs,
                .a = input.rows_of(0),
                .b = weight.first,
                .bias = bias.first.data,
                .series = {slots, input.stride, weight.stride, 0, bias.stride},
                .cold = is_cold(args.input, args.weight, args.output),
                .usual_rows = nominal_rows,
                .all_columns = outputs};
  const Cycles cost = static_cast<Cycles>(slots) * cycles_to_multiply(rows, outputs, inputs);
  const Crew crew = work.crew_for(cost);
  if (rows <= most_few_rows && slots < crew.size && slots * (inputs / gemm_depth) >= crew.size &&
      all.b.row_stride != 1) {
    return multiply_by_terms(work, crew, all, args.output, ending_of(args));
  }
  const ForwardCut cut =
      cut_forward<Sum>(args.output.shape(), cost, crew.size,
                       ProductOutput<T>::is_staged(args.output), strip_step, gemm_width<Sum>);
  multiply_in_parts(work, crew, cut, all, args.output, ending_of(args),
                    greater(pack_size<Sum>(inputs, outputs), first_cache_room<Sum>),
                    [](Job& job, const Part& part) {
                      job.b.data = job.b.at(0, part.columns.begin) + part.matrix * job.series.b;
                      run_kernel(job);
                    });
}

}  // namespace rankops::detail
