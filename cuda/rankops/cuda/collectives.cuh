// The operators that span ranks, on CUDA, over any communicator.
#pragma once

#include "rankops/cuda/detail/ranks/exchange.cuh"
#include "rankops/cuda/detail/tables/ids.cuh"
#include "rankops/ops/collectives.hpp"

namespace rankops {
namespace detail::on_gpu::inline RANKOPS_ISA {

/// Checks a call that takes or gives columns of the tensor `whole`.
template <class T, class Args, Communicator<Cuda> C>
void agree_on_columns(Call& call, C& comm, const Args& args, const Shape& whole) {
  agree(call, comm, call_header<T>(call.op(), whole),
        [&] { check(args, comm.size(), comm.rank()); });
}

template <class T, Communicator<Cuda> C, class How>
void take_own_columns(Call& call, C& comm, const Rows<const T>& whole, const Rows<T>& part,
                      How how) {
  copy_rows(call, whole.columns(own_shard(comm, whole.width)), part, how);
}

}  // namespace detail::on_gpu::inline RANKOPS_ISA

inline namespace RANKOPS_ISA {

template <Element T = float, Communicator<Cuda> C>
void c_concat_forward(Cuda& gpu, C& comm, const CConcatForwardArgs<T, Device>& args) {
  using namespace detail::on_gpu;
  Call call(gpu, "c_concat_forward");
  agree_on_columns<T>(call, comm, args, args.output.shape());
  gather_columns(call, comm, rows_of(args.input), rows_of(args.output));
}

template <SummableElement T = float, Communicator<Cuda> C>
void c_concat_backward(Cuda& gpu, C& comm, const CConcatBackwardArgs<T, Device>& args) {
  using namespace detail::on_gpu;
  Call call(gpu, "c_concat_backward");
  const auto grad_output = rows_of(args.grad_output);
  const auto grad_input = rows_of(args.grad_input.view());
  if (args.upstream == Upstream::replicated) {
    detail::check(args, comm.size(), comm.rank());
    take_own_columns(call, comm, grad_output, grad_input, AddIf{args.grad_input.accumulates()});
  } else {
    agree_on_columns<T>(call, comm, args, args.grad_output.shape());
    sum_own_columns(call, comm, grad_output, grad_input, args.grad_input.accumulates());
  }
}

template <Element T = float, Communicator<Cuda> C>
void c_split_forward(Cuda& gpu, C& comm, const CSplitForwardArgs<T, Device>& args) {
  using namespace detail::on_gpu;
  detail::check(args, comm.size(), comm.rank());
  Call call(gpu, "c_split_forward");
  take_own_columns(call, comm, rows_of(args.input), rows_of(args.output), Overwrite());
}

template <SummableElement T = float, Communicator<Cuda> C>
void c_split_backward(Cuda& gpu, C& comm, const CSplitBackwardArgs<T, Device>& args) {
  using namespace detail::on_gpu;
  Call call(gpu, "c_split_backward");
  agree_on_columns<T>(call, comm, args, args.grad_input.view().shape());
  gather_columns(call, comm, rows_of(args.grad_output), rows_of(args.grad_input.view()),
                 AddIf{args.grad_input.accumulates()});
}

template <SummableElement T = float, Communicator<Cuda> C>
void all_reduce_sum(Cuda& gpu, C& comm, const AllReduceSumArgs<T, Device>& args) {
  using namespace detail::on_gpu;
  Call call(gpu, "all_reduce_sum");
  agree(call, comm, detail::call_header<T>(call.op(), args.output.shape()),
        [&] { detail::check(args); });
  sum_everywhere(call, comm, rows_of(args.input), rows_of(args.output), gpu.options().native_sums);
}

/// Each rank looks up its own rows and leaves the others zero. The results are then added as
/// unsigned integers, which keeps every bit, in buffers whose sizes the host knows.
template <Element T = float, Communicator<Cuda> C>
void sharded_embedding_forward(Cuda& gpu, C& comm,
                               const ShardedEmbeddingForwardArgs<T, Device>& args) {
  using namespace detail::on_gpu;
  using Bits = Unsigned<alignof(T) % 4 == 0 ? 4 : 1>;
  Call call(gpu, "sharded_embedding_forward");
  detail::CallHeader header = detail::call_header<T>(call.op(), args.output.shape());
  header.vocab_size = args.vocab_size;
  header.zero_bad_ids = args.bad_ids == BadIds::zero;
  detail::IdRules rules;
  agree(
      call, comm, header, [&] { rules = detail::check(args, comm.size(), comm.rank()); }, args.ids);

  const Shard own = own_shard(comm, args.vocab_size);
  const Ids ids(call, args.ids, {own.start, own.size, rules.vocab_size});
  write_packed(call, rows_of(args.output), [&](const Rows<Stored<T>>& output) {
    look_up(call, rows_of(args.table), ids, output);
    const Rows<Bits> bits =
        packed_rows(reinterpret_cast<Bits*>(output.data), 1,
                    output.size() * detail::bytes_of<T> / detail::bytes_of<Bits>);
    sum_everywhere(call, comm, bits.read_only(), bits, true);
  });
}

}  // namespace RANKOPS_ISA
}  // namespace rankops
