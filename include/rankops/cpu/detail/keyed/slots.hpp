// What an owner does with the keys that it serves: finds their rows, and makes those it lacks.
#pragma once

#include "rankops/cpu/detail/keyed/requests.hpp"

namespace rankops::detail {

/// Sets slots[i] to the slot of keys[i], or to `no_slot`. Returns whether all were found.
inline bool find_slots(Workspace& work, const KeyedRows& table, const std::uint64_t* keys,
                       Index count, Index* slots) {
  std::atomic<bool> all_found = true;
  work.for_ranges(count, 30 * static_cast<Cycles>(count), [&](Range range) {
    table.find(keys + range.begin, range.size(), slots + range.begin);
    bool missing = false;
    run_kernel(AnyOutside{range.size(), slots + range.begin, 0, max_index, &missing});
    if (missing) all_found.store(false, std::memory_order_relaxed);
  });
  return all_found;
}

/// Writes a new row's weights.
using DrawRow = void (*)(const KeyedTableOptions& options, std::uint64_t key, std::byte* weights);

template <class S>
void draw_row(const KeyedTableOptions& options, std::uint64_t key, std::byte* weights) {
  using Lane = Scalar<Computed<S>>;
  const FirstWeights first(options, key);
  for (Index column = 0, width = options.width; column < width; ++column) {
    S weight;
    Lane::store(&weight, static_cast<Computed<S>>(first(column)));
    if constexpr (HalfBits<S>) {
      if (std::abs(Lane::load(&weight)) > options.init_scale) --weight.bits;  // it rounded outwards
    }
    std::memcpy(weights + column * bytes_of<S>, &weight, sizeof weight);
  }
}

/// Finds the slots of the served keys, and prepares a row for each unknown one, with the weights of
/// `draw` if there is one. Returns how many the table then has to `admit`.
inline Index find_or_prepare(Workspace& work, const char* op, KeyedRows& table,
                             const ServedKeys& served, DrawRow draw, Index* slots) {
  Index* const unknown = work.take<Index>(served.most);
  const IdNumbering numbering(work, served.most, served.most);
  if (find_slots(work, table, served.keys, served.count, slots)) return 0;

  Index count = 0;
  for (Index at = 0; at < served.count; ++at) {
    unknown[count] = static_cast<Index>(served.keys[at]);
    count += slots[at] == no_slot ? 1 : 0;
  }
  const DistinctIds fresh = numbering(unknown, count, [](Index /*key*/) { return false; });
  const Index first = table.size();
  table.reserve(op, first + fresh.count);
  for (Index at = 0, next = 0; next < count; ++at) {
    if (slots[at] == no_slot) slots[at] = first + fresh.numbers[next++];
  }
  const RecordFormat format = table.format();
  work.for_ranges(fresh.count, 8 * cycles_to_move(fresh.count, format.whole), [&](Range range) {
    for (Index number = range.begin; number < range.end; ++number) {
      std::byte* const record = table.records()[first + number];
      const std::uint64_t key = as_keys(fresh.ids)[number];
      *reinterpret_cast<RecordHead*>(record) = {key, table.steps()};
      if (draw != nullptr) draw(table.options(), key, record + sizeof(RecordHead));
      std::memset(record + format.state_offset, 0, to_size(format.state));
    }
  });
  return fresh.count;
}

}  // namespace rankops::detail
