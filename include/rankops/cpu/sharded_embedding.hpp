// The whole lookup from a table whose rows are spread over the ranks, on the CPU.
#pragma once

#include "rankops/cpu/detail/ranks/in_step.hpp"
#include "rankops/cpu/detail/tables/ids_by_owner.hpp"
#include "rankops/cpu/detail/tables/lookup.hpp"
#include "rankops/cpu/detail/tensors/indices.hpp"
#include "rankops/cpu/detail/tensors/staging.hpp"
#include "rankops/ops/collectives.hpp"

namespace rankops {

namespace detail {

/// Which rank holds an id of the vocabulary.
class Owners {
 public:
  Owners(Workspace& work, Index vocab_size, int nranks)
      : starts_(work.take<Index>(nranks)), nranks_(nranks) {
    for (int rank = 0; rank < nranks; ++rank)
      starts_[rank] = shard_of(vocab_size, nranks, rank).start;
  }

  Index first_id(Index rank) const { return starts_[rank]; }

  /// Without a branch on the id.
  Index rank_of(Index id) const {
    Index rank = 0;
    for (Index left = nranks_; left > 1; left -= left / 2) {
      rank += left / 2 * static_cast<Index>(starts_[rank + left / 2] <= id);
    }
    return rank;
  }

 private:
  Index* starts_;
  Index nranks_;
};

/// One rank's view of a lookup. All but `table` and `output` is the same on every rank.
template <class S>
struct ShardedLookup {
  Matrix<const S> table;
  const Index* ids;
  Index count;
  Index vocab_size;
  Index columns;
  Matrix<S> output;
};

/// Copies each row straight from its owner's table. If the elements of some table's rows are not
/// adjacent, every rank does nothing and returns false.
template <class S, class C>
bool read_from_owners(Ranks<C>& ranks, const ShardedLookup<S>& lookup, const Owners& owners) {
  const Index row_bytes = lookup.columns * bytes_of<S>;
  const SharedBuffers buffers{.purpose = "a lookup",
                              .rows = lookup.vocab_size,
                              .row_bytes = row_bytes,
                              .input = lookup.table.data,
                              .input_stride = lookup.table.row_stride * bytes_of<S>,
                              .input_has_gaps = lookup.table.column_stride != 1};
  bool readable = true;
  ranks.agree();
  ranks.share(buffers, [&](std::span<const void* const> shared) {
    for (int rank = 0; rank < ranks.size; ++rank)
      readable &= !buffers_of(shared, rank).input_has_gaps;
    if (!readable) return;
    const auto address_of = [shared, owners,
                             vocab_size = lookup.vocab_size](Index id) -> const std::byte* {
      if (!is_below(id, vocab_size)) return nullptr;
      const Index rank = owners.rank_of(id);
      const SharedBuffers& table = buffers_of(shared, rank);
      return static_cast<const std::byte*>(table.input) +
             (id - owners.first_id(rank)) * table.input_stride;
    };
    const auto copy_block = [&](Range block) {
      const std::byte* addresses[index_block];
      for (Index at = block.begin; at < block.end; ++at)
        addresses[at - block.begin] = address_of(lookup.ids[at]);
      run_kernel(
          GatherRows{.count = block.size(),
                     .bytes = row_bytes,
                     .target = byte_rows(lookup.output.at(block.begin), lookup.output.row_stride),
                     .addresses = addresses,
                     .scattered = true,
                     .streaming = is_streamed(lookup.count * row_bytes)});
    };
    ranks.work.for_ranges(lookup.count, 2 * cycles_to_move(lookup.count, row_bytes),
                          [&](Range range) { in_index_blocks(range, copy_block); });
  });
  return readable;
}

/// Every rank numbers the same ids, so all know which rows each will send, with no exchange of
/// counts. A row travels once however often it is asked for, and is only ever copied.
template <class S, class C>
void exchange_rows(Ranks<C>& ranks, const ShardedLookup<S>& lookup, const Owners& owners) {
  Workspace& work = ranks.work;
  const Index columns = lookup.columns;
  const Index most = lesser(lookup.count, lookup.vocab_size);
  const Shard own = ranks.shard(lookup.vocab_size, ranks.rank);
  S* const rows = work.take<S>(most * columns);
  S* const spare =
      AllToAllCommunicator<C> ? nullptr : work.take<S>(lesser(most, own.size) * columns);

  const IdsByOwner asked(
      work, {lookup.ids, to_size(lookup.count)}, most,
      [size = lookup.vocab_size](Index id) { return !is_below(id, size); }, ranks.size,
      [owners](Index id) { return owners.rank_of(id); });

  const Range own_places = asked.of(ranks.rank);
  S* const send = AllToAllCommunicator<C> ? rows + own_places.begin * columns : spare;
  look_up<S>(work, lookup.table, asked.ids() + own_places.begin, own_places.size(),
             {.start = own.start, .rows = own.size}, columns, {send, columns});
  ranks.agree();
  ranks.gather_others(send, rows, [&](int rank) {
    return Shard{asked.of(rank).begin * columns, asked.of(rank).size() * columns};
  });
  look_up<S>(work, {rows, columns}, asked.places(), lookup.count, {.rows = asked.count()}, columns,
             lookup.output);
}

template <class S, class C>
void look_up_across(Ranks<C>& ranks, const ShardedLookup<S>& lookup) {
  const Owners owners(ranks.work, lookup.vocab_size, ranks.size);
  if constexpr (SharedMemoryCommunicator<C>) {
    if (read_from_owners(ranks, lookup, owners)) return;
    ranks.prepare_more();
  }
  exchange_rows(ranks, lookup, owners);
}

template <class T, class C>
void look_up_sharded(Ranks<C>& ranks, const ShardedEmbeddingForwardArgs<T, Host>& args) {
  const Index* const ids =
      checked_ids(ranks.work, ranks.op, args.ids, check(args, ranks.size, ranks.rank));
  const Index count = args.ids.size();
  ranks.compare([&args, ids, count](AgreedValues& values) {
    whole_tensor<T>(args.output.shape())(values);
    values.add("vocab_size", args.vocab_size);
    values.add("bad_ids", args.bad_ids == BadIds::zero ? "BadIds::zero" : "BadIds::error");
    values.add_ids({ids, to_size(count)});
  });
  if (args.output.size() == 0) return ranks.agree();

  const Index columns = args.table.shape()[1];
  const StagedOutput<T, T> output(ranks.work, args.output, Need::even_rows);
  if (ranks.size == 1) {
    look_up(ranks.work, matrix_of(args.table), ids, count, {.rows = args.vocab_size}, columns,
            matrix_of(output.view()));
  } else {
    look_up_across<Stored<T>>(ranks, {matrix_of(args.table), ids, count, args.vocab_size, columns,
                                      matrix_of(output.view())});
  }
  output.commit();
}

}  // namespace detail

/// Every rank passes the same ids and its own shard of the table, and gets the unsharded lookup,
/// bit for bit. The backward pass is `c_embedding_backward`, which exchanges nothing. It is a
/// `ShapeError` unless `table` is this rank's `shard_of` `vocab_size`, an `IndexError` if `bad_ids`
/// forbids an id, and a `CommError` if another rank fails or has other ids.
template <Element T = float, Communicator C>
void sharded_embedding_forward(Cpu& cpu, C& comm,
                               const ShardedEmbeddingForwardArgs<T, Host>& args) {
  detail::in_step(cpu, comm, "sharded_embedding_forward",
                  [&](detail::Ranks<C>& ranks) { detail::look_up_sharded(ranks, args); });
}

}  // namespace rankops
