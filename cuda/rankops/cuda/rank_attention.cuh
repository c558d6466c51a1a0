// rank_attention on CUDA.
//
// A pair is a row and its k-th peer, numbered row · R + k. Pairs are sorted by weight block, so
// each block is one matrix product whose rows are read in place. A pair's product goes to a scratch
// row of its own, and those are then summed in a fixed order.
#pragma once

#include "rankops/cuda/detail/products/activation.cuh"
#include "rankops/cuda/detail/products/gemm.cuh"
#include "rankops/cuda/detail/tables/gradient_sinks.cuh"
#include "rankops/cuda/detail/tables/lookup.cuh"
#include "rankops/ops/rank_attention.hpp"

namespace rankops {
namespace detail::on_gpu {

struct BadRankOffset {
  Cell at;
  IndexValue value;
  RankAttentionSizes sizes;

  [[noreturn]] void refuse(const char* op) const {
    refuse_rank_offset(op, at.row, at.column, value, sizes);
  }
};

struct Pair {
  Index block = -1;  // both are −1 for a peer that does not count
  Index peer = -1;
};

struct RankOffsets {
  Indices values;
  Index columns;
  RankAttentionSizes sizes;
  FaultSink<BadRankOffset> faults;

  /// Reports a bad peer, which then does not count.
  __device__ Pair operator()(Index row, Index k) const {
    Pair pair;
    const Index bad_column = decode_peers(
        sizes, k, lesser(k + 1, sizes.max_rank),
        [&](Index column) { return values[row * columns + column]; },
        [&](Index /*k*/, Index block, Index peer) { pair = {block, peer}; });
    if (bad_column >= 0) {
      const Index position = row * columns + bad_column;
      faults.report(position, {{row, bad_column}, values.exact(position), sizes});
    }
    return pair;
  }
};

/// With R = 0 there are no pairs, but each row's own position is still checked.
template <std::same_as<RankOffsets> Offsets>
__global__ void list_pairs(Offsets offsets, Index* blocks, Index* peers) {
  const Index max_rank = offsets.sizes.max_rank;
  for (const auto [row, k] : ThreadCells(offsets.sizes.rows, greater(max_rank, 1))) {
    const Pair pair = offsets(row, k);
    if (max_rank == 0) continue;
    blocks[row * max_rank + k] = pair.block;
    peers[row * max_rank + k] = pair.peer;
  }
}

/// The pairs that count, in the order of their blocks.
struct PairsByBlock {
  Index* numbers;
  Index* own_rows;
  Index* peer_rows;
  Index* block_starts;
};

template <std::same_as<RowGroups> Groups>
__global__ void order_pairs(Groups by_block, Listed peers, Index max_rank, PairsByBlock pairs) {
  for (const Index at : thread_items(by_block.count)) {
    const Index number = by_block.terms(at);
    pairs.numbers[at] = number;
    pairs.own_rows[at] = number / max_rank;
    pairs.peer_rows[at] = peers(number);
  }
  for (const Index block : thread_items(by_block.limit + 1)) {
    const auto is_earlier = [&](Index at) { return by_block.rows(at) < block; };
    pairs.block_starts[block] = partition_point(by_block.count, is_earlier);
  }
}

/// The checked and sorted pairs of one call, and the products over them.
template <class T>
class PairPlan {
 public:
  using Sum = SumType<T>;

  PairPlan(Call& call, const IndexView<Device>& rank_offset, const RankAttentionSizes& sizes)
      : call_(call), sizes_(sizes) {
    const Index count = sizes.rows * sizes.max_rank;
    const Index block_count = sizes.max_rank * sizes.max_rank;
    const auto list = [&] { return call.scratch<Index>(count); };
    Index* const blocks = list();
    Index* const peers = list();
    const RankOffsets offsets{Indices(rank_offset), rank_offset.shape()[1], sizes,
                              call.fault_sink<BadRankOffset>()};
    call.launch(list_pairs<RankOffsets>, threads_for(greater(count, sizes.rows)), offsets, blocks,
                peers);
    peers_ = {peers, count};
    pairs_ = {list(), list(), list(), call.scratch<Index>(block_count + 1)};
    pieces_ = Pieces{.groups = block_count, .extent = count, .starts = pairs_.block_starts};
    call.launch(order_pairs<RowGroups>, threads_for(greater(count, block_count + 1)),
                group_rows(call, Listed{blocks, count}, count, block_count), peers_, sizes.max_rank,
                pairs_);
  }

  /// Each pair's peer, or −1.
  const Listed& peers() const { return peers_; }

  /// input[j] · B for each pair that counts.
  Rows<const Sum> forward_products(const Lines<const T>& input, const Lines<const T>& blocks) {
    return products({through(input, pairs_.peer_rows), false}, {blocks, true}, sizes_.inputs,
                    sizes_.outputs);
  }

  /// grad_output[i] · Bᵀ for each pair that counts.
  Rows<const Sum> backward_products(const Lines<const T>& grad_output,
                                    const Lines<const T>& blocks) {
    return products({through(grad_output, pairs_.own_rows), false}, {blocks, false}, sizes_.outputs,
                    sizes_.inputs);
  }

  /// Σ input[j]ᵀ · grad_output[i] over each block's pairs.
  void sum_block_gradients(const Lines<const T>& input, const Lines<const T>& grad_output,
                           const Result<T>& grad_blocks) {
    multiply<T>(call_, {.a = {through(input, pairs_.peer_rows), true},
                        .b = {through(grad_output, pairs_.own_rows), true},
                        .c = grad_blocks,
                        .pieces = pieces_,
                        .cuts_depth = true,
                        .uncut = sizes_.inputs,
                        .columns = sizes_.outputs});
  }

 private:
  static Lines<const T> through(Lines<const T> lines, const Index* map) {
    lines.map = map;
    return lines;
  }

  Rows<const Sum> products(const Factor<T>& a, const Factor<T>& b, Index depth, Index width) {
    const Rows<Sum> rows = scratch_rows<Sum>(call_, peers_.count, width);
    const Lines<Sum> by_number{.data = rows.data, .line_stride = width, .map = pairs_.numbers};
    multiply<T>(call_, {.a = a,
                        .b = b,
                        .c = Result<T>::of_sums(by_number),
                        .pieces = pieces_,
                        .uncut = depth,
                        .columns = width});
    return rows.read_only();
  }

  Call& call_;
  RankAttentionSizes sizes_;
  Listed peers_{};
  PairsByBlock pairs_{};
  Pieces pieces_;
};

/// A view of two axes, as one matrix for each `block_rows` rows. With 0, all groups share it.
template <class T>
Lines<Stored<T>> row_blocks(const DeviceView<T>& view, Index block_rows = 0) {
  return {stored(view.data()), block_rows * view.stride(0), view.stride(0), view.stride(1)};
}

template <class T, Form F, class Sums = Pack<SumType<T>, F::lanes>>
__global__ void sum_peers(RowsIn<const SumType<T>, F> products, Listed peers, Index max_rank,
                          RowsIn<T, F> output, Activation activation, RowsIn<T, F> pre_activation,
                          bool keeps_sums) {
  for (const Cell cell : ThreadCells(output.count, output.width)) {
    Sums sum{};
    for (Index pair = cell.row * max_rank; pair < (cell.row + 1) * max_rank; ++pair) {
      if (peers(pair) >= 0) sum += Sums(products(pair, cell.column));
    }
    if (keeps_sums) deliver(pre_activation[cell], sum, false);
    deliver(output[cell], activated(sum, activation), false);
  }
}

template <class T>
__global__ void write_ins_rank(Indices rank_offset, Index rows, Index columns, Rows<T> ins_rank) {
  for (const Index row : thread_items(ins_rank.count)) {
    const Index position = row < rows ? rank_offset[row * columns] : -1;
    deliver(ins_rank(row, 0), static_cast<SumType<T>>(position), false);
  }
}

}  // namespace detail::on_gpu

/// Queues, for each row, the activation of the sum of its peers' rows times their weight blocks. It
/// needs scratch for N · R rows of width O.
///
/// All tensors must lie on the context's device until the work has run. A missing tensor or a wrong
/// shape is a `ShapeError`, and nothing is queued. `synchronize()` throws an `IndexError` for a
/// position past R, or a peer's row outside [0, N).
template <RealElement T = float>
void rank_attention_forward(Cuda& gpu, const RankAttentionForwardArgs<T, Device>& args) {
  using namespace detail::on_gpu;
  const detail::RankAttentionSizes sizes = detail::check(args);
  Call call(gpu, "rank_attention_forward");
  PairPlan<Stored<T>> plan(call, args.rank_offset, sizes);
  const auto products =
      plan.forward_products(row_blocks(args.input), row_blocks(args.rank_param, sizes.inputs));
  const auto output = rows_of(args.output);
  const bool keeps_sums = args.pre_activation.present();
  const auto pre_activation = keeps_sums ? rows_of(args.pre_activation) : output;
  with_best_form<vector_lanes<T>>(
      [&]<Form F>(F form) {
        call.launch(sum_peers<Stored<T>, F>, threads_for(output.size() / F::lanes),
                    products.in(form), plan.peers(), sizes.max_rank, output.in(form),
                    args.activation, pre_activation.in(form), keeps_sums);
      },
      products, output, pre_activation);
  if (args.input_help.size() > 0) {
    gather_rows(call, rows_of(args.input), rows_of(args.input_help).split(sizes.max_rank),
                plan.peers());
  }
  call.launch(write_ins_rank<Stored<T>>, threads_for(args.ins_rank.size()),
              Indices(args.rank_offset), sizes.rows, args.rank_offset.shape()[1],
              rows_of(args.ins_rank));
}

/// Queues the gradients that are asked for. For grad_input it needs scratch for N · R rows of width
/// D. relu and sigmoid need the forward pass's `output`, and gelu and silu its `pre_activation`.
///
/// All tensors must lie on the context's device until the work has run. A missing tensor or a wrong
/// shape is a `ShapeError`, and nothing is queued. `synchronize()` throws an `IndexError` for a
/// position past R, or a peer's row outside [0, N).
template <RealElement T = float>
void rank_attention_backward(Cuda& gpu, const RankAttentionBackwardArgs<T, Device>& args) {
  using namespace detail::on_gpu;
  const detail::RankAttentionSizes sizes = detail::check(args);
  Call call(gpu, "rank_attention_backward");
  PairPlan<Stored<T>> plan(call, args.rank_offset, sizes);
  const auto grad_output = row_blocks(gradient_of_sums<T>(call, args));
  if (const auto& grad = args.grad_rank_param; grad.present()) {
    plan.sum_block_gradients(row_blocks(args.input), grad_output,
                             {row_blocks(grad.view(), sizes.inputs), grad.accumulates()});
  }
  if (args.grad_input.present()) {
    const Terms<SumType<T>> products{
        plan.backward_products(grad_output, row_blocks(args.rank_param, sizes.inputs))};
    sum_groups(call, group_rows(call, plan.peers(), plan.peers().count, sizes.rows), products,
               DenseGradient<T>(args.grad_input));
  }
}

}  // namespace rankops
