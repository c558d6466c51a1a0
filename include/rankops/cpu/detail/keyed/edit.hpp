// Assigning and erasing: keys go to their owners, and nothing comes back.
#pragma once

#include <limits>

#include "rankops/cpu/detail/keyed/requests.hpp"
#include "rankops/cpu/detail/ranks/in_step.hpp"
#include "rankops/cpu/detail/tables/check_gradient.hpp"
#include "rankops/cpu/detail/tables/lookup.hpp"

namespace rankops::detail {

/// One row for each distinct key, in the order of those: the last that the batch has for it.
inline const std::byte* last_rows(Workspace& work, const IdsByOwner& asked,
                                  Matrix<const std::byte> rows, Index row_bytes) {
  const Index batch_size = asked.batch_size();
  Index* const last = work.take<Index>(batch_size);
  auto* const packed = take_view<std::byte>(work, {batch_size, row_bytes}).data();
  for (Index at = 0; at < batch_size; ++at) last[asked.places()[at]] = at;
  look_up<std::byte>(work, rows, last, asked.count(), {.rows = batch_size}, row_bytes,
                     {packed, row_bytes});
  return packed;
}

/// Throws a `ValueError` for the first key whose row holds NaN or an infinity.
template <class S>
void require_finite_rows(Workspace& work, const char* op, const IndexView<Host>& keys,
                         Matrix<const S> rows, Index width) {
  using Real = Computed<S>;
  using Bits = std::conditional_t<sizeof(Real) == sizeof(float), std::uint32_t, std::uint64_t>;
  using Compared = std::conditional_t<sizeof(Real) == sizeof(float), float, double>;
  // It compares bits, which -ffast-math cannot reason away.
  const auto are_finite = [&](Range part) {
    const Real largest = largest_magnitude(rows.from(part.begin, 0), part.size(), width);
    return std::bit_cast<Bits>(static_cast<Compared>(largest)) <=
           std::bit_cast<Bits>(std::numeric_limits<Compared>::max());
  };
  const Cycles cost = cycles_to_move(keys.size(), width * bytes_of<S>) / 2;
  if (!any_range(work, keys.size(), cost, [&](Range part) { return !are_finite(part); })) return;
  Index at = 0;
  while (are_finite({at, at + 1})) ++at;
  fail<ValueError>(op, "the row of key ", static_cast<std::uint64_t>(value_at(keys, at).bits),
                   " holds NaN or an infinity, but a row must be finite");
}

template <Communicator C>
Request request_edit(Ranks<C>& ranks, const AllToAll<C>& exchange, const KeyedStore& table,
                     const IndexView<Host>& keys) {
  table.require_usable_as(ranks.op, {ranks.rank, ranks.size});
  ranks.compare([&](AgreedValues& values) { list_table(values, table); });
  Request request{asked_keys(ranks.work, keys, std::nullopt, ranks.size)};
  send_keys(ranks, exchange, {&request, 1});
  return request;
}

template <Communicator C>
void assign_bytes(Ranks<C>& ranks, KeyedStore& table, const IndexView<Host>& keys,
                  AdjacentRows<const std::byte> rows) {
  Workspace& work = ranks.work;
  const Index bytes = table.format().weights;
  const AllToAll<C> exchange(ranks);
  const auto [asked, incoming] = request_edit(ranks, exchange, table, keys);
  const std::byte* const own = last_rows(work, asked, {rows.data, rows.stride}, bytes);
  Index* const records = work.take<Index>(incoming.most);
  auto* const received =
      take_view<std::byte>(work, {ranks.size > 1 ? incoming.most : 0, bytes}).data();
  const Newcomers newcomers = table.prepare(work, ranks.op, incoming, nullptr, records);
  ranks.agree();

  exchange(own, asked.starts(), received, incoming.starts, bytes);
  for (int rank = 0; rank < ranks.size; ++rank) {
    const Index first = incoming.starts[rank];
    table.overwrite(
        records + first, incoming.starts[rank + 1] - first,
        rank == ranks.rank ? own + asked.starts()[rank] * bytes : received + first * bytes);
  }
  table.commit(work, incoming, newcomers, {ranks.rank, ranks.size}, records);
}

/// T is the table's element type.
template <class T, Communicator C>
void assign(Cpu& cpu, C& comm, KeyedStore& table, const AssignRowsArgs<T>& args) {
  in_step(cpu, comm, "assign_rows", /*check_ranks=*/true, [&](Ranks<C>& ranks) {
    const Index width = table.options().width;
    check(args, width);
    const auto rows = matrix_of(staged_input<T>(ranks.work, args.rows, Need::even_rows));
    if (cpu.strict()) require_finite_rows(ranks.work, ranks.op, args.keys, rows, width);
    assign_bytes(ranks, table, args.keys, byte_rows(rows.data, rows.row_stride));
  });
}

/// Returns how many rows this rank dropped.
template <Communicator C>
Index erase(Cpu& cpu, C& comm, KeyedStore& table, const EraseRowsArgs& args) {
  return in_step(cpu, comm, "erase_rows", /*check_ranks=*/true, [&](Ranks<C>& ranks) {
    check(args);
    const NamedKeys incoming = request_edit(ranks, AllToAll<C>(ranks), table, args.keys).incoming;
    Index* const scratch = ranks.work.template take<Index>(incoming.most);
    ranks.agree();
    return table.erase(incoming.keys, incoming.count, scratch);
  });
}

}  // namespace rankops::detail
