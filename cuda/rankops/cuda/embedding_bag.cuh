// embedding_bag on CUDA. Rows are pooled in registers, so no [ids, D] intermediate exists.
#pragma once

#include "rankops/cuda/detail/tables/ids.cuh"
#include "rankops/cuda/detail/tables/run_sums.cuh"
#include "rankops/ops/embedding_bag.hpp"

namespace rankops {
namespace detail::on_gpu::inline RANKOPS_ISA {

struct BadBagOffset {
  Index at;
  Index previous;
  IndexValue offset;
  Index ids;

  [[noreturn]] void refuse(const char* op) const {
    refuse_bag_offset(op, at, previous, offset, ids);
  }
};

struct BagOffsetCheck {
  Indices offsets;
  Index ids;
  FaultSink<BadBagOffset> faults;

  Index size() const { return offsets.size(); }

  __device__ void operator()(Index at) const {
    const Index previous = at > 0 ? offsets[at - 1] : 0;
    if (offsets[at] >= previous && is_below(offsets[at], ids + 1)) return;
    faults.report(at, {at, previous, offsets.exact(at), ids});
  }
};

template <class T>
struct Bags {
  Ids ids;
  Indices offsets;
  Rows<const T> weights;  // one row, or none
  bool mean;

  /// Within [0, ids], whatever the offset is.
  __device__ Index start(Index bag) const { return lesser(greater(offsets[bag], 0), ids.size()); }

  /// What a bag's sum is divided by.
  __device__ SumType<T> divisor(Index bag) const {
    return static_cast<SumType<T>>(mean ? greater(start(bag + 1) - start(bag), 1) : 1);
  }

  __device__ SumType<T> weight(Index position) const {
    return weights.count > 0 ? widen(weights(0, position)) : 1;
  }
};

/// Checks the offsets. A bad id is reported before a bad offset, whichever kernel meets it.
template <class T, class Args>
Bags<T> bags_of(Call& call, const Args& args, const IdRules& rules) {
  const Bags<T> bags{Ids(call, args.ids, rules), Indices(args.offsets), rows_of(args.weights),
                     args.pooling == Pooling::mean};
  check_all(call, BagOffsetCheck{bags.offsets, bags.ids.size(), call.fault_sink<BadBagOffset>()});
  return bags;
}

template <class T, int N>
__global__ void __launch_bounds__(block_threads)
    pool_bags(Bags<T> bags, Rows<const Pack<T, N>> table, Rows<Pack<T, N>> output) {
  for (const Cell cell : ThreadCells(output.count, output.width)) {
    const Index end = bags.start(cell.row + 1);
    Pack<SumType<T>, N> sum{};
#pragma unroll 1
    for (Index at = bags.start(cell.row); at < end; at += loads_in_flight) {
      Index rows[loads_in_flight];
      SumType<T> weights[loads_in_flight] = {};
      Pack<T, N> values[loads_in_flight] = {};
#pragma unroll
      for (int k = 0; k < loads_in_flight; ++k) rows[k] = at + k < end ? bags.ids.row(at + k) : -1;
#pragma unroll
      for (int k = 0; k < loads_in_flight; ++k) {
        if (rows[k] < 0) continue;
        values[k] = table(rows[k], cell.column);
        weights[k] = bags.weight(at + k);
      }
#pragma unroll
      for (int k = 0; k < loads_in_flight; ++k) sum.add_scaled(weights[k], widen(values[k]));
    }
    if (bags.mean) {
      const SumType<T> divisor = bags.divisor(cell.row);
      for (int lane = 0; lane < N; ++lane) sum[lane] /= divisor;
    }
    deliver(output[cell], sum, false);
  }
}

/// For each id: its row, or −1 if it has no gradient; its bag; and its share of the bag's gradient.
template <class T>
struct Members {
  Index* rows;
  Index* bags;
  SumType<T>* scales;
};

template <class T>
__global__ void list_members(Bags<T> bags, Members<T> members) {
  for (const Index position : thread_items(bags.ids.size())) {
    const Index row = bags.ids(position);
    const auto has_begun = [&](Index bag) { return bags.start(bag) <= position; };
    const Index bag = partition_point(bags.offsets.size(), has_begun) - 1;
    const bool in_a_bag = is_below(bag, bags.offsets.size() - 1);
    members.rows[position] = in_a_bag ? row : -1;
    members.bags[position] = bag;
    members.scales[position] = in_a_bag ? bags.weight(position) / bags.divisor(bag) : 0;
  }
}

template <class T>
__global__ void sum_weight_gradients(Team team, Bags<T> bags, Members<T> members,
                                     Rows<const T> table, Rows<const T> grad_output,
                                     Rows<T> grad_weights, bool adds) {
  for (const Index position : team.rows(grad_weights.width)) {
    const Index row = members.rows[position];
    const Index bag = members.bags[position];
    SumType<T> dot = 0;
    if (row >= 0) {
      for (const Index column : team.columns(table.width)) {
        dot += widen(table(row, column)) * widen(grad_output(bag, column));
      }
      dot = team.sum(dot) / bags.divisor(bag);
    }
    if (team.leads()) deliver(grad_weights(0, position), dot, adds);
  }
}

/// What both backward forms sum into the table's rows.
template <class T>
struct BagGradient {
  Listed rows;
  Index table_rows;
  Terms<T> terms;

  SortedKeys sorted(Call& call) const { return sort_keys(call, rows, rows.count, table_rows); }
};

/// Checks the call, and writes grad_weights if it is asked for.
template <class T, class Args>
BagGradient<T> begin_bag_backward(Call& call, const Args& args) {
  const IdRules rules = check(args);
  const Bags<T> bags = bags_of<T>(call, args, rules);
  const Index count = bags.ids.size();
  const Members<T> members{call.scratch<Index>(count), call.scratch<Index>(count),
                           call.scratch<SumType<T>>(count)};
  call.launch(list_members<T>, threads_for(count), bags, members);
  const Rows<const T> grad_output = rows_of(args.grad_output);
  if (args.grad_weights.present()) {
    const Team team(grad_output.width);
    call.launch(sum_weight_gradients<T>, team.grid_for(count), team, bags, members,
                rows_of(args.table), grad_output, rows_of(args.grad_weights.view()),
                args.grad_weights.accumulates());
  }
  const bool scaled = bags.mean || args.weights.present();
  return {.rows = {members.rows, count},
          .table_rows = rules.rows,
          .terms = {grad_output, members.bags, scaled ? members.scales : nullptr}};
}

}  // namespace detail::on_gpu::inline RANKOPS_ISA

inline namespace RANKOPS_ISA {

template <RealElement T = float>
void embedding_bag_forward(Cuda& gpu, const EmbeddingBagForwardArgs<T, Device>& args) {
  using namespace detail::on_gpu;
  Call call(gpu, "embedding_bag_forward");
  const auto bags = bags_of<Stored<T>>(call, args, detail::check(args));
  if (bags.ids.rules().vocab_size != dynamic) check_all(call, bags.ids);
  const auto table = rows_of(args.table);
  const auto output = rows_of(args.output);
  with_widest_packs<T>(
      [&](auto lanes) {
        call.launch(pool_bags<Stored<T>, lanes.value>, threads_for(output.size() / lanes.value),
                    bags, table.template in_packs<lanes.value>(),
                    output.template in_packs<lanes.value>());
      },
      table, output);
}

template <RealElement T = float>
void embedding_bag_backward(Cuda& gpu, const EmbeddingBagBackwardArgs<T, Device>& args) {
  using namespace detail::on_gpu;
  Call call(gpu, "embedding_bag_backward");
  const auto gradient = begin_bag_backward<Stored<T>>(call, args);
  if (!args.grad_table.present()) return;
  sum_into_gradient(call, gradient.sorted(call), gradient.terms, args.grad_table);
}

/// The number of touched rows stays on the device, in `count`.
template <RealElement T = float>
void embedding_bag_backward_sparse(Cuda& gpu,
                                   const EmbeddingBagBackwardSparseArgs<T, Device>& args) {
  using namespace detail::on_gpu;
  Call call(gpu, "embedding_bag_backward_sparse");
  const auto gradient = begin_bag_backward<Stored<T>>(call, args);
  sum_into_sparse_gradient(call, gradient.sorted(call), gradient.terms, args);
}

}  // namespace RANKOPS_ISA
}  // namespace rankops
