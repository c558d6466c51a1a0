// SGD, Adagrad and row-wise Adagrad on CUDA. Gradients of a repeated row are summed first.
#pragma once

#include <cmath>

#include "rankops/cuda/detail/tables/run_sums.cuh"
#include "rankops/ops/sparse_update.hpp"

namespace rankops {
namespace detail::on_gpu::inline RANKOPS_ISA {

struct BadRow {
  IndexValue row;
  Index position;
  Index table_rows;

  [[noreturn]] void refuse(const char* op) const { refuse_row(op, row, position, table_rows); }
};

/// The rows to update as sort keys: −1 for a skipped row, and for a bad one.
struct UpdatedRows {
  Indices rows;
  Index table_rows;
  FaultSink<BadRow> faults;

  __device__ Index operator()(Index position) const {
    const Index row = rows[position];
    if (is_below(row, table_rows)) return row;
    if (row != -1) faults.report(position, {rows.exact(position), position, table_rows});
    return -1;
  }
};

/// Each updated row once, −1 after them, and its summed gradient.
template <class Sum>
struct MergedGradient {
  const Index* rows;
  Rows<const Sum> sums;
};

template <class T, class Args>
MergedGradient<SumType<T>> merge_gradient(Call& call, const Args& args) {
  check(args);
  const Rows<const T> grad_rows = rows_of(args.grad_rows);
  const Index table_rows = args.table.shape()[0];
  const UpdatedRows keys{Indices(args.rows), table_rows, call.fault_sink<BadRow>()};
  const Index capacity = lesser(grad_rows.count, table_rows);
  const DeviceView<Index> rows(call.scratch<Index>(capacity), {capacity});
  const auto sums = scratch_rows<SumType<T>>(call, capacity, grad_rows.width);
  const SortedKeys sorted = sort_keys(call, keys, grad_rows.count, table_rows);
  sum_runs(call, list_distinct_keys(call, sorted, rows, nullptr), Terms<T>{grad_rows}, sums);
  return {rows.data(), sums.read_only()};
}

/// A step moves an element by −rate · g / divisor.
template <class Sum>
struct Step {
  Sum rate;
  Sum epsilon = 0;
  const Sum* row_divisors = nullptr;  // of row-wise Adagrad, for each merged row

  __device__ Sum divisor(Sum squares) const { return std::sqrt(squares) + epsilon; }
};

template <class Sum>
__global__ void accumulate_rows(Team team, MergedGradient<Sum> gradient, Rows<Sum> accumulator,
                                Step<Sum> step, Sum* row_divisors) {
  for (const Index at : team.rows(gradient.sums.count)) {
    const Index row = gradient.rows[at];
    if (row < 0) return;
    Sum squares = 0;
    for (const Index column : team.columns(gradient.sums.width)) {
      squares += gradient.sums(at, column) * gradient.sums(at, column);
    }
    const Sum mean = team.sum(squares) / static_cast<Sum>(gradient.sums.width);
    if (!team.leads()) continue;
    accumulator(0, row) += mean;
    row_divisors[at] = step.divisor(accumulator(0, row));
  }
}

/// `accumulator` has rows only for Adagrad.
template <class T, int N, class Sums = Pack<SumType<T>, N>>
__global__ void step_rows(MergedGradient<Sums> gradient, Rows<Pack<T, N>> table,
                          Rows<Sums> accumulator, Step<SumType<T>> step) {
  for (const Cell cell : ThreadCells(gradient.sums.count, table.width)) {
    const Index row = gradient.rows[cell.row];
    if (row < 0) return;
    Sums change = gradient.sums[cell];
    Sums values = widen(table(row, cell.column));
    if (accumulator.count > 0) {
      Sums squares = accumulator(row, cell.column);
      for (int lane = 0; lane < N; ++lane) {
        squares[lane] += change[lane] * change[lane];
        change[lane] /= step.divisor(squares[lane]);
      }
      accumulator(row, cell.column) = squares;
    }
    const auto rate =
        step.row_divisors != nullptr ? step.rate / step.row_divisors[cell.row] : step.rate;
    values.add_scaled(-rate, change);
    deliver(table(row, cell.column), values, false);
  }
}

template <class T, class Sum>
void apply_step(Call& call, const MergedGradient<Sum>& gradient, const Rows<T>& table,
                const Step<Sum>& step, const Rows<Sum>& accumulator = {}) {
  with_widest_packs<T>(
      [&](auto lanes) {
        const auto sums = gradient.sums.template in_packs<lanes.value>();
        call.launch(step_rows<T, lanes.value>, threads_for(sums.size()),
                    MergedGradient<Pack<Sum, lanes.value>>{gradient.rows, sums},
                    table.template in_packs<lanes.value>(),
                    accumulator.template in_packs<lanes.value>(), step);
      },
      table, accumulator);
}

template <class Sum, class Args>
Step<Sum> adagrad_step(const Args& args) {
  return {.rate = static_cast<Sum>(args.learning_rate), .epsilon = static_cast<Sum>(args.epsilon)};
}

}  // namespace detail::on_gpu::inline RANKOPS_ISA

inline namespace RANKOPS_ISA {

template <RealElement T = float>
void sgd_update(Cuda& gpu, const SgdUpdateArgs<T, Device>& args) {
  using namespace detail::on_gpu;
  Call call(gpu, "sgd_update");
  const auto gradient = merge_gradient<Stored<T>>(call, args);
  apply_step(call, gradient, rows_of(args.table),
             Step<SumType<T>>{.rate = static_cast<SumType<T>>(args.learning_rate)});
}

template <RealElement T = float>
void adagrad_update(Cuda& gpu, const AdagradUpdateArgs<T, Device>& args) {
  using namespace detail::on_gpu;
  Call call(gpu, "adagrad_update");
  const auto gradient = merge_gradient<Stored<T>>(call, args);
  apply_step(call, gradient, rows_of(args.table), adagrad_step<SumType<T>>(args),
             rows_of(args.accumulator));
}

template <RealElement T = float>
void rowwise_adagrad_update(Cuda& gpu, const RowwiseAdagradUpdateArgs<T, Device>& args) {
  using namespace detail::on_gpu;
  using Sum = SumType<T>;
  Call call(gpu, "rowwise_adagrad_update");
  const auto gradient = merge_gradient<Stored<T>>(call, args);
  if (gradient.sums.size() == 0) return;
  Step<Sum> step = adagrad_step<Sum>(args);
  Sum* const row_divisors = call.scratch<Sum>(gradient.sums.count);
  const Team team(gradient.sums.width);
  call.launch(accumulate_rows<Sum>, team.grid_for(gradient.sums.count), team, gradient,
              rows_of(args.accumulator), step, row_divisors);
  step.row_divisors = row_divisors;
  apply_step(call, gradient, rows_of(args.table), step);
}

}  // namespace RANKOPS_ISA
}  // namespace rankops
