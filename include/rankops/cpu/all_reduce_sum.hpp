// all_reduce_sum on the CPU, by the best route that the communicator offers.
#pragma once

#include "rankops/cpu/detail/ranks/in_step.hpp"
#include "rankops/cpu/detail/ranks/rank_sums.hpp"
#include "rankops/cpu/detail/tensors/staging.hpp"
#include "rankops/ops/collectives.hpp"

namespace rankops {

namespace detail {

/// Each rank sums its share of the elements from all inputs, and writes it to all outputs.
template <class S, SharedMemoryCommunicator C>
void all_reduce_shared(Ranks<C>& ranks, const S* input, S* output, Index count) {
  constexpr Index block = reduced_block_bytes / bytes_of<S>;
  const S** const parts = ranks.work.template take<const S*>(ranks.size);
  const Shard own = ranks.shard(count, ranks.rank);
  std::atomic<bool> undone = false;
  const SharedBuffers buffers{"all_reduce_sum", count, bytes_of<S>, input, 0, output, &undone};
  ranks.agree();
  ranks.share(buffers, [&](std::span<const void* const> shared) {
    for (int rank = 0; rank < ranks.size; ++rank) {
      parts[rank] = static_cast<const S*>(buffers_of(shared, rank).input);
    }
    const Cycles cost = 2 * cycles_to_move(1, count * bytes_of<S>);
    const auto sum = [&](Range range) {
      for (Index at = own.start + range.begin, end = own.start + range.end; at < end; at += block) {
        const Index length = lesser(block, end - at);
        run_kernel(SumParts<S>{1, length, parts, ranks.size, at, 0, {output + at}});
        for (int rank = 0; rank < ranks.size; ++rank) {
          if (rank == ranks.rank) continue;
          copy_matrix<S>({output + at}, {static_cast<S*>(buffers_of(shared, rank).output) + at}, 1,
                         length);
        }
      }
    };
    try {
      ranks.work.for_ranges(own.size, cost, sum);
    } catch (...) {  // from the user's executor
      for (int rank = 0; rank < ranks.size; ++rank) *buffers_of(shared, rank).undone = true;
      throw;
    }
  });
  if (undone) {
    close_if_possible(ranks.comm);
    fail<CommError>(ranks.op, "another rank failed while it summed its share");
  }
}

/// Each rank sums its share of a piece, and then sends it to the others.
template <class S, AllToAllCommunicator C>
void all_reduce_in_shares(Ranks<C>& ranks, const S* input, S* output, Index count) {
  const Index piece = lesser(count, ranks.size * (exchange_bytes / 2 / bytes_of<S>));
  ColumnSums<S, C> sum_own_share(ranks, 1, piece);
  ranks.agree();
  for (Index at = 0; at < count; at += piece) {
    const Index length = lesser(piece, count - at);
    S* const own = output + at + ranks.shard(length, ranks.rank).start;
    sum_own_share(input + at, 1, length, {own}, false);
    ranks.gather_others(own, output + at, [&](int rank) { return ranks.shard(length, rank); });
  }
}

/// Each rank gathers a piece of all inputs, and sums all of it.
template <class S, Communicator C>
void all_reduce_gathered(Ranks<C>& ranks, const S* input, S* output, Index count) {
  const Index piece = lesser(count, exchange_bytes / 2 / bytes_of<S>);
  S* const received = ranks.work.template take<S>(piece * ranks.size);
  const S** const parts = ranks.work.template take<const S*>(ranks.size);
  ranks.agree();
  for (Index at = 0; at < count; at += piece) {
    const Index length = lesser(piece, count - at);
    ranks.all_gather(input + at, received, [&](int /*rank*/) { return length * bytes_of<S>; });
    for (int rank = 0; rank < ranks.size; ++rank) parts[rank] = received + rank * length;
    sum_parts<S>(ranks.work, {1, length, parts, ranks.size, 0, 0, {output + at}});
  }
}

template <class T, class C>
void all_reduce(Ranks<C>& ranks, const T* input, T* output, Index count) {
  if constexpr (NativeSumCommunicator<C, T> && !HalfElement<T>) {
    if (ranks.cpu.native_sums()) {
      ranks.agree();
      ranks.transport([&] { ranks.comm.all_reduce_sum(ranks.cpu, input, output, count); });
      return;
    }
  }
  if constexpr (SharedMemoryCommunicator<C>) {
    all_reduce_shared(ranks, stored(input), stored(output), count);
  } else if constexpr (AllToAllCommunicator<C>) {
    all_reduce_in_shares(ranks, stored(input), stored(output), count);
  } else {
    all_reduce_gathered(ranks, stored(input), stored(output), count);
  }
}

template <class T, class C>
void sum_everywhere(Ranks<C>& ranks, const AllReduceSumArgs<T, Host>& args) {
  check(args);
  ranks.compare(whole_tensor<T>(args.output.shape()));
  if (args.output.size() == 0) return ranks.agree();
  const View<const T> input = staged_input<T>(ranks.work, args.input, Need::row_major);
  const StagedOutput<T, T> output(ranks.work, args.output, Need::row_major);
  all_reduce(ranks, input.data(), output.view().data(), input.size());
  output.commit();
}

}  // namespace detail

/// Every rank gets the sum of all ranks' inputs, added in rank order. `output` may be `input`.
/// All ranks call it, with one shape. It is a `ShapeError` if the two tensors' shapes differ, and a
/// `CommError` if another rank fails or disagrees.
template <SummableElement T = float, Communicator C>
void all_reduce_sum(Cpu& cpu, C& comm, const AllReduceSumArgs<T, Host>& args) {
  detail::in_step(cpu, comm, "all_reduce_sum",
                  [&](detail::Ranks<C>& ranks) { detail::sum_everywhere(ranks, args); });
}

}  // namespace rankops
