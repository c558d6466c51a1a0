// A pull: keys go to their owners, and rows come back.
#pragma once

#include "rankops/cpu/detail/keyed/slots.hpp"
#include "rankops/cpu/detail/ranks/in_step.hpp"
#include "rankops/cpu/detail/tables/lookup.hpp"

namespace rankops::detail {

/// A pull, with the table's types erased.
struct PullCall {
  const PullRowsArgs& args;
  const KeyedRows& table;
  KeyedRows* writable;  // the same table, unless that is const
  const char* optimizer;
  ElementType element;
  Index gradient_bytes;  // of one element
  DrawRow draw;
  bool strict = true;
};

/// Lays a pull's arrays out in one piece of memory. Their sizes follow from the batches' sizes, so
/// other keys need no more, and what a pull does not use it never touches.
class PullLayout {
 public:
  PullLayout(const PullCall& call, Index batch_size, Index most_served, int nranks) {
    const Index served = nranks > 1 ? most_served : 0;  // one rank serves its own keys
    ids_ = add(batch_size, bytes_of<Index>);
    keys_ = add(batch_size, bytes_of<std::uint64_t>);
    served_keys_ = nranks > 1 ? add(served, bytes_of<std::uint64_t>) : keys_;
    slots_ = add(most_served, bytes_of<Index>);
    routes_ = add(2 * (Index{nranks} + 1), bytes_of<Index>);
    rows_ = add(batch_size, call.table.format().weights);
    gradients_ = add(batch_size + served, call.table.options().width * call.gradient_bytes);
  }

  Index bytes() const { return bytes_; }

  PullArrays in(std::byte* memory) const {
    return {.ids = reinterpret_cast<Index*>(memory + ids_),
            .keys = reinterpret_cast<std::uint64_t*>(memory + keys_),
            .rows = memory + rows_,
            .gradients = memory + gradients_,
            .served_keys = reinterpret_cast<std::uint64_t*>(memory + served_keys_),
            .slots = reinterpret_cast<Index*>(memory + slots_),
            .routes = reinterpret_cast<Index*>(memory + routes_)};
  }

 private:
  Index add(Index count, Index each) {
    if (!product_fits(count, each) || count * each > max_index / 16) throw std::bad_alloc();
    // The spare line keeps the arrays of a batch of 2ⁿ keys out of each other's cache sets.
    return std::exchange(bytes_, bytes_ + round_up(count * each, cache_line) + cache_line);
  }

  Index bytes_ = 0;
  Index ids_, keys_, served_keys_, slots_, routes_, rows_, gradients_;
};

/// Packs the weights of these slots, with zeros for `no_slot`.
inline void gather_weights(Workspace& work, const KeyedRows& table, const Index* slots, Index count,
                           std::byte* target) {
  const Index bytes = table.format().weights;
  const auto copy_block = [&](Range block) {
    const RecordMap records = table.records();
    const std::byte* addresses[index_block];
    for (Index at = block.begin; at < block.end; ++at) {
      addresses[at - block.begin] = slots[at] != no_slot ? records.weights(slots[at]) : nullptr;
    }
    run_kernel(GatherRows{.count = block.size(),
                          .bytes = bytes,
                          .target = {target + block.begin * bytes, bytes},
                          .addresses = addresses,
                          .scattered = true,
                          .streaming = is_streamed(count * bytes)});
  };
  work.for_ranges(count, 2 * cycles_to_move(count, bytes),
                  [&](Range range) { in_index_blocks(range, copy_block); });
}

/// Brings each rank the rows that it asked for. This rank's own go straight to their place.
template <class C>
void return_rows(Ranks<C>& ranks, const AllToAll<C>& exchange, const KeyedRows& table,
                 KeyRoutes routes, const Index* slots, std::byte* in_transit, std::byte* rows) {
  const Index bytes = table.format().weights;
  const Range own{routes.served[ranks.rank], routes.served[ranks.rank + 1]};
  for (const Range others : {Range{0, own.begin}, Range{own.end, routes.served[ranks.size]}}) {
    if (others.size() == 0) continue;
    gather_weights(ranks.work, table, slots + others.begin, others.size(),
                   in_transit + others.begin * bytes);
  }
  exchange(in_transit, routes.served, rows, routes.asked, bytes);
  gather_weights(ranks.work, table, slots + own.begin, own.size(),
                 rows + routes.asked[ranks.rank] * bytes);
}

/// Gradients that no cache would keep are a lookup in an empty table, which writes past the cache.
inline void zero_gradients(Workspace& work, const AskedKeys& asked, Index row_bytes,
                           std::byte* gradients) {
  const Index bytes = asked.count() * row_bytes;
  if (!is_streamed(bytes / 2)) return zero_view(work, View<std::byte>(gradients, {bytes}));
  look_up<std::byte>(work, {}, reinterpret_cast<const Index*>(asked.keys()), asked.count(),
                     {.rows = 0}, row_bytes, {gradients, row_bytes});
}

/// For a pull without a communicator, in which another rank's key would read as unknown.
inline void require_own_keys(const char* op, const KeyedRows& table, const AskedKeys& asked) {
  const auto [rank, nranks] = table.placement();
  for (Index at = 0; nranks > 1 && at < asked.count(); ++at) {
    const std::uint64_t key = asked.keys()[at];
    if (owner_of(key, nranks) == rank) continue;
    fail<IndexError>(op, "key ", key, " belongs to rank ", owner_of(key, nranks),
                     ", but the table holds only the share of rank ", rank, " of ", nranks,
                     "; pass comm, or load a checkpoint into one process");
  }
}

/// Until the last `agree` it writes only scratch, and records that are no rows yet. The table takes
/// those in as the very last thing.
template <class C>
void pull(Ranks<C>& ranks, const PullCall& call, PullState& state) {
  Workspace& work = ranks.work;
  const KeyedRows& table = call.table;
  const bool create = call.args.create;
  const Placement placement{ranks.rank, ranks.size};
  check(call.args);
  require(!create || call.writable != nullptr, ranks.op, "a const table needs create = false",
          "create", "true");
  if (create || ranks.size > 1) table.require_placement(ranks.op, placement);
  ranks.compare([&](AgreedValues& values) {
    list_table(values, table, call.element, call.optimizer);
    values.add("create", create);
  });
  const AllToAll<C> exchange(ranks);
  const AskedKeys asked(work, call.args.keys, call.args.padding_key, ranks.size);
  if (!create && ranks.size == 1 && call.strict) require_own_keys(ranks.op, table, asked);
  const ServedKeys served = send_keys(ranks, exchange, asked);

  const PullLayout layout(call, asked.batch_size(), served.most, ranks.size);
  Pages memory = layout.bytes() > state.memory.bytes() ? Pages(layout.bytes()) : Pages();
  Index* const slots = work.take<Index>(served.most);
  const Index made =
      create ? find_or_prepare(work, ranks.op, *call.writable, served, call.draw, slots) : 0;
  const bool all_found = create || find_slots(work, table, served.keys, served.count, slots);
  ranks.agree();

  // From here on a failure leaves `state` without memory, and so without a pull.
  if (Pages old = std::move(state.memory); memory.data() == nullptr) memory = std::move(old);
  const Lent lent(ranks, memory);
  const PullArrays arrays = layout.in(memory.data());
  const Index gradient_bytes = asked.count() * table.options().width * call.gradient_bytes;
  return_rows(ranks, exchange, table, {asked.starts(), served.starts}, slots,
              arrays.gradients + gradient_bytes, arrays.rows);
  zero_gradients(work, asked, table.options().width * call.gradient_bytes, arrays.gradients);
  asked.write_places(work, arrays.ids);
  const auto keep = []<class E>(const E* from, Index count, E* to) {
    copy_matrix<E>({from}, {to}, 1, count);
  };
  keep(asked.keys(), asked.count(), arrays.keys);
  if (ranks.size > 1) keep(served.keys, served.count, arrays.served_keys);
  keep(slots, served.count, arrays.slots);
  keep(asked.starts(), ranks.size + 1, arrays.routes);
  keep(served.starts, ranks.size + 1, arrays.routes + ranks.size + 1);

  if (create) {
    call.writable->admit(made, placement);
    call.writable->use(slots, served.count);
  }
  state.arrays = arrays;
  state.shape = call.args.keys.shape();
  state.distinct = asked.count();
  state.width = table.options().width;
  state.most_served = served.most;
  state.placement = placement;
  state.table = table.identity();
  state.ticket = served.ticket;
  state.moves = table.moves();
  state.loads = table.loads();
  state.all_found = all_found;
  state.pushed = false;
  state.memory = std::move(memory);
}

template <Communicator C>
void pull_in_step(Cpu& cpu, C& comm, PullCall call, PullState& state) {
  call.strict = cpu.strict();
  in_step(cpu, comm, "pull_rows", /*check_ranks=*/true,
          [&](Ranks<C>& ranks) { pull(ranks, call, state); });
}

}  // namespace rankops::detail
