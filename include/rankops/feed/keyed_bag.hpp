// Bags of keys from a served table. A block of keys is found, and pooled while its rows are in the
// cache.
#pragma once

#include "rankops/cpu/detail/tables/pool_bags.hpp"
#include "rankops/feed/served_table.hpp"
#include "rankops/ops/key_bags.hpp"

namespace rankops {

/// Bag b is the sum of the rows of keys[offsets[b] .. offsets[b + 1]), each times its weight.
struct KeyedBagForwardArgs {
  ServedTable table{};
  IndexView<Host> keys{};     ///< [n], or any shape without offsets; signed keys are sign-extended
  IndexView<Host> offsets{};  ///< [B + 1], optional; without it each key is a bag
  View<const float> weights{};  ///< of the shape of `keys`, optional
  View<float> output{};         ///< [bags..., D]
  Pooling pooling = Pooling::sum;
  std::optional<std::uint64_t> padding_key{};  ///< adds nothing, and does not count in a mean
};

namespace detail {

/// The `RowLocator` of a served table. Padding is null, like a key without a row.
template <class S>
struct ServedRowsOfKeys {
  using Element = S;
  static constexpr Index most_ids = index_block;
  static constexpr Index search_bytes = 2 * cache_line;

  PickedRows<S> operator()(Range positions, Index /*end*/, LocatorRoom& room) const {
    const Index count = positions.size();
    const Index* const own = count > 0 ? read_indices(keys, positions, room.ids) : room.ids;
    Index missing = table.find(own, count, room.addresses);
    bool all_held = missing == 0;
    for (Index at = 0; padding && at < count; ++at) {
      const bool pads = own[at] == *padding;
      missing -= pads && room.addresses[at] == nullptr ? 1 : 0;
      room.addresses[at] = pads ? nullptr : room.addresses[at];
      all_held &= !pads;
    }
    if (missing > 0) unknown.fetch_add(missing, std::memory_order_relaxed);
    return {.ids = own, .addresses = room.addresses, .all_held = all_held, .known = count};
  }

  const TableVersion& table;
  IndexView<Host> keys;
  std::optional<Index> padding;
  std::atomic<Index>& unknown;  // the keys without a row, padding aside
};

}  // namespace detail

/// The weighted sum or mean of each bag's rows. A key without a row adds zeros, and counts in a
/// mean, as it does in training. Returns how many such keys there were, padding aside. Shapes that
/// do not fit, or a `padding_key` that the keys' type cannot hold, are a `ShapeError`, and bad
/// offsets an `IndexError`.
inline Index keyed_bag_forward(Cpu& cpu, const KeyedBagForwardArgs& args) {
  using namespace detail;
  constexpr const char* op = "keyed_bag_forward";
  if (!args.table.present()) fail<ShapeError>(op, "table is required, but is absent");
  const BagRules rules = check_key_bags(op, args, args.table.width(), cpu.strict());
  Workspace work(cpu);
  const auto bags = checked_bags<float>(work, op, args, rules, /*ids=*/nullptr);
  const StagedOutput<float, float> output(work, args.output, Need::even_rows);
  const TableVersion& table = FeedAccess::version_of(args.table);
  std::atomic<Index> unknown = 0;
  const auto pool = [&]<class S>() {
    pool_bags(work, ServedRowsOfKeys<S>{table, as_bits(args.keys), bags.padding, unknown}, bags,
              table.format.width, matrix_of(output.view()));
  };
  if (table.format.bits == 32) {
    pool.operator()<float>();
  } else {
    with_bits(table.format.bits, [&]<int Bits>() { pool.operator()<Quantized<Bits>>(); });
  }
  output.commit();
  return unknown;
}

}  // namespace rankops
