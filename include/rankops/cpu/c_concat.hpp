// c_concat and c_split on the CPU: each is the other's backward pass.
#pragma once

#include "rankops/cpu/detail/ranks/in_step.hpp"
#include "rankops/cpu/detail/ranks/rank_sums.hpp"
#include "rankops/cpu/detail/tensors/staging.hpp"
#include "rankops/ops/collectives.hpp"

namespace rankops {

namespace detail {

/// Copies `rows` rows of every rank's part_of(rank) to its columns of `whole`, a band at a time, so
/// that a cache line that two ranks share is fetched once.
template <class T, class C, std::invocable<int> PartOf>
void interleave(Ranks<C>& ranks, const PartOf& part_of, Matrix<T> whole, Index rows, Index width) {
  const Index row_bytes = width * bytes_of<T>;
  const Index band = ceil_div(joined_band_bytes, row_bytes);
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
  ranks.compare(whole_tensor<T>(output.view().shape()));
  if (output.view().size() == 0) return ranks.agree();
  const Index width = output.view().shape().back();
  const Index rows = row_count(output.view().shape());
  const Matrix<S> whole = matrix_of(output.view());
  constexpr Need need = SharedMemoryCommunicator<C> ? Need::even_rows : Need::row_major;
  const Matrix<const S> own = matrix_of(staged_input<T>(ranks.work, own_part, need));

  if constexpr (SharedMemoryCommunicator<C>) {
    const SharedBuffers buffers{"a gather", rows, width * bytes_of<S>, own.data, own.row_stride};
    ranks.agree();
    ranks.share(buffers, [&](std::span<const void* const> shared) {
      const auto part_of = [&](int rank) {
        const SharedBuffers& part = buffers_of(shared, rank);
        return Matrix<const S>{static_cast<const S*>(part.input), part.input_stride};
      };
      interleave(ranks, part_of, whole, rows, width);
    });
  } else {
    const Index piece = lesser(rows, ceil_div(exchange_bytes, width * bytes_of<S>));
    S* const received = ranks.work.template take<S>(piece * width);
    ranks.agree();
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
void concatenate(Ranks<C>& ranks, const CConcatForwardArgs<T, Host>& args) {
  check(args, ranks.size, ranks.rank);
  gather_columns<T>(ranks, args.input, {ranks.work, args.output, Need::even_rows});
}

/// The shape of all ranks' inputs side by side, which they learn by telling each other their
/// widths. The call is then preparing again.
template <class T, class C>
Shape concatenated_shape(Ranks<C>& ranks, const Shape& own) {
  Shape whole = c_concat_shape(own, 1);
  Index* const widths = ranks.work.template take<Index>(ranks.size + 1);
  widths[ranks.size] = whole.back();
  ranks.compare(whole_tensor<T>({}));
  ranks.agree();
  ranks.all_gather(widths + ranks.size, widths, [](int /*rank*/) { return bytes_of<Index>; });
  ranks.prepare_more();
  whole.back() = 0;
  for (int rank = 0; rank < ranks.size; ++rank) whole.back() += widths[rank];
  return whole;
}

/// `input`, or a copy in scratch where a failed transfer could outlive it.
template <class T, class C>
View<const T> to_send(Ranks<C>& ranks, const View<const T>& input) {
  if constexpr (SharedMemoryCommunicator<C>) return input;
  const View<T> copy = take_view<T>(ranks.work, input.shape());
  copy_view(ranks.work, input, copy);
  return copy;
}

/// A call that exchanges nothing.
template <class T, class C, class Args>
void copy_own_columns(Cpu& cpu, C& comm, const char* op, const Args& args,
                      const View<const T>& whole, const Grad<T>& part) {
  check_communicator(op, comm);
  const auto rank = static_cast<int>(comm.rank());
  const auto nranks = static_cast<int>(comm.size());
  check(args, nranks, rank);
  const Shard own = shard_of(whole.shape().back(), nranks, rank);
  Workspace work(cpu);
  copy_view(work, whole.sliced(whole.ndim() - 1, own.start, own.start + own.size), part.view(),
            part.accumulates());
}

template <class T, class C>
void sum_own_columns(Ranks<C>& ranks, const View<const T>& whole, const Grad<T>& part) {
  ranks.compare(whole_tensor<T>(whole.shape()));
  if (whole.size() == 0) return ranks.agree();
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
  ranks.agree();
  for (Index row = 0; row < rows; row += piece) {
    sum(input + row * width, lesser(piece, rows - row), width, {out.at(row), out.row_stride},
        part.accumulates());
  }
  if (!in_place) copy_view<T>(ranks.work, target, part.view());
}

}  // namespace detail

/// Every rank gets all ranks' inputs side by side on the last axis, in rank order. All ranks call
/// it, with outputs of one shape. It is a `ShapeError` unless `input` is this rank's `shard_of` the
/// output's last axis, and a `CommError` if another rank fails or disagrees.
template <Element T = float, Communicator C>
void c_concat_forward(Cpu& cpu, C& comm, const CConcatForwardArgs<T, Host>& args) {
  detail::in_step(cpu, comm, "c_concat_forward",
                  [&](detail::Ranks<C>& ranks) { detail::concatenate(ranks, args); });
}

/// This rank's columns of grad_output: its own if replicated, which exchanges nothing, and summed
/// over the ranks if partial, which all must then call. It is a `ShapeError` unless `grad_input`
/// has those columns, and a `CommError` if another rank fails or disagrees.
template <SummableElement T = float, Communicator C>
void c_concat_backward(Cpu& cpu, C& comm, const CConcatBackwardArgs<T, Host>& args) {
  using namespace detail;
  constexpr const char* op = "c_concat_backward";
  if (args.upstream == Upstream::replicated) {
    return copy_own_columns<T>(cpu, comm, op, args, args.grad_output, args.grad_input);
  }
  in_step(cpu, comm, op, [&](Ranks<C>& ranks) {
    check(args, ranks.size, ranks.rank);
    sum_own_columns(ranks, args.grad_output, args.grad_input);
  });
}

/// This rank's columns of the input. It exchanges nothing. It is a `ShapeError` unless `output`
/// is this rank's `shard_of` the input's last axis, and a `CommError` if `comm` is closed.
template <Element T = float, Communicator C>
void c_split_forward(Cpu& cpu, C& comm, const CSplitForwardArgs<T, Host>& args) {
  detail::copy_own_columns<T>(cpu, comm, "c_split_forward", args, args.input, args.output);
}

/// All ranks' grad_output side by side. Its rules and errors are those of `c_concat_forward`.
template <SummableElement T = float, Communicator C>
void c_split_backward(Cpu& cpu, C& comm, const CSplitBackwardArgs<T, Host>& args) {
  using namespace detail;
  in_step(cpu, comm, "c_split_backward", [&](Ranks<C>& ranks) {
    check(args, ranks.size, ranks.rank);
    gather_columns<T>(ranks, args.grad_output,
                      {ranks.work, args.grad_input, Need::even_rows, Writer::overwrites});
  });
}

}  // namespace rankops
