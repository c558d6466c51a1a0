// Cuts the products of rank_attention's pairs into tasks.
#pragma once

#include "rankops/cpu/detail/products/products.hpp"
#include "rankops/cpu/detail/products/rank_pairs.hpp"
#include "rankops/cpu/detail/products/split_sums.hpp"

namespace rankops::detail {

/// A row for each pair.
template <class S>
struct PairRows {
  AdjacentRows<const S> rows{};
  AdjacentRows<const S> kept{};  // for a gradient: what `grad_sums` needs of the forward pass
  const SumGradients<S>* grad_sums = nullptr;

  /// Calls use(some pairs, their rows) for as few runs of `pairs` as can be, and at least once.
  template <std::invocable<Range, AdjacentRows<const S>> Use>
  void in_runs(Range pairs, int worker, const Use& use) const {
    if (grad_sums == nullptr || !grad_sums->are_copies()) {
      return use(pairs, rows.from(pairs.begin, 0));
    }
    do {
      const Range run{pairs.begin, pairs.begin + lesser(pairs.size(), gemm_depth)};
      use(run, grad_sums->of(rows, kept, run, worker));
      pairs.begin = run.end;
    } while (pairs.size() > 0);
  }
};

/// target[to[p]] += source[from[p]] · (the block of p), for all pairs p.
template <class S, class W>
struct PairProducts {
  Index rows = 0;
  Index source_columns = 0;
  Index target_columns = 0;
  PairRows<S> source{};
  const Index* to = nullptr;  // ordered by chunk within a block
  Matrices<const W> blocks{};
  Index usual_pairs = 0;  // of a block; it may choose the order of the sums
  bool cold = false;
};

/// Sized for the most pairs that there can be, so that scratch does not depend on the values.
inline Crew crew_for_pairs(const Workspace& work, const RankAttentionSizes& sizes) {
  return work.crew_for(
      cycles_to_multiply(sizes.rows * sizes.max_rank / 2, sizes.inputs, sizes.outputs));
}

/// The target of some `PairProducts`. If it is staged, a band of its rows has to fit a buffer.
template <class T>
struct PairOutput {
  PairOutput(Workspace& work, const Grad<T>& target, const RankPairs& pairs,
             const RankAttentionSizes& sizes, int workers, Index columns,
             const Ending<Stored<T>>& ending = {})
      : most_chunks(ProductOutput<T>::is_staged(target.view())
                        ? 2 * pairs_for_reuse * sizes.max_rank / pairs.chunk_rows + 1
                        : pairs.chunks),
        output(work, target, workers,
               lesser(most_chunks * pairs.chunk_rows, sizes.rows) *
                   lesser(columns, gemm_width<SumType<T>>),
               ending),
        rows_in_band(work.take<Index>(output.staged() ? sizes.rows * sizes.max_rank : 0)) {}

  Index most_chunks;
  ProductOutput<T> output;
  Index* rows_in_band;  // for each pair
};

/// Each task owns some rows and columns of the target, and takes the blocks in order.
template <class W, class T>
void multiply_pairs(Workspace& work, const RankPairs& pairs, const PairProducts<Stored<T>, W>& job,
                    const PairOutput<T>& target, Crew crew,
                    const WorkerBuffers<SumType<T>>& packs) {
  using Sum = SumType<T>;
  const ProductOutput<T>& output = target.output;
  if (!output.present()) return;
  const Index strips = ceil_div(job.target_columns, gemm_width<Sum>);
  // As many rows as stay in the second cache, or more if it takes more to pay for fetching a block.
  const Index row_bytes = (job.source_columns + job.target_columns) * bytes_of<Sum>;
  const Index for_cache = ceil_div(job.rows * row_bytes, pair_band_bytes);
  const Index for_reuse = pairs.count() / (greater(pairs.blocks, 1) * pairs_for_reuse);
  const Index wanted =
      round_up(greater(1, lesser(for_cache, for_reuse)), ceil_div(crew.size, strips));
  const Index band_chunks = lesser(ceil_div(pairs.chunks, wanted), target.most_chunks);
  const Index bands = ceil_div(pairs.chunks, band_chunks);
  if (output.staged()) {
    const Index band = band_chunks * pairs.chunk_rows;
    for (Index at = 0; at < pairs.count(); ++at) target.rows_in_band[at] = job.to[at] % band;
  }

  work.for_each(bands * strips, crew, [&](Index task, int worker) {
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
      job.source.in_runs(own, worker, [&](Range run, const AdjacentRows<const Stored<T>>& source) {
        run_kernel(Multiply<Stored<T>, W>{.m = run.size(),
                                          .n = part.columns.size(),
                                          .k = job.source_columns,
                                          .a = source,
                                          .b = job.blocks[block].from(0, part.columns.begin),
                                          .c = sums.from(run.begin, 0),
                                          .accumulate = true,
                                          .pack = packs[worker],
                                          .cold = job.cold,
                                          .usual_rows = job.usual_pairs,
                                          .all_columns = job.target_columns});
      });
    }
    output.finish(part, worker);
  });
}

/// Each block gets the sum of input[peer]ᵀ · grad_output[own] over its pairs, which index both.
template <class T>
void sum_block_gradients(const RankPairs& pairs, const RankAttentionSizes& sizes,
                         AdjacentRows<const Stored<T>> input,
                         const PairRows<Stored<T>>& grad_output, const ProductOutput<T>& grad_param,
                         SplitSums<SumType<T>>& sums, Crew crew,
                         const WorkerBuffers<SumType<T>>& packs, bool cold) {
  using Sum = SumType<T>;
  const Index outputs = sizes.outputs;
  const auto sum = [&](const SumPiece<Sum>& piece, int worker) {
    const auto& [block, terms, rows, partial] = piece;
    const bool whole = partial == nullptr;
    const Part part{block, rows, {0, outputs}};
    if (terms.size() == 0 && grad_param.accumulates()) return;
    OuterSum<Stored<T>> job{.m = rows.size(),
                            .n = outputs,
                            .c = whole ? grad_param.sums(part, worker)
                                       : AdjacentRows<Sum>{partial + rows.begin * outputs, outputs},
                            .accumulate = whole && grad_param.accumulates(),
                            .pack = packs[worker],
                            .cold = cold};
    grad_output.in_runs(terms, worker, [&](Range run, const AdjacentRows<const Stored<T>>& grad) {
      job.k = run.size();
      job.a = input.from(run.begin, part.rows.begin);
      job.b = grad;
      job.later_terms = grad.index != nullptr ? pairs.count() - run.end : 0;
      run_kernel(job);
      job.accumulate = true;
    });
    if (whole) grad_param.finish(part, worker);
  };
  sums.run(
      pairs.blocks, crew, [&](Index block) { return pairs.starts[block * pairs.chunks]; }, sum,
      [&](Index block, Sum* total) {
        grad_param.finish({block, {0, sizes.inputs}, {0, outputs}}, {total, outputs});
      });
}

/// The rows of an input, picked by an index.
template <class T>
AdjacentRows<const Stored<T>> picked_rows(Workspace& work, const View<const T>& view,
                                          const Index* index) {
  const Matrix<const Stored<T>> rows = read_rows(work, view).first;
  return {rows.data, rows.row_stride, index};
}

}  // namespace rankops::detail
