// Sums over ranks. Every route adds in rank order, so all communicators give the same bits.
#pragma once

#include "rankops/cpu/detail/ranks/ranks.hpp"
#include "rankops/cpu/detail/tensors/copy.hpp"

namespace rankops::detail {

template <class S>
void sum_parts(Workspace& work, const SumParts<S>& job) {
  if (job.columns == 0) return;
  const Cycles cost = job.part_count * cycles_to_move(job.rows, job.columns * bytes_of<S>);
  const bool one_row = job.rows == 1;
  work.for_ranges(one_row ? job.columns : job.rows, cost, [&](Range range) {
    SumParts<S> part = job;
    (one_row ? part.columns : part.rows) = range.size();
    part.part_offset += one_row ? range.begin : range.begin * job.part_stride;
    part.target = one_row ? job.target.from(0, range.begin) : job.target.from(range.begin, 0);
    run_kernel(part);
  });
}

/// Sums the ranks' packed [rows, width] inputs, and gives each rank its own columns.
template <class S, class C>
class ColumnSums {
 public:
  /// Takes the scratch for up to `most_rows` at a time.
  ColumnSums(Ranks<C>& ranks, Index most_rows, Index width)
      : ranks_(ranks), parts_(ranks.work.template take<const S*>(ranks.size)) {
    if constexpr (SharedMemoryCommunicator<C>) return;
    const Index given = AllToAllCommunicator<C> ? ranks.shard(width, 0).size : width;
    received_ = ranks.work.template take<S>(most_rows * given * ranks.size);
    if (AllToAllCommunicator<C> && most_rows > 1) {
      packed_ = ranks.work.template take<S>(most_rows * width);
    }
  }

  void operator()(const S* input, Index rows, Index width, AdjacentRows<S> target,
                  bool accumulate) {
    const Shard own = ranks_.shard(width, ranks_.rank);
    SumParts<S> job{.rows = rows,
                    .columns = own.size,
                    .parts = parts_,
                    .part_count = ranks_.size,
                    .part_offset = own.start,
                    .part_stride = width,
                    .target = target,
                    .accumulate = accumulate};
    if constexpr (SharedMemoryCommunicator<C>) {
      const SharedBuffers buffers{"a sum", rows, width * bytes_of<S>, input};
      ranks_.share(buffers, [&](std::span<const void* const> shared) {
        point_at([&](int rank) { return static_cast<const S*>(buffers_of(shared, rank).input); });
        sum_parts(ranks_.work, job);
      });
      return;
    } else if constexpr (AllToAllCommunicator<C>) {
      scatter(input, rows, width);
      job.part_offset = 0;
      job.part_stride = own.size;
    } else {
      ranks_.all_gather(input, received_, [&](int /*rank*/) { return rows * width * bytes_of<S>; });
      point_at([&](int rank) { return received_ + rank * rows * width; });
    }
    sum_parts(ranks_.work, job);
  }

 private:
  template <class PartOf>
  void point_at(const PartOf& part_of) {
    for (int rank = 0; rank < ranks_.size; ++rank) parts_[rank] = part_of(rank);
  }

  // Sends each rank its columns alone.
  void scatter(const S* input, Index rows, Index width) {
    const auto columns_for = [&](int rank) {
      const Shard shard = ranks_.shard(width, rank);
      if (rows == 1) return input + shard.start;
      S* const packed = packed_ + rows * shard.start;
      copy_matrix<S>({input + shard.start, width}, {packed, shard.size}, rows, shard.size);
      return static_cast<const S*>(packed);
    };
    const Index own = rows * ranks_.shard(width, ranks_.rank).size;
    ranks_.all_to_all([&](int peer) {
      return Transfer{columns_for(peer), rows * ranks_.shard(width, peer).size * bytes_of<S>,
                      received_ + peer * own, own * bytes_of<S>};
    });
    point_at(
        [&](int rank) { return rank == ranks_.rank ? columns_for(rank) : received_ + rank * own; });
  }

  Ranks<C>& ranks_;
  const S** parts_;
  S* received_ = nullptr;
  S* packed_ = nullptr;
};

}  // namespace rankops::detail
