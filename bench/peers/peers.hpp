// Each peer's best way to do a row's job. A peer that the build lacks has an empty `run`.
#pragma once

#include "problems.hpp"
#include "race.hpp"

namespace rankops::bench {

namespace pytorch {

void set_threads(int threads);

template <class T>
Contender batch_fc(FcProblem<T>& problem, Pass pass);

/// Pairs grouped by block: gather, mm and index_add_. The grouping is part of the timed job, as it
/// is for rankops, unless `beforehand`.
template <class T>
Contender grouped_attention(AttentionProblem<T>& problem, Pass pass, bool beforehand);

/// PaddlePaddle's algorithm: a copy of the weights for each row, then bmm. It has no grad_input.
template <class T>
Contender expanded_attention(AttentionProblem<T>& problem, Pass pass);

Contender lookup(TableProblem& problem);
Contender add_to_table(TableProblem& problem);
Contender sparse_gradient(TableProblem& problem);
Contender bag(TableProblem& problem);
Contender bag_sparse_gradient(TableProblem& problem);

/// PyTorch pools 4-bit rows on one thread, so this gives each thread a call for its share of bags.
Contender quantized_bag(TableProblem& problem, const Buffer<std::uint8_t>& table, int bits);
Contender packing(const Buffer<float>& table, Index width, Buffer<std::uint8_t>& bytes, int bits);

/// What EmbeddingBag(sparse=True), its backward pass and optim.Adagrad's step run.
Contender bag_step(TableProblem& problem, const Buffer<float>& grad_output,
                   Buffer<float>& accumulator);

}  // namespace pytorch

/// The fastest of several ONNX graphs of the model. It scores the pages in turn from `next_page`
/// on.
Contender onnx_runtime_page(const PageProblem& problem, int threads, Index& next_page,
                            Buffer<float>& scores);

/// `boost::unordered_flat_map`, one key at a time. The numbering gives key_at(id) that id.
using Numbering = std::function<void(const std::uint64_t* keys, Index count, Index* ids)>;
Numbering boost_numbering(Index known, std::uint64_t (*key_at)(Index), int threads);
Contender boost_find(FindProblem& problem);

}  // namespace rankops::bench
