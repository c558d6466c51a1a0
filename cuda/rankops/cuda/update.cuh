// Optimiser steps on CUDA. A row's gradient is summed and applied in registers. From a kernel's
// fault, in any call, until `synchronize()` has thrown it, no update changes anything.
#pragma once

#include "rankops/cuda/detail/tables/bags.cuh"
#include "rankops/cuda/detail/tables/optimizer_step.cuh"

namespace rankops {
namespace detail::on_gpu {

struct BadRow {
  IndexValue row;
  Index position;
  Index table_rows;

  [[noreturn]] void refuse(const char* op) const { refuse_row(op, row, position, table_rows); }
};

/// Resolves the `rows` of a sparse gradient.
struct UpdatedRows {
  Indices rows;
  Index table_rows;
  FaultSink<BadRow> faults;

  __device__ Index operator()(Index position) const {
    if (!is_bad_row(rows[position], table_rows)) return rows[position];
    faults.report(position, {rows.exact(position), position, table_rows});
    return -1;
  }
};

}  // namespace detail::on_gpu

/// Queues one step for each of `rows`, with the sum of its `grad_rows`. A row of −1 is skipped.
///
/// All tensors must lie on the context's device until the work has run. A missing tensor or a wrong
/// shape or setting is a `ShapeError`, and nothing is queued. `synchronize()` throws an
/// `IndexError` for a row outside [−1, V), and a `ValueError` for a gradient that is NaN or huge;
/// the table and its state are then unchanged.
template <RealElement T = float, detail::SameOrSumOf<T> U = T, detail::KnownOptimizer Optimizer>
void update_rows(Cuda& gpu, const UpdateRowsArgs<T, Device, U>& args, const Optimizer& optimizer) {
  using namespace detail::on_gpu;
  constexpr const char* op = "update_rows";
  const Index table_rows = detail::check<Optimizer>(args).rows;
  const auto settings = detail::step_settings(op, args, optimizer);
  Call call(gpu, op);
  const OptimizerStep<Optimizer, T> step(call, args, "grad_rows", settings, args.start_index);
  const UpdatedRows rows{Indices(args.rows), table_rows, call.fault_sink<BadRow>()};
  sum_groups(call, group_rows(call, rows, args.rows.size(), table_rows),
             Terms<Stored<U>>{rows_of(args.grad_rows)}, step);
}

/// Queues one step for every row of a table of any shape.
///
/// All tensors must lie on the context's device until the work has run. A missing tensor or a wrong
/// shape or setting is a `ShapeError`, and nothing is queued. `synchronize()` throws a `ValueError`
/// for a gradient that is NaN or huge; the table and its state are then unchanged.
template <RealElement T = float, detail::SameOrSumOf<T> U = T, detail::KnownOptimizer Optimizer>
void update_dense(Cuda& gpu, const UpdateDenseArgs<T, Device, U>& args,
                  const Optimizer& optimizer) {
  using namespace detail::on_gpu;
  constexpr const char* op = "update_dense";
  detail::check<Optimizer>(args);
  const auto settings = detail::step_settings(op, args, optimizer);
  Call call(gpu, op);
  const OptimizerStep<Optimizer, T> step(call, args, "grad", settings, 0);
  const Terms<Stored<U>> terms{rows_of(args.grad)};
  sum_groups(call, RowGroups::one_each(terms.rows.count), terms, step);
}

/// Queues the backward pass of `c_embedding_forward` and one step for each row that it read.
///
/// All tensors must lie on the context's device until the work has run. A missing tensor or a wrong
/// shape or setting is a `ShapeError`, and nothing is queued. `synchronize()` throws an
/// `IndexError` for an id outside the vocabulary, and a `ValueError` for a gradient that is NaN or
/// huge; the table and its state are then unchanged.
template <RealElement T = float, detail::SameOrSumOf<T> U = T, detail::KnownOptimizer Optimizer>
void c_embedding_update(Cuda& gpu, const CEmbeddingUpdateArgs<T, Device, U>& args,
                        const Optimizer& optimizer) {
  using namespace detail::on_gpu;
  constexpr const char* op = "c_embedding_update";
  const detail::IdRules rules = detail::check<Optimizer>(args, gpu.options().strict);
  const auto settings = detail::step_settings(op, args, optimizer);
  Call call(gpu, op);
  const OptimizerStep<Optimizer, T> step(call, args, "grad_output", settings, args.start_index);
  sum_lookup_gradient(call, rules, args, step);
}

/// Queues the backward pass of `embedding_bag_forward` and one step for each row that it read.
///
/// All tensors must lie on the context's device until the work has run. A missing tensor or a wrong
/// shape or setting is a `ShapeError`, and nothing is queued. `synchronize()` throws an
/// `IndexError` for a bad id, offset or feature, and a `ValueError` for a gradient that is NaN or
/// huge, alone or times its weight; the table and its state are then unchanged.
template <RealElement T = float, detail::SameOrSumOf<T> U = T, detail::KnownOptimizer Optimizer>
void embedding_bag_update(Cuda& gpu, const EmbeddingBagUpdateArgs<T, Device, U>& args,
                          const Optimizer& optimizer) {
  using namespace detail::on_gpu;
  constexpr const char* op = "embedding_bag_update";
  const detail::BagRules rules = detail::check<Optimizer>(args, gpu.options().strict);
  const auto settings = detail::step_settings(op, args, optimizer);
  Call call(gpu, op);
  const OptimizerStep<Optimizer, T> step(call, args, "grad_output", settings, args.start_index);
  sum_bag_gradient(call, checked_bags(call, args, rules), args, step);
}

}  // namespace rankops
