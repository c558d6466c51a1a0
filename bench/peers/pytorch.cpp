#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <memory>

#include "peers/peers.hpp"
#include "rankops/core/half.hpp"

namespace rankops::bench::pytorch {
namespace {

using at::Tensor;
using Tensors = std::vector<Tensor>;

template <class T>
Tensor wrap(const Buffer<T>& buffer, at::IntArrayRef shape) {
  using Same = std::conditional_t<std::same_as<T, BFloat16>, at::BFloat16, T>;
  return at::from_blob(const_cast<T*>(buffer.data()), shape, c10::CppTypeToScalarType<Same>::value);
}

/// Without instructions for bf16, PyTorch is many times quicker on copies in float.
template <std::invocable<const Tensors&, Tensors&> Job>
Call in_best_type(const Tensors& inputs, Tensors outputs, const Job& job) {
  const Call direct = [=]() mutable { job(inputs, outputs); };
  if (inputs[0].scalar_type() != at::kBFloat16) return direct;
  const auto in_float = [](Tensors tensors) {
    for (Tensor& tensor : tensors) tensor = tensor.to(at::kFloat);
    return tensors;
  };
  const Call converted = [=, in = in_float(inputs), out = in_float(outputs)]() mutable {
    for (std::size_t at = 0; at < in.size(); ++at) in[at].copy_(inputs[at]);
    job(in, out);
    for (std::size_t at = 0; at < out.size(); ++at) outputs[at].copy_(out[at]);
  };
  return fastest_of({direct, converted});
}

/// rank_offset's peers as [N, R] tensors.
struct Peers {
  Peers(const Tensor& rank_offset, Index max_rank) {
    const Tensor offsets = rank_offset.to(at::kLong);
    const Tensor own = offsets.slice(1, 0, 1);
    const Tensor position = offsets.slice(1, 1, std::nullopt, 2);
    counts = own.gt(0).logical_and(position.gt(0));
    block = (own - 1) * max_rank + position - 1;
    peer = offsets.slice(1, 2, std::nullopt, 2);
  }

  Tensor counts;
  Tensor block;
  Tensor peer;
};

struct Groups {
  Groups(const Tensor& rank_offset, Index max_rank) {
    const Peers peers(rank_offset, max_rank);
    const Tensor kept = peers.counts.flatten().nonzero().squeeze(1);
    const Tensor blocks = peers.block.flatten().index_select(0, kept);
    const Tensor order = kept.index_select(0, blocks.argsort(true, 0, false));
    const Tensor sizes = blocks.bincount({}, max_rank * max_rank);
    const at::IntArrayRef split(sizes.data_ptr<Index>(), sizes.numel());
    own = order.div(max_rank, "floor").split_with_sizes(split);
    peer = peers.peer.flatten().index_select(0, order).split_with_sizes(split);
  }

  std::vector<Tensor> own;
  std::vector<Tensor> peer;
};

template <class T>
struct AttentionTensors {
  AttentionProblem<T>& p;
  Tensor rank_offset = wrap(p.rank_offset, {p.rows, 2 * p.max_rank + 1});
  Tensor input = wrap(p.input, {p.rows, p.inputs});
  Tensor param = wrap(p.param, {p.max_rank * p.max_rank, p.inputs, p.outputs});
  Tensor output = wrap(p.output, {p.rows, p.outputs});
  Tensor grad_input = wrap(p.grad_input, input.sizes());
  Tensor grad_param = wrap(p.grad_param, param.sizes());
};

struct TableTensors {
  TableProblem& p;
  Tensor ids = wrap(p.ids, {p.count});
  Tensor offsets = wrap(p.offsets, {p.bags + 1});
  Tensor table = wrap(p.table, {p.vocab_size, p.width});
  Tensor output = wrap(p.output, {p.count, p.width});
  Tensor pooled = wrap(p.pooled, {p.bags, p.width});

  Tensor next_ids() const {
    return at::from_blob(const_cast<Index*>(p.next_ids()), {p.count}, at::kLong);
  }

  auto pool(const Tensor& batch) const {
    return at::embedding_bag(table, batch, offsets, false, 0, true, {}, true);
  }

  Tensor bag_gradient(const Tensor& batch, const Tensor& grad, const auto& saved) const {
    const auto& [unused, offset2bag, bag_size, max_indices] = saved;
    return at::_embedding_bag_backward(grad, batch, offsets, offset2bag, bag_size, max_indices,
                                       p.vocab_size, false, 0, true, {})
        .coalesce();
  }
};

c10::OperatorHandle quantized_operator(int bits, const std::string& job) {
  const std::string name =
      (bits == 8 ? "quantized::embedding_bag_byte_" : "quantized::embedding_bag_4bit_") + job;
  return c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "");
}

Tensor call(const c10::OperatorHandle& op, torch::jit::Stack arguments) {
  op.callBoxed(arguments);
  return arguments.front().toTensor();
}

/// For a job that returns a new coalesced sparse tensor.
Contender sparse_contender(TableProblem& p, const std::function<Tensor()>& job) {
  const auto result = std::make_shared<Tensor>();
  const auto publish = [&p, result] {
    wrap(p.rows, {result->_nnz()}).copy_(result->indices()[0]);
    wrap(p.grad_rows, {result->_nnz(), p.width}).copy_(result->values());
  };
  return {"PyTorch", [=] { *result = job(); }, publish};
}

}  // namespace

void set_threads(int threads) { at::set_num_threads(threads); }

template <class T>
Contender batch_fc(FcProblem<T>& p, Pass pass) {
  const Tensor x = wrap(p.input, {p.slots, p.rows, p.inputs});
  const Tensor w = wrap(p.weight, {p.slots, p.inputs, p.outputs});
  const Tensor b = wrap(p.bias, {p.slots, 1, p.outputs});
  const Tensor y = wrap(p.output, {p.slots, p.rows, p.outputs});
  if (pass == Pass::forward) {
    return {"PyTorch", in_best_type({x, w, b}, {y}, [](const Tensors& in, Tensors& out) {
              at::baddbmm_out(out[0], in[2], in[0], in[1]);
            })};
  }
  const Tensors gradients{wrap(p.grad_input, x.sizes()), wrap(p.grad_weight, w.sizes()),
                          wrap(p.grad_bias, {p.slots, p.outputs})};
  return {"PyTorch", in_best_type({x, w, y}, gradients, [](const Tensors& in, Tensors& out) {
            at::bmm_out(out[0], in[2], in[1].mT());
            at::bmm_out(out[1], in[0].mT(), in[2]);
            at::sum_out(out[2], in[2], 1);
          })};
}

template <class T>
Contender grouped_attention(AttentionProblem<T>& p, Pass pass, bool beforehand) {
  const AttentionTensors<T> t{p};
  const auto kept = beforehand ? std::make_shared<Groups>(t.rank_offset, p.max_rank) : nullptr;
  const auto multiply = [t, pass, kept](const Tensors& in, Tensors& out) {
    const auto groups = kept ? kept : std::make_shared<Groups>(t.rank_offset, t.p.max_rank);
    out[0].zero_();
    for (Index block = 0; block < std::ssize(groups->own); ++block) {
      const Tensor& own = groups->own[block];
      const Tensor& peer = groups->peer[block];
      const Tensor x = in[0].index_select(0, peer);
      if (pass == Pass::forward) {
        out[0].index_add_(0, own, x.mm(in[1][block]));
        continue;
      }
      const Tensor dy = in[2].index_select(0, own);
      Tensor grad_block = out[1][block];
      at::mm_out(grad_block, x.t(), dy);
      out[0].index_add_(0, peer, dy.mm(in[1][block].t()));
    }
  };
  return {beforehand ? "PyTorch grouped beforehand" : "PyTorch",
          pass == Pass::forward
              ? in_best_type({t.input, t.param}, {t.output}, multiply)
              : in_best_type({t.input, t.param, t.output}, {t.grad_input, t.grad_param}, multiply)};
}

template <class T>
Contender expanded_attention(AttentionProblem<T>& p, Pass pass) {
  const AttentionTensors<T> t{p};
  const Tensor expanded = at::empty({p.rows * p.max_rank, p.inputs, p.outputs}, t.input.options());
  const auto run = [&p, t, pass, expanded] {
    const Peers peers(t.rank_offset, p.max_rank);
    const Tensor block = (peers.block * peers.counts).flatten();
    const Tensor input_help = t.input.index_select(0, (peers.peer * peers.counts).flatten())
                                  .mul_(peers.counts.view({-1, 1}))
                                  .view({p.rows, 1, -1});
    Tensor by_pair = expanded;
    Tensor by_row = expanded.view({p.rows, -1, p.outputs});
    Tensor y = t.output.unsqueeze(1);
    if (pass == Pass::forward) {
      at::index_select_out(by_pair, t.param, 0, block);
      at::bmm_out(y, input_help, by_row);
    } else {
      at::bmm_out(by_row, input_help.mT(), y);
      t.grad_param.zero_().index_add_(0, block, by_pair);
    }
  };
  // It has no input gradient, so the comparison borrows one.
  const auto publish = [&p, t, pass] {
    if (pass == Pass::forward) return;
    const Tensor own = t.grad_param.clone();
    grouped_attention(p, pass, true).run();
    t.grad_param.copy_(own);
  };
  return {"Paddle's algorithm", run, publish};
}

template Contender batch_fc(FcProblem<float>&, Pass);
template Contender batch_fc(FcProblem<double>&, Pass);
template Contender batch_fc(FcProblem<BFloat16>&, Pass);
template Contender grouped_attention(AttentionProblem<BFloat16>&, Pass, bool);
template Contender grouped_attention(AttentionProblem<float>&, Pass, bool);
template Contender grouped_attention(AttentionProblem<double>&, Pass, bool);
template Contender expanded_attention(AttentionProblem<float>&, Pass);
template Contender expanded_attention(AttentionProblem<double>&, Pass);

Contender lookup(TableProblem& p) {
  return {"PyTorch", [t = TableTensors{p}]() mutable {
            at::index_select_out(t.output, t.table, 0, t.next_ids());
          }};
}

Contender add_to_table(TableProblem& p) {
  return {"PyTorch", [t = TableTensors{p}] { t.table.index_add_(0, t.next_ids(), t.output); }};
}

Contender sparse_gradient(TableProblem& p) {
  return sparse_contender(p, [t = TableTensors{p}] {
    return at::embedding_sparse_backward(t.output, t.ids, t.p.vocab_size, -1, false).coalesce();
  });
}

Contender bag(TableProblem& p) {
  const TableTensors t{p};
  const auto result = std::make_shared<Tensor>();
  return {"PyTorch", [=] { *result = std::get<0>(t.pool(t.next_ids())); },
          [=] { t.pooled.copy_(*result); }};
}

Contender bag_sparse_gradient(TableProblem& p) {
  const TableTensors t{p};
  return sparse_contender(
      p, [t, saved = t.pool(t.ids)] { return t.bag_gradient(t.ids, t.pooled, saved); });
}

Contender quantized_bag(TableProblem& p, const Buffer<std::uint8_t>& table, int bits) {
  struct Share {
    Index first_bag;
    Index end_bag;
    Tensor offsets;
    Tensor result{};
  };
  const TableTensors t{p};
  const int count = bits == 4 ? at::get_num_threads() : 1;
  const auto shares = std::make_shared<std::vector<Share>>();
  for (Index share = 0; share < count; ++share) {
    const Index first = p.bags * share / count;
    const Index end = p.bags * (share + 1) / count;
    shares->push_back({first, end, t.offsets.slice(0, first, end + 1) - p.offsets[first]});
  }
  const auto run = [=, op = quantized_operator(bits, "rowwise_offsets"),
                    rows = wrap(table, {p.vocab_size, std::ssize(table) / p.vocab_size})] {
    const Tensor ids = t.next_ids();
    const auto pool = [&](Share& share) {
      const Tensor own = ids.slice(0, t.p.offsets[share.first_bag], t.p.offsets[share.end_bag]);
      share.result = call(op, {rows, own, share.offsets, false, 0, false, {}, {}, true});
    };
    if (count == 1) return pool(shares->front());
#pragma omp parallel for
    for (Share& share : *shares) pool(share);
  };
  const auto publish = [=] {
    for (const Share& share : *shares) {
      t.pooled.slice(0, share.first_bag, share.end_bag).copy_(share.result);
    }
  };
  return {"PyTorch", run, publish};
}

Contender packing(const Buffer<float>& table, Index width, Buffer<std::uint8_t>& bytes, int bits) {
  const auto result = std::make_shared<Tensor>();
  const auto run = [=, op = quantized_operator(bits, "prepack"),
                    rows = wrap(table, {std::ssize(table) / width, width})] {
    *result = bits == 8 ? call(op, {rows}) : call(op, {rows, false, 0, 0.0});
  };
  return {"PyTorch", run, [result, &bytes] { wrap(bytes, result->sizes()).copy_(*result); }};
}

Contender bag_step(TableProblem& p, const Buffer<float>& grad_output, Buffer<float>& accumulator) {
  const TableTensors t{p};
  const auto result = std::make_shared<Tensor>();
  const auto run = [t, result, dy = wrap(grad_output, t.pooled.sizes()),
                    sum = wrap(accumulator, t.table.sizes())] {
    const Tensor ids = t.next_ids();
    const auto saved = t.pool(ids);
    *result = std::get<0>(saved);
    const Tensor grad = t.bag_gradient(ids, dy, saved);
    const auto like_grad = [&](const Tensor& values) {
      return at::_sparse_coo_tensor_unsafe(grad._indices(), values, grad.sizes());
    };
    sum.add_(like_grad(grad._values().pow(2)));
    const Tensor scale = sum.sparse_mask(grad)._values().sqrt_().add_(1e-10);
    t.table.add_(like_grad(grad._values() / scale), -learning_rate);
  };
  return {"PyTorch", run, [=] { t.pooled.copy_(*result); }};
}

}  // namespace rankops::bench::pytorch
