// An assignment: keys go to their owners, and rows follow them.
#pragma once

#include "rankops/cpu/detail/keyed/slots.hpp"
#include "rankops/cpu/detail/tables/lookup.hpp"

namespace rankops::detail {

/// One row for each distinct key, in the order of those: the last that the batch has for it.
inline const std::byte* last_rows(Workspace& work, const AskedKeys& asked,
                                  Matrix<const std::byte> rows, Index row_bytes) {
  const Index batch_size = asked.batch_size();
  Index* const places = work.take<Index>(batch_size);
  Index* const last = work.take<Index>(batch_size);
  auto* const packed = take_view<std::byte>(work, {batch_size, row_bytes}).data();
  asked.write_places(work, places);
  for (Index at = 0; at < batch_size; ++at) last[places[at]] = at;
  look_up<std::byte>(work, rows, last, asked.count(), {.rows = batch_size}, row_bytes,
                     {packed, row_bytes});
  return packed;
}

template <class C>
void assign(Ranks<C>& ranks, KeyedRows& table, const IndexView<Host>& keys,
            AdjacentRows<const std::byte> rows) {
  Workspace& work = ranks.work;
  const Placement placement{ranks.rank, ranks.size};
  const Index bytes = table.format().weights;
  table.require_placement(ranks.op, placement);
  const AllToAll<C> exchange(ranks);
  const AskedKeys asked(work, keys, std::nullopt, ranks.size);
  const std::byte* const own = last_rows(work, asked, {rows.data, rows.stride}, bytes);
  const ServedKeys served = send_keys(ranks, exchange, asked);

  Index* const slots = work.take<Index>(served.most);
  auto* const received =
      take_view<std::byte>(work, {ranks.size > 1 ? served.most : 0, bytes}).data();
  const Index made = find_or_prepare(work, ranks.op, table, served, nullptr, slots);
  ranks.agree();
  exchange(own, asked.starts(), received, served.starts, bytes);

  const RecordMap records = table.records();
  for (int rank = 0; rank < ranks.size; ++rank) {
    const std::byte* from = rank == ranks.rank ? own + asked.starts()[rank] * bytes
                                               : received + served.starts[rank] * bytes;
    for (Index at = served.starts[rank]; at < served.starts[rank + 1]; ++at, from += bytes) {
      if (at + rows_ahead < served.count) prefetch(records.weights(slots[at + rows_ahead]), bytes);
      std::memcpy(records.weights(slots[at]), from, to_size(bytes));
      std::memset(records[slots[at]] + table.format().state_offset, 0,
                  to_size(table.format().state));
    }
  }
  table.admit(made, placement);
  table.use(slots, served.count);
}

}  // namespace rankops::detail
