// rank_attention on the CPU: one matrix product for each weight block, on rows read in place.
#pragma once

#include "rankops/cpu/detail/products/products.hpp"
#include "rankops/cpu/detail/products/rank_pairs.hpp"
#include "rankops/cpu/detail/tensors/staging.hpp"

namespace rankops {

namespace detail::inline RANKOPS_ISA {

/// target[to[p]] += source[from[p]] · (the block of p), for all pairs p.
template <class T>
struct PairProducts {
  Index rows = 0;
  Index source_columns = 0;
  Index target_columns = 0;
  AdjacentRows<const T> source{};  // indexed by pair
  AdjacentRows<T> target{};        // indexed by pair, and ordered by chunk within a block
  Matrix<const T> first_block{};
  Index block_stride = 0;
  bool accumulate = false;
};

/// Sized for the most pairs that there can be, so that scratch does not depend on the values.
inline int workers_for_pairs(const Workspace& work, const RankAttentionSizes& sizes) {
  return work.workers_for(
      cycles_to_multiply(sizes.rows * sizes.max_rank / 2, sizes.inputs, sizes.outputs));
}

/// Each task owns some rows and columns of the target, and takes the blocks in order.
template <class T>
void multiply_pairs(Workspace& work, const RankPairs& pairs, const PairProducts<T>& job,
                    int workers, const PackBuffers<T>& packs) {
  if (job.rows == 0 || job.target_columns == 0) return;
  const Index strips = ceil_div(job.target_columns, gemm_width<T>);
  // As many rows as stay in the second cache, or more if it takes more to pay for fetching a block.
  const Index row_bytes = (job.source_columns + job.target_columns) * bytes_of<T>;
  const Index for_cache = ceil_div(job.rows * row_bytes, Index{256} << 10U);
  const Index for_reuse = pairs.count() / (greater(pairs.blocks, 1) * 192);
  const Index wanted =
      round_up(greater(1, lesser(for_cache, for_reuse)), ceil_div(workers, strips));
  const Index band_chunks = ceil_div(pairs.chunks, wanted);
  const Index bands = ceil_div(pairs.chunks, band_chunks);

  work.for_each(bands * strips, workers, [&](Index task, int worker) {
    const Index band = task / strips;
    const Range columns = nth_range(task % strips, gemm_width<T>, job.target_columns);
    if (!job.accumulate) {
      const Range rows = nth_range(band, band_chunks * pairs.chunk_rows, job.rows);
      const Matrix<T> target{job.target.data, job.target.stride};
      zero_matrix(target.from(rows.begin, columns.begin), rows.size(), columns.size());
    }
    for (Index block = 0; block < pairs.blocks; ++block) {
      const Range own = pairs.of(block, nth_range(band, band_chunks, pairs.chunks));
      if (own.size() == 0) continue;
      Matrix<const T> weights = job.first_block.from(0, columns.begin);
      weights.data += block * job.block_stride;
      run_kernel(Multiply<T>{.m = own.size(),
                             .n = columns.size(),
                             .k = job.source_columns,
                             .a = job.source.from(own.begin, 0),
                             .b = weights,
                             .c = job.target.from(own.begin, columns.begin),
                             .accumulate = true,
                             .pack = packs[worker]});
    }
  });
}

/// Each block gets the sum of input[peer]ᵀ · grad_output[own] over its pairs.
template <class T>
void sum_block_gradients(Workspace& work, const RankPairs& pairs, const RankAttentionSizes& sizes,
                         const View<const T>& input, const View<const T>& grad_output,
                         const View<T>& grad_param, bool accumulate, GroupSums<T>& sums,
                         int workers, const PackBuffers<T>& packs) {
  const auto block_rows = [&](Index block) {
    return AdjacentRows<T>{grad_param.data(), grad_param.stride(0)}.from(block * sizes.inputs, 0);
  };
  const auto sum = [&](const SumPiece<T>& piece, int worker) {
    const auto& [block, terms, rows, partial] = piece;
    const AdjacentRows<T> target =
        partial != nullptr ? AdjacentRows<T>{partial, sizes.outputs} : block_rows(block);
    if (terms.size() == 0 && accumulate) return;
    run_kernel(
        OuterSum<T>{.m = rows.size(),
                    .n = sizes.outputs,
                    .k = terms.size(),
                    .a = {input.data() + rows.begin, input.stride(0), pairs.peer + terms.begin},
                    .b = {grad_output.data(), grad_output.stride(0), pairs.own + terms.begin},
                    .c = target.from(rows.begin, 0),
                    .accumulate = accumulate && partial == nullptr,
                    .pack = packs[worker]});
  };
  sums.run(
      pairs.blocks, workers, [&](Index block) { return pairs.starts[block * pairs.chunks]; }, sum,
      [&](Index block, const T* partial) {
        add_partial(work, partial, sizes.inputs, sizes.outputs, block_rows(block));
      });
}

template <class T>
void write_input_help(Workspace& work, const RankOffsets& offsets, const View<const T>& input,
                      const View<T>& input_help) {
  if (input_help.size() == 0) return;
  const Index width = input.shape()[1];
  const Index columns = input_help.shape()[1];
  const auto from = matrix_of(input);
  const auto to = matrix_of(input_help);
  const Index rows = input_help.shape()[0];
  work.for_ranges(rows, cycles_to_move(rows, columns * bytes_of<T>), [&](Range range) {
    for (Index at = range.begin; at < range.end; ++at) {
      zero_matrix(to.from(at, 0), 1, columns);
      offsets.for_slots({at, lesser(at + 1, offsets.sizes.rows)},
                        [&](Index, Index k, Index, Index peer) {
                          copy_matrix(from.from(peer, 0), to.from(at, k * width), 1, width);
                        });
    }
  });
}

template <class T>
void write_ins_rank(const RankOffsets& offsets, const View<T>& ins_rank) {
  if (ins_rank.size() == 0) return;
  const auto to = matrix_of(ins_rank);
  for (Index row = 0; row < ins_rank.shape()[0]; ++row) {
    const Index position = row < offsets.sizes.rows ? offsets.values[row * offsets.columns] : -1;
    Scalar<SumType<T>>::store(to.at(row), static_cast<SumType<T>>(position));
  }
}

}  // namespace detail

inline namespace RANKOPS_ISA {

/// output[i] = Σ input[j] · B(r, f) over the slots of row i that count.
template <RealElement T = float>
void rank_attention_forward(Cpu& cpu, const RankAttentionForwardArgs<T, Host>& args) {
  using namespace detail;
  using Sum = SumType<T>;
  const RankAttentionSizes sizes = check(args);
  Workspace work(cpu);
  const RankOffsets offsets = read_rank_offsets(work, args.rank_offset, sizes);
  const RankPairs pairs = group_pairs(work, "rank_attention_forward", args.rank_offset, offsets,
                                      sizes, Destination::own_row);
  const View<const Sum> input = staged_input<Sum>(work, args.input, Need::unit_stride);
  const View<const Sum> param = staged_input<Sum>(work, args.rank_param, Need::unit_stride);
  const StagedOutput<Sum, T> output(work, args.output, Need::unit_stride);
  const int workers = workers_for_pairs(work, sizes);
  const PackBuffers<Sum> packs(work, workers, pack_size<Sum>(sizes.inputs, sizes.outputs));

  multiply_pairs<Sum>(work, pairs,
                      {.rows = sizes.rows,
                       .source_columns = sizes.inputs,
                       .target_columns = sizes.outputs,
                       .source = {input.data(), input.stride(0), pairs.peer},
                       .target = {output.view().data(), output.view().stride(0), pairs.own},
                       .first_block = {param.data(), param.stride(0)},
                       .block_stride = sizes.inputs * param.stride(0)},
                      workers, packs);
  output.commit();
  write_input_help(work, offsets, args.input, args.input_help);
  write_ins_rank(offsets, args.ins_rank);
}

/// Over the slots that count: grad_input[j] += grad_output[i] · B(r, f)ᵀ, and
/// grad B(r, f) += input[j]ᵀ · grad_output[i].
template <RealElement T = float>
void rank_attention_backward(Cpu& cpu, const RankAttentionBackwardArgs<T, Host>& args) {
  using namespace detail;
  using Sum = SumType<T>;
  const RankAttentionSizes sizes = check(args);
  Workspace work(cpu);
  const RankPairs pairs =
      group_pairs(work, "rank_attention_backward", args.rank_offset,
                  read_rank_offsets(work, args.rank_offset, sizes), sizes, Destination::peer_row);
  const View<const Sum> input = staged_input<Sum>(work, args.input, Need::unit_stride);
  const View<const Sum> param = staged_input<Sum>(work, args.rank_param, Need::unit_stride);
  const View<const Sum> grad_output = staged_input<Sum>(work, args.grad_output, Need::unit_stride);
  const StagedOutput<Sum, T> grad_input(work, args.grad_input, Need::unit_stride, Writer::can_add);
  const StagedOutput<Sum, T> grad_param(work, args.grad_rank_param, Need::unit_stride,
                                        Writer::can_add);
  const Index slots = sizes.rows * sizes.max_rank;
  const int workers = workers_for_pairs(work, sizes);
  const PackBuffers<Sum> packs(
      work, workers,
      greater(pack_size<Sum>(sizes.outputs, sizes.inputs), pack_size<Sum>(slots, sizes.outputs)));
  GroupSums<Sum> sums(work, grad_param.present() ? slots : 0, 0, sizes.inputs,
                      sizes.inputs * sizes.outputs);

  if (grad_input.present()) {
    const View<Sum>& target = grad_input.view();
    multiply_pairs<Sum>(work, pairs,
                        {.rows = sizes.rows,
                         .source_columns = sizes.outputs,
                         .target_columns = sizes.inputs,
                         .source = {grad_output.data(), grad_output.stride(0), pairs.own},
                         .target = {target.data(), target.stride(0), pairs.peer},
                         .first_block = {param.data(), 1, param.stride(0)},
                         .block_stride = sizes.inputs * param.stride(0),
                         .accumulate = grad_input.accumulates()},
                        workers, packs);
  }
  if (grad_param.present()) {
    sum_block_gradients(work, pairs, sizes, input, grad_output, grad_param.view(),
                        grad_param.accumulates(), sums, workers, packs);
  }
  grad_input.commit();
  grad_param.commit();
}

}  // namespace
}  // namespace rankops
