// rank_attention on the CPU: one matrix product for each weight block, on rows read in place.
#pragma once

#include "rankops/cpu/detail/products/group_sums.hpp"
#include "rankops/cpu/detail/products/products.hpp"
#include "rankops/cpu/detail/products/rank_pairs.hpp"

namespace rankops {

namespace detail::inline RANKOPS_ISA {

/// target[to[p]] += source[from[p]] · (the block of p), for all pairs p.
template <class S>
struct PairProducts {
  Index rows = 0;
  Index source_columns = 0;
  Index target_columns = 0;
  AdjacentRows<const S> source{};  // indexed by pair
  const Index* to = nullptr;       // ordered by chunk within a block
  Matrices<const S> blocks{};
  bool as_dots = false;
};

/// Sized for the most pairs that there can be, so that scratch does not depend on the values.
inline Team team_for_pairs(const Workspace& work, const RankAttentionSizes& sizes) {
  return work.team_for(
      cycles_to_multiply(sizes.rows * sizes.max_rank / 2, sizes.inputs, sizes.outputs));
}

/// So many pairs pay for fetching and packing their block.
inline constexpr Index pairs_for_reuse = 192;

/// The target of some `PairProducts`. If it is staged, a band of its rows has to fit a buffer.
template <class T>
struct PairOutput {
  PairOutput(Workspace& work, const Grad<T>& target, const RankPairs& pairs,
             const RankAttentionSizes& sizes, int workers, Index columns)
      : most_chunks(ProductOutput<T>::is_staged(target.view())
                        ? 2 * pairs_for_reuse * sizes.max_rank / pairs.chunk_rows + 1
                        : pairs.chunks),
        output(work, target, workers,
               lesser(most_chunks * pairs.chunk_rows, sizes.rows) *
                   lesser(columns, gemm_width<SumType<T>>)),
        rows_in_band(work.take<Index>(output.staged() ? sizes.rows * sizes.max_rank : 0)) {}

  Index most_chunks;
  ProductOutput<T> output;
  Index* rows_in_band;  // for each pair
};

/// Each task owns some rows and columns of the target, and takes the blocks in order.
template <class T>
void multiply_pairs(Workspace& work, const RankPairs& pairs, const PairProducts<Stored<T>>& job,
                    const PairOutput<T>& target, Team team,
                    const WorkerBuffers<SumType<T>>& packs) {
  using Sum = SumType<T>;
  const ProductOutput<T>& output = target.output;
  if (!output.present()) return;
  const Index strips = ceil_div(job.target_columns, gemm_width<Sum>);
  // As many rows as stay in the second cache, or more if it takes more to pay for fetching a block.
  const Index row_bytes = (job.source_columns + job.target_columns) * bytes_of<Sum>;
  const Index for_cache = ceil_div(job.rows * row_bytes, Index{256} << 10U);
  const Index for_reuse = pairs.count() / (greater(pairs.blocks, 1) * pairs_for_reuse);
  const Index wanted =
      round_up(greater(1, lesser(for_cache, for_reuse)), ceil_div(team.size, strips));
  const Index band_chunks = lesser(ceil_div(pairs.chunks, wanted), target.most_chunks);
  const Index bands = ceil_div(pairs.chunks, band_chunks);
  if (output.staged()) {
    const Index band = band_chunks * pairs.chunk_rows;
    for (Index at = 0; at < pairs.count(); ++at) target.rows_in_band[at] = job.to[at] % band;
  }

  work.for_each(bands * strips, team, [&](Index task, int worker) {
    const Index band = task / strips;
    const Part part{0, nth_range(band, band_chunks * pairs.chunk_rows, job.rows),
                    nth_range(task % strips, gemm_width<Sum>, job.target_columns)};
    if (part.rows.size() == 0) return;
    AdjacentRows<Sum> sums = output.sums(part, worker);
    if (!output.accumulates()) {
      zero_matrix<Sum>({sums.data, sums.stride}, part.rows.size(), part.columns.size());
    }
    if (!output.staged()) sums = sums.from(-part.rows.begin, 0);
    sums.index = output.staged() ? target.rows_in_band : job.to;
    for (Index block = 0; block < pairs.blocks; ++block) {
      const Range own = pairs.of(block, nth_range(band, band_chunks, pairs.chunks));
      if (own.size() == 0) continue;
      run_kernel(Multiply<Stored<T>>{.m = own.size(),
                                     .n = part.columns.size(),
                                     .k = job.source_columns,
                                     .a = job.source.from(own.begin, 0),
                                     .b = job.blocks[block].from(0, part.columns.begin),
                                     .c = sums.from(own.begin, 0),
                                     .accumulate = true,
                                     .pack = packs[worker],
                                     .as_dots = job.as_dots});
    }
    output.commit(part, worker);
  });
}

/// Each block gets the sum of input[peer]ᵀ · grad_output[own] over its pairs, which index both.
template <class T>
void sum_block_gradients(const RankPairs& pairs, const RankAttentionSizes& sizes,
                         AdjacentRows<const Stored<T>> input,
                         AdjacentRows<const Stored<T>> grad_output,
                         const ProductOutput<T>& grad_param, GroupSums<SumType<T>>& sums, Team team,
                         const WorkerBuffers<SumType<T>>& packs) {
  using Sum = SumType<T>;
  const Index outputs = sizes.outputs;
  const auto sum = [&](const SumPiece<Sum>& piece, int worker) {
    const auto& [block, terms, rows, partial] = piece;
    const bool whole = partial == nullptr;
    const Part part{block, rows, {0, outputs}};
    if (terms.size() == 0 && grad_param.accumulates()) return;
    run_kernel(
        OuterSum<Stored<T>>{.m = rows.size(),
                            .n = outputs,
                            .k = terms.size(),
                            .a = input.from(terms.begin, rows.begin),
                            .b = grad_output.from(terms.begin, 0),
                            .c = whole ? grad_param.sums(part, worker)
                                       : AdjacentRows<Sum>{partial + rows.begin * outputs, outputs},
                            .accumulate = whole && grad_param.accumulates(),
                            .pack = packs[worker]});
    if (whole) grad_param.commit(part, worker);
  };
  sums.run(
      pairs.blocks, team, [&](Index block) { return pairs.starts[block * pairs.chunks]; }, sum,
      [&](Index block, const Sum* total) {
        grad_param.write({block, {0, sizes.inputs}, {0, outputs}}, {total, outputs});
      });
}

/// The rows of an input, picked by an index.
template <class T>
AdjacentRows<const Stored<T>> picked_rows(Workspace& work, const View<const T>& view,
                                          const Index* index) {
  const Matrix<const Stored<T>> rows = read_rows(work, view).first;
  return {rows.data, rows.row_stride, index};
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

/// output[i] = Σ input[j] · B(r, f) over the slots of row i that count. A row's bits depend on no
/// rows but its peers.
template <RealElement T = float>
void rank_attention_forward(Cpu& cpu, const RankAttentionForwardArgs<T, Host>& args) {
  using namespace detail;
  using Sum = SumType<T>;
  const RankAttentionSizes sizes = check(args);
  Workspace work(cpu);
  const RankOffsets offsets = read_rank_offsets(work, args.rank_offset, sizes);
  const RankPairs pairs = group_pairs(work, "rank_attention_forward", args.rank_offset, offsets,
                                      sizes, Destination::own_row);
  const auto input = picked_rows(work, args.input, pairs.peer);
  const auto blocks = read_weights(work, args.rank_param, sizes.inputs);
  const Team team = team_for_pairs(work, sizes);
  const PairOutput<T> output(work, args.output, pairs, sizes, team.size, sizes.outputs);
  const WorkerBuffers<Sum> packs(work, team.size, pack_size<Sum>(sizes.inputs, sizes.outputs));

  multiply_pairs(work, pairs,
                 {.rows = sizes.rows,
                  .source_columns = sizes.inputs,
                  .target_columns = sizes.outputs,
                  .source = input,
                  .to = pairs.own,
                  .blocks = blocks,
                  .as_dots = suits_dots(blocks.first, nominal_rows, sizes.inputs, sizes.outputs)},
                 output, team, packs);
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
  const auto input = picked_rows(work, args.input, pairs.peer);
  const auto grad_output = picked_rows(work, args.grad_output, pairs.own);
  const auto turned_blocks = read_weights(work, args.rank_param, sizes.inputs).transposed();
  const Team team = team_for_pairs(work, sizes);
  const PairOutput<T> grad_input(work, args.grad_input, pairs, sizes, team.size, sizes.inputs);
  const ProductOutput<T> grad_param(work, args.grad_rank_param, team.size,
                                    lesser(sizes.inputs, gemm_width<Sum>) * sizes.outputs,
                                    sizes.inputs);
  const Index slots = grad_param.present() ? sizes.rows * sizes.max_rank : 0;
  const WorkerBuffers<Sum> packs(work, team.size,
                                 greater(pack_size<Sum>(sizes.outputs, sizes.inputs),
                                         pack_size<Sum>(lesser(slots, gemm_depth), sizes.outputs)));
  GroupSums<Sum> sums(work, slots, slots, sizes.inputs, sizes.inputs * sizes.outputs);

  const Index pairs_per_block = pairs.count() / greater(pairs.blocks, 1);
  multiply_pairs(
      work, pairs,
      {.rows = sizes.rows,
       .source_columns = sizes.outputs,
       .target_columns = sizes.inputs,
       .source = grad_output,
       .to = pairs.peer,
       .blocks = turned_blocks,
       .as_dots = suits_dots(turned_blocks.first, pairs_per_block, sizes.outputs, sizes.inputs)},
      grad_input, team, packs);
  if (grad_param.present()) {
    sum_block_gradients(pairs, sizes, input, grad_output, grad_param, sums, team, packs);
  }
}

}  // namespace
}  // namespace rankops
