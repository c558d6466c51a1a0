// Bags of keys from a served table. A block of keys is found, and pooled while its rows are in the
// cache.
#pragma once

#include "rankops/cpu/detail/tables/lookup.hpp"
#include "rankops/feed/served_table.hpp"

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

inline constexpr const char* keyed_bag_op = "keyed_bag_forward";

inline BagRules check(const KeyedBagForwardArgs& args, bool strict) {
  constexpr const char* op = keyed_bag_op;
  if (!args.table.present()) fail<ShapeError>(op, "table is required, but is absent");
  check_operands(op, {{Role::input, "keys", args.keys},
                      {Role::optional_input, "offsets", args.offsets},
                      {Role::optional_input, "weights", args.weights},
                      {Role::output, "output", args.output}});
  const Shape& keys = args.keys.shape();
  const Index count = args.keys.size();
  require(keys.ndim() == 1 || !args.offsets.present(), op, "with offsets, keys must have one axis",
          "keys", keys);
  check_shape(op, "weights", args.weights, keys);
  const Shape offsets = args.offsets.present() ? args.offsets.shape() : Shape{count + 1};
  const Shape plain =
      pooled_shape(op, {args.table.size(), args.table.width()}, {count}, offsets, {count});
  if (keys.ndim() != 1) {
    Shape rows = keys;
    rows.push_back(args.table.width());
    check_shape(op, "output", args.output, rows);
  }
  require(keys.ndim() != 1 || holds_bags(args.output.shape(), plain), op,
          args.offsets.present()
              ? "output must have one row of width D for each bag, and offsets need B + 1 entries"
              : "without offsets, output must have one row of width D for each key",
          "output", args.output.shape(), "[B, D]", plain);
  const auto padding = static_cast<Index>(args.padding_key.value_or(0));
  require_possible_padding(op, "padding_key", padding, args.keys);
  return {.id_count = count,
          .bags = plain[0],
          .padding_id = padding,
          .has_padding = args.padding_key.has_value(),
          .mean = args.pooling == Pooling::mean,
          .strict = strict};
}

/// A checked call. The kernels see the table as rows of S that may start at any element.
struct KeyedBags {
  template <class S>
  void pool(Range bags) const {
    for (Index bag = bags.begin, end = 0; bag < bags.end; bag = end) {
      const Index last = lesser(bag + index_block, bags.end);
      for (end = bag + 1; end < last && start(end + 1) - start(bag) <= index_block;) ++end;
      const Range positions{start(bag), start(end)};
      if (positions.size() <= index_block) {
        pool_block<S>({bag, end}, positions, rules.mean);
      } else {
        pool_long_bag<S>(bag, positions);
      }
    }
  }

  template <class S>
  void pool_long_bag(Index bag, Range positions) const {
    Index length = 0;
    in_index_blocks(positions, [&](Range block) {
      length += pool_block<S>({bag, bag + 1}, block, /*mean=*/false);
    });
    for (Index column = 0; rules.mean && column < table.format.width; ++column) {
      *output.at(bag, column) /= static_cast<float>(greater(length, 1));
    }
  }

  /// Pools those keys of the bags that lie at `positions`, and adds to the output if some came
  /// before. Returns how many are not padding.
  template <class S>
  Index pool_block(Range bags, Range positions, bool mean) const {
    Index widened[index_block];
    Index places[index_block];
    Index starts[index_block + 1];
    Index lengths[index_block];
    const Index count = positions.size();
    const Index* const own = count > 0 ? read_indices(keys, positions, widened) : nullptr;
    Index unknown_here = table.find<S>(own, count, places);
    const bool all_found = unknown_here == 0;
    starts[0] = 0;
    Index padding = 0;
    for (Index bag = 0; bag < bags.size(); ++bag) {
      starts[bag + 1] = lesser(start(bags.begin + bag + 1) - positions.begin, count);
      if (!rules.has_padding) continue;
      const Index before = padding;
      for (Index at = starts[bag]; at < starts[bag + 1]; ++at) {
        unknown_here -= own[at] == rules.padding_id && places[at] < 0 ? 1 : 0;
        places[at] = own[at] == rules.padding_id ? -1 : places[at];
        padding += own[at] == rules.padding_id ? 1 : 0;
      }
      lengths[bag] = starts[bag + 1] - starts[bag] - (padding - before);
    }
    run_kernel(
        PoolRows<S, float>{.end = bags.size(),
                           .columns = table.format.width,
                           .source = {reinterpret_cast<const S*>(table.lowest), 1},
                           .ids = places,
                           .rules = {.rows = max_index},
                           .all_held = all_found && padding == 0,
                           .weights = weights != nullptr ? weights + positions.begin : nullptr,
                           .starts = starts,
                           .known_ids = count,
                           .target = output.from(bags.begin, 0),
                           .mean = mean,
                           .lengths = rules.has_padding ? lengths : nullptr,
                           .accumulate = positions.begin > start(bags.begin)});
    if (unknown_here > 0) unknown.fetch_add(unknown_here, std::memory_order_relaxed);
    return count - padding;
  }

  Index start(Index bag) const { return offsets != nullptr ? offsets[bag] : bag; }

  const TableVersion& table;
  IndexView<Host> keys;
  const Index* offsets;
  const float* weights;
  Matrix<float> output;
  BagRules rules;
  mutable std::atomic<Index> unknown = 0;  // the keys without a row, padding aside
};

}  // namespace detail

/// The weighted sum or mean of each bag's rows. A key without a row adds zeros, and counts in a
/// mean, as it does in training. Returns how many such keys there were, padding aside. Shapes that
/// do not fit, or a `padding_key` that the keys' type cannot hold, are a `ShapeError`, and bad
/// offsets an `IndexError`.
inline Index keyed_bag_forward(Cpu& cpu, const KeyedBagForwardArgs& args) {
  using namespace detail;
  const BagRules rules = check(args, cpu.strict());
  Workspace work(cpu);
  const Index* const offsets =
      args.offsets.present() ? checked_offsets(work, keyed_bag_op, args.offsets, rules) : nullptr;
  const float* const weights = staged_input<float>(work, args.weights, Need::row_major).data();
  const StagedOutput<float, float> output(work, args.output, Need::even_rows);
  const KeyedBags bags{FeedAccess::version_of(args.table),
                       as_bits(args.keys),
                       offsets,
                       weights,
                       matrix_of(output.view()),
                       rules};
  const ServedFormat& format = bags.table.format;
  // Finding a key costs about as much as reading two cache lines.
  Segments(work, offsets, rules.bags, format.row_bytes() + 2 * cache_line)
      .for_each([&](Range part, int /*worker*/) {
        if (format.bits == 32) return bags.pool<float>(part);
        with_bits(format.bits, [&]<int Bits>() { bags.pool<Quantized<Bits>>(part); });
      });
  output.commit();
  return bags.unknown;
}

}  // namespace rankops
