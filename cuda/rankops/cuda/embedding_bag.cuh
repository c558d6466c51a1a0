// embedding_bag on CUDA. No direction builds a row for each id.
#pragma once

#include "rankops/cuda/detail/tables/gradient_sinks.cuh"
#include "rankops/cuda/detail/tables/pool.cuh"
#include "rankops/ops/embedding_bag.hpp"

namespace rankops {
namespace detail::on_gpu {

template <class T>
__global__ void sum_weight_gradients(Team team, Bags bags, Rows<const T> table,
                                     Rows<const T> grad_output, Strand<T> grad_weights, bool adds) {
  for (const Index position : team.rows(bags.rules.id_count)) {
    const Index bag = bags.bag_of(position);
    const Index row = bag >= 0 ? bags.row(position) : -1;
    SumType<T> dot = 0;
    if (row >= 0) {
      for (const Index column : team.columns(table.width)) {
        dot += widen(table(row, column)) * widen(grad_output(bag, column));
      }
      dot = team.sum(dot) / static_cast<SumType<T>>(bags.divisor(bag));
    }
    if (team.leads()) deliver(grad_weights[position], dot, adds);
  }
}

template <class T, class Args>
void write_weight_gradients(Call& call, const Bags& bags, const Args& args) {
  if (!args.grad_weights.present()) return;
  const Rows<const T> grad_output = rows_of(args.grad_output);
  const Team team(ceil_div(grad_output.width, dot_columns_per_lane));
  call.launch(sum_weight_gradients<T>, team.grid_for(bags.rules.id_count), team, bags,
              rows_of(args.table), grad_output, strand_of(args.grad_weights.view()),
              args.grad_weights.accumulates());
}

}  // namespace detail::on_gpu

/// Queues the sum or mean of each bag's rows. The offsets must rise from 0 to the number of ids.
///
/// All tensors must lie on the context's device until the work has run. A missing tensor or a wrong
/// shape is a `ShapeError`, and nothing is queued. `synchronize()` throws an `IndexError` for a bad
/// id, offset or feature.
template <RealElement T = float, detail::SameOrSumOf<T> U = T>
void embedding_bag_forward(Cuda& gpu, const EmbeddingBagForwardArgs<T, Device, U>& args) {
  using namespace detail::on_gpu;
  const detail::BagRules rules = detail::check(args, gpu.options().strict);
  Call call(gpu, "embedding_bag_forward");
  pool_bags(call, checked_bags(call, args, rules), RealTable<Stored<T>>{rows_of(args.table)},
            strand_of(args.weights), rows_of(args.output));
}

/// Queues the gradients that are asked for: that of the whole table, and that of the weights.
///
/// All tensors must lie on the context's device until the work has run. A missing tensor or a wrong
/// shape is a `ShapeError`, and nothing is queued. `synchronize()` throws an `IndexError` for a bad
/// id, offset or feature.
template <RealElement T = float>
void embedding_bag_backward(Cuda& gpu, const EmbeddingBagBackwardArgs<T, Device>& args) {
  using namespace detail::on_gpu;
  const detail::BagRules rules = detail::check(args, gpu.options().strict);
  Call call(gpu, "embedding_bag_backward");
  const Bags bags = checked_bags(call, args, rules);
  write_weight_gradients<Stored<T>>(call, bags, args);
  if (!args.grad_table.present()) return;
  sum_bag_gradient(call, bags, args, DenseGradient<T>(args.grad_table));
}

/// Queues the gradient of the touched rows alone. Their number stays on the device, in `count`.
///
/// All tensors must lie on the context's device until the work has run. A missing tensor or a wrong
/// shape is a `ShapeError`, and nothing is queued. `synchronize()` throws an `IndexError` for a bad
/// id, offset or feature.
template <RealElement T = float>
void embedding_bag_backward_sparse(Cuda& gpu,
                                   const EmbeddingBagBackwardSparseArgs<T, Device>& args) {
  using namespace detail::on_gpu;
  const detail::BagRules rules = detail::check(args, gpu.options().strict);
  Call call(gpu, "embedding_bag_backward_sparse");
  const SparseGradient<T> gradient(call.op(), args);
  const Bags bags = checked_bags(call, args, rules);
  write_weight_gradients<Stored<T>>(call, bags, args);
  sum_bag_gradient(call, bags, args, gradient);
}

}  // namespace rankops
