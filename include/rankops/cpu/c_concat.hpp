// c_concat and c_split on the CPU: each is the other's backward pass.
#pragma once

#include "rankops/cpu/detail/ranks/rank_sums.hpp"
#include "rankops/cpu/detail/tensors/staging.hpp"
#include "rankops/ops/collectives.hpp"

namespace rankops {

namespace detail::inline RANKOPS_ISA {

/// Copies `rows` rows of every rank's part_of(rank) to its columns of `whole`, a band at a time, so
/// that a cache line that two ranks share is fetched once.
template <class T, class C, std::invocable<int> PartOf>
void interleave(Ranks<C>& ranks, const PartOf& part_of, Matrix<T> whole, Index rows, Index width) {
  const Index row_bytes = width * bytes_of<T>;
  const Index band = ceil_div(16 * 1024, row_bytes);
  ranks.work.for_ranges(rows, cycles_to_move(rows, row_bytes), [&](Range range) {
    for (Index row = range.begin; row < range.end; row += band) {
      for (int rank = 0; rank < ranks.size; ++rank) {
        const Shard columns = ranks.shard(width, rank);
        copy_matrix<T>(part_of(rank).from(row, 0), whole.from(row, columns.start),
                       lesser(band, range.end - row), columns.size);
      }
    }
  });
}

/// Puts all ranks' parts side by side in `whole`.
template <class T, class C>
void gather_columns(Ranks<C>& ranks, const View<const T>& own_part,
                    const StagedOutput<T, T>& output) {
  using S = Stored<T>;
  if (output.view().size() == 0) return;
  const Index width = output.view().shape().back();
  const Index rows = row_count(output.view().shape());
  const Matrix<S> whole = matrix_of(output.view());
  constexpr Need need = SharedMemoryCommunicator<C> ? Need::even_rows : Need::row_major;
  const Matrix<const S> own = matrix_of(staged_input<T>(ranks.work, own_part, need));

  if constexpr (SharedMemoryCommunicator<C>) {
    const Loan loan{"a gather", rows, width * bytes_of<S>, own.data, own.row_stride};
    ranks.comm.share(ranks.cpu, &loan, [&](std::span<const void* const> loans) {
      check_loans(loans);
      const auto part_of = [&](int rank) {
        const Loan& part = loan_of(loans, rank);
        return Matrix<const S>{static_cast<const S*>(part.input), part.input_stride};
      };
      interleave(ranks, part_of, whole, rows, width);
    });
  } else {
    const Index piece = lesser(rows, ceil_div(exchange_bytes, width * bytes_of<S>));
    S* const received = ranks.work.template take<S>(piece * width);
    for (Index row = 0; row < rows; row += piece) {
      const Index count = lesser(piece, rows - row);
      const auto place_of = [&](int rank) {
        const Shard columns = ranks.shard(width, rank);
        return Shard{count * columns.start, count * columns.size};
      };
      const auto part_of = [&](int rank) {
        if (rank == ranks.rank) return own.from(row, 0);
        return Matrix<const S>{received + place_of(rank).start, ranks.shard(width, rank).size};
      };
      ranks.gather_others(own.at(row), received, place_of);
      interleave(ranks, part_of, whole.from(row, 0), count, width);
    }
  }
  output.commit();
}

template <class T, class C>
void copy_own_columns(Ranks<C>& ranks, const View<const T>& whole, const View<T>& part,
                      bool accumulate) {
  const Shard own = ranks.shard(whole.shape().back(), ranks.rank);
  copy_view(ranks.work, whole.sliced(whole.ndim() - 1, own.start, own.start + own.size), part,
            accumulate);
}

template <class T, class C>
void sum_own_columns(Ranks<C>& ranks, const View<const T>& whole, const Grad<T>& part) {
  if (whole.size() == 0) return;
  const Index width = whole.shape().back();
  const Index rows = row_count(whole.shape());
  const auto* const input = stored(staged_input<T>(ranks.work, whole, Need::row_major).data());
  // The sum adds to the target itself, which for 16 bits has to happen before rounding.
  const bool in_place = serves(layout_of(part.view()), Need::even_rows);
  const View<T> target = in_place ? part.view() : take_view<T>(ranks.work, part.view().shape());
  if (!in_place && part.accumulates()) copy_view<T>(ranks.work, part.view(), target);

  const Index piece = SharedMemoryCommunicator<C>
                          ? rows
                          : lesser(rows, ceil_div(exchange_bytes, width * bytes_of<T>));
  ColumnSums<Stored<T>, C> sum(ranks, piece, width);
  const auto out = matrix_of(target);
  for (Index row = 0; row < rows; row += piece) {
    sum(input + row * width, lesser(piece, rows - row), width, {out.at(row), out.row_stride},
        part.accumulates());
  }
  if (!in_place) copy_view<T>(ranks.work, target, part.view());
}

}  // namespace detail::inline RANKOPS_ISA

inline namespace RANKOPS_ISA {

/// Every rank gets all ranks' inputs side by side on the last axis, in rank order.
template <Element T = float, Communicator C>
void c_concat_forward(Cpu& cpu, C& comm, const CConcatForwardArgs<T, Host>& args) {
  using namespace detail;
  Ranks ranks(cpu, comm);
  CallHeader header = call_header<T>("c_concat_forward", args.output.shape());
  ranks.agree(header, [&] { check(args, ranks.size, ranks.rank); });
  gather_columns<T>(ranks, args.input, {ranks.work, args.output, Need::even_rows});
}

/// This rank's columns of grad_output: its own if replicated, which exchanges nothing, and summed
/// over the ranks if partial.
template <SummableElement T = float, Communicator C>
void c_concat_backward(Cpu& cpu, C& comm, const CConcatBackwardArgs<T, Host>& args) {
  using namespace detail;
  Ranks ranks(cpu, comm);
  if (args.upstream == Upstream::replicated) {
    check(args, ranks.size, ranks.rank);
    copy_own_columns(ranks, args.grad_output, args.grad_input.view(),
                     args.grad_input.accumulates());
    return;
  }
  CallHeader header = call_header<T>("c_concat_backward", args.grad_output.shape());
  ranks.agree(header, [&] { check(args, ranks.size, ranks.rank); });
  sum_own_columns(ranks, args.grad_output, args.grad_input);
}

/// This rank's columns of the input. Exchanges nothing.
template <Element T = float, Communicator C>
void c_split_forward(Cpu& cpu, C& comm, const CSplitForwardArgs<T, Host>& args) {
  detail::Ranks ranks(cpu, comm);
  detail::check(args, ranks.size, ranks.rank);
  detail::copy_own_columns(ranks, args.input, args.output, false);
}

/// All ranks' grad_output side by side.
template <SummableElement T = float, Communicator C>
void c_split_backward(Cpu& cpu, C& comm, const CSplitBackwardArgs<T, Host>& args) {
  using namespace detail;
  Ranks ranks(cpu, comm);
  CallHeader header = call_header<T>("c_split_backward", args.grad_input.view().shape());
  ranks.agree(header, [&] { check(args, ranks.size, ranks.rank); });
  gather_columns<T>(ranks, args.grad_output,
                    {ranks.work, args.grad_input, Need::even_rows, Writer::overwrites});
}

}  // namespace RANKOPS_ISA
}  // namespace rankops
