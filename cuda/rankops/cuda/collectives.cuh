// The operators that span ranks, on CUDA, over any communicator.
#pragma once

#include "rankops/cuda/detail/ranks/exchange.cuh"
#include "rankops/cuda/detail/tables/lookup.cuh"
#include "rankops/ops/collectives.hpp"

namespace rankops {
namespace detail::on_gpu {

/// A collective call that takes or gives columns of the tensor `whole`.
template <class T, class Args, Communicator<Cuda> C, std::invocable<Call&> Body>
void exchange_columns(Cuda& gpu, C& comm, const char* op, const Args& args, const Shape& whole,
                      const Body& body) {
  const auto checks = [&] { check(args, comm.size(), comm.rank()); };
  in_step(gpu, comm, op, whole_tensor<T>(whole), checks, body);
}

/// A call that exchanges nothing.
template <class T, class Args, Communicator<Cuda> C, class How>
void take_own_columns(Cuda& gpu, C& comm, const char* op, const Args& args,
                      const DeviceView<const T>& whole, const DeviceView<T>& part, How how) {
  require_open(op, comm);
  check(args, comm.size(), comm.rank());
  Call call(gpu, op);
  const auto rows = rows_of(whole);
  copy_rows(call, rows.columns(own_shard(comm, rows.width)), rows_of(part), how);
}

}  // namespace detail::on_gpu

/// Queues a gather: every rank gets all ranks' inputs side by side on the last axis, in rank order.
///
/// Every rank must make the same call, on tensors of its context's device. A wrong shape is a
/// `ShapeError` on its rank. Another rank's refusal, disagreement or loss is a `CommError`.
template <Element T = float, Communicator<Cuda> C>
void c_concat_forward(Cuda& gpu, C& comm, const CConcatForwardArgs<T, Device>& args) {
  using namespace detail::on_gpu;
  exchange_columns<T>(gpu, comm, "c_concat_forward", args, args.output.shape(), [&](Call& call) {
    gather_columns(call, comm, rows_of(args.input), rows_of(args.output));
  });
}

/// Queues this rank's columns of grad_output: its own if replicated, which exchanges nothing, and
/// summed over the ranks if partial.
///
/// Every rank must make the same call, on tensors of its context's device. A wrong shape is a
/// `ShapeError` on its rank. Another rank's refusal, disagreement or loss is a `CommError`.
template <SummableElement T = float, Communicator<Cuda> C>
void c_concat_backward(Cuda& gpu, C& comm, const CConcatBackwardArgs<T, Device>& args) {
  using namespace detail::on_gpu;
  constexpr const char* op = "c_concat_backward";
  const bool adds = args.grad_input.accumulates();
  if (args.upstream == Upstream::replicated) {
    take_own_columns<T>(gpu, comm, op, args, args.grad_output, args.grad_input.view(), AddIf{adds});
    return;
  }
  exchange_columns<T>(gpu, comm, op, args, args.grad_output.shape(), [&](Call& call) {
    sum_own_columns(call, comm, rows_of(args.grad_output), rows_of(args.grad_input.view()), adds);
  });
}

/// Queues a copy of this rank's columns of the input. It exchanges nothing.
///
/// The tensors must lie on the context's device. A wrong shape is a `ShapeError`, and a closed
/// communicator a `CommError`.
template <Element T = float, Communicator<Cuda> C>
void c_split_forward(Cuda& gpu, C& comm, const CSplitForwardArgs<T, Device>& args) {
  using namespace detail::on_gpu;
  take_own_columns<T>(gpu, comm, "c_split_forward", args, args.input, args.output, Overwrite());
}

/// Queues a gather of all ranks' grad_output, side by side.
///
/// Every rank must make the same call, on tensors of its context's device. A wrong shape is a
/// `ShapeError` on its rank. Another rank's refusal, disagreement or loss is a `CommError`.
template <SummableElement T = float, Communicator<Cuda> C>
void c_split_backward(Cuda& gpu, C& comm, const CSplitBackwardArgs<T, Device>& args) {
  using namespace detail::on_gpu;
  const DeviceView<T>& whole = args.grad_input.view();
  exchange_columns<T>(gpu, comm, "c_split_backward", args, whole.shape(), [&](Call& call) {
    gather_columns(call, comm, rows_of(args.grad_output), rows_of(whole),
                   AddIf{args.grad_input.accumulates()});
  });
}

/// Queues the sum of all ranks' inputs, for every rank. The output may be the input.
///
/// Every rank must make the same call, on tensors of its context's device. A wrong shape is a
/// `ShapeError` on its rank. Another rank's refusal, disagreement or loss is a `CommError`.
template <SummableElement T = float, Communicator<Cuda> C>
void all_reduce_sum(Cuda& gpu, C& comm, const AllReduceSumArgs<T, Device>& args) {
  using namespace detail::on_gpu;
  constexpr const char* op = "all_reduce_sum";
  const auto checks = [&] { detail::check(args); };
  in_step(gpu, comm, op, detail::whole_tensor<T>(args.output.shape()), checks, [&](Call& call) {
    sum_everywhere(call, comm, rows_of(args.input), rows_of(args.output),
                   gpu.options().native_sums);
  });
}

/// Queues the whole lookup, for every rank. Each looks up its own rows and leaves the others zero.
/// The results are then added as unsigned integers, which keeps every bit.
///
/// Every rank must make the same call, on tensors of its context's device. A wrong shape is a
/// `ShapeError` on its rank. Another rank's refusal, disagreement or loss is a `CommError`. The ids
/// must be the same on all ranks, and `synchronize()` throws an `IndexError` for an id outside the
/// vocabulary.
template <Element T = float, Communicator<Cuda> C>
void sharded_embedding_forward(Cuda& gpu, C& comm,
                               const ShardedEmbeddingForwardArgs<T, Device>& args) {
  using namespace detail::on_gpu;
  using Bits = Unsigned<alignof(T) % 4 == 0 ? 4 : 1>;
  constexpr const char* op = "sharded_embedding_forward";
  const auto list = [&args](detail::AgreedValues& values) {
    detail::whole_tensor<T>(args.output.shape())(values);
    values.add("vocab_size", args.vocab_size);
    values.add("bad_ids", args.bad_ids == BadIds::zero ? "BadIds::zero" : "BadIds::error");
  };
  detail::IdRules rules;
  const auto checks = [&] { rules = detail::check(args, comm.size(), comm.rank()); };
  const auto look_up_and_sum = [&](Call& call) {
    const Shard own = own_shard(comm, args.vocab_size);
    const Ids ids(call, args.ids, {own.start, own.size, rules.vocab_size});
    write_packed(call, rows_of(args.output), [&](const Rows<Stored<T>>& output) {
      look_up(call, rows_of(args.table), ids, output);
      const Rows<Bits> bits =
          packed_rows(reinterpret_cast<Bits*>(output.data), 1,
                      output.size() * detail::bytes_of<T> / detail::bytes_of<Bits>);
      sum_everywhere(call, comm, bits.read_only(), bits, true);
    });
  };
  in_step(gpu, comm, op, list, checks, look_up_and_sum, args.ids);
}

}  // namespace rankops
