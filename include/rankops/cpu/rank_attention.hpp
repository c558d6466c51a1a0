// rank_attention on the CPU: one matrix product for each weight block, on rows read in place.
#pragma once

#include "rankops/cpu/detail/products/pair_products.hpp"

namespace rankops {

namespace detail {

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
      offsets.for_peers({at, lesser(at + 1, offsets.sizes.rows)},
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

/// output[i] = activation(Σ input[j] · B(r, f)), over the peers of row i that count. A row's bits
/// depend on no rows but its peers. Outputs must not overlap other tensors.
///
/// Throws a `ShapeError` for a missing tensor or a wrong shape, and an `IndexError` for a position
/// past R or a peer's row outside [0, N). It has then written nothing.
template <RealElement T = float, detail::SameOrSumOf<T> U = T>
void rank_attention_forward(Cpu& cpu, const RankAttentionForwardArgs<T, Host, U>& args) {
  using namespace detail;
  using Sum = SumType<T>;
  const RankAttentionSizes sizes = check(args);
  Workspace work(cpu);
  const RankOffsets offsets = read_rank_offsets(work, args.rank_offset, sizes);
  const RankPairs pairs = group_pairs(work, "rank_attention_forward", args.rank_offset, offsets,
                                      sizes, AddedTo::own_row);
  const auto input = picked_rows(work, args.input, pairs.peer);
  const auto blocks = read_weights(work, args.rank_param, sizes.inputs);
  const Crew crew = crew_for_pairs(work, sizes);
  const PairOutput<U> output(work, args.output, pairs, sizes, crew.size, sizes.outputs,
                             ending_of(args));
  const WorkerBuffers<Sum> packs(work, crew.size, pack_size<Sum>(sizes.inputs, sizes.outputs));

  multiply_pairs<Stored<T>>(work, pairs,
                            {.rows = sizes.rows,
                             .source_columns = sizes.inputs,
                             .target_columns = sizes.outputs,
                             .source = {input},
                             .to = pairs.own,
                             .blocks = blocks,
                             .usual_pairs = nominal_rows,
                             .cold = is_cold(args.input, args.rank_param, args.output)},
                            output, crew, packs);
  write_input_help(work, offsets, args.input, args.input_help);
  write_ins_rank(offsets, args.ins_rank);
}

/// Over the peers that count: grad_input[j] += grad_output[i] · B(r, f)ᵀ, and
/// grad B(r, f) += input[j]ᵀ · grad_output[i]. An activation first multiplies grad_output by
/// its derivative. Gradients must not overlap other tensors.
///
/// Throws what the forward pass throws, and a `ShapeError` if the activation lacks the
/// tensor that it needs: `output` for relu and sigmoid, and `pre_activation` for gelu and silu.
template <RealElement T = float>
void rank_attention_backward(Cpu& cpu, const RankAttentionBackwardArgs<T, Host>& args) {
  using namespace detail;
  using Sum = SumType<T>;
  const RankAttentionSizes sizes = check(args);
  Workspace work(cpu);
  const RankPairs pairs =
      group_pairs(work, "rank_attention_backward", args.rank_offset,
                  read_rank_offsets(work, args.rank_offset, sizes), sizes, AddedTo::peer_row);
  const auto input = picked_rows(work, args.input, pairs.peer);
  const auto turned_blocks = read_weights(work, args.rank_param, sizes.inputs).transposed();
  const Crew crew = crew_for_pairs(work, sizes);
  const SumGradients<Stored<T>> grad_sums(work, args.activation, crew.size,
                                          lesser(sizes.rows * sizes.max_rank, gemm_depth),
                                          sizes.outputs);
  const PairRows<Stored<T>> grad_output{picked_rows(work, args.grad_output, pairs.own),
                                        picked_rows(work, kept_tensor(args), pairs.own),
                                        &grad_sums};
  const PairOutput<T> grad_input(work, args.grad_input, pairs, sizes, crew.size, sizes.inputs);
  const ProductOutput<T> grad_param(work, args.grad_rank_param, crew.size,
                                    lesser(sizes.inputs, gemm_width<Sum>) * sizes.outputs, {},
                                    sizes.inputs);
  const Index most_pairs = grad_param.present() ? sizes.rows * sizes.max_rank : 0;
  const WorkerBuffers<Sum> packs(
      work, crew.size,
      greater(pack_size<Sum>(sizes.outputs, sizes.inputs),
              pack_size<Sum>(lesser(most_pairs, gemm_depth),
                             sizes.outputs == 1 ? sizes.inputs + 1 : sizes.outputs)));
  SplitSums<Sum> sums(work, most_pairs, most_pairs, sizes.inputs, sizes.inputs * sizes.outputs);

  const bool cold = is_cold(args.input, args.rank_param, args.grad_output);
  multiply_pairs<Stored<T>>(work, pairs,
                            {.rows = sizes.rows,
                             .source_columns = sizes.outputs,
                             .target_columns = sizes.inputs,
                             .source = grad_output,
                             .to = pairs.peer,
                             .blocks = turned_blocks,
                             .usual_pairs = pairs.count() / greater(pairs.blocks, 1),
                             .cold = cold},
                            grad_input, crew, packs);
  if (grad_param.present()) {
    sum_block_gradients(pairs, sizes, input, grad_output, grad_param, sums, crew, packs, cold);
  }
}

}  // namespace rankops
