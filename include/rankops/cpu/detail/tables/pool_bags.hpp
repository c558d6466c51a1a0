// The one driver of all bags' forward passes. It needs no scratch.
#pragma once

#include "rankops/cpu/detail/tables/lookup.hpp"

namespace rankops::detail {

/// What a `RowLocator` may write for one block of ids.
struct LocatorRoom {
  Index ids[index_block];
  const std::byte* addresses[index_block];
};

/// Says where the rows of the ids at some positions lie, and which ids those are. The positions up
/// to `end` come next. It gets at most `most_ids` at a time, and each costs it as much as reading
/// `search_bytes`.
template <class Locator>
concept RowLocator =
    requires(const Locator& locate, Range positions, Index end, LocatorRoom& room) {
      { locate(positions, end, room) } -> std::same_as<PickedRows<typename Locator::Element>>;
      { Locator::most_ids } -> std::convertible_to<Index>;
      { Locator::search_bytes } -> std::convertible_to<Index>;
    };

/// The `RowLocator` of a tensor.
template <class S>
struct RowsOfIds {
  using Element = S;
  static constexpr Index most_ids = max_index;
  static constexpr Index search_bytes = 0;

  PickedRows<S> operator()(Range positions, Index end, LocatorRoom& /*room*/) const {
    return {.table = table,
            .ids = ids.values + positions.begin,
            .rules = ids.rules,
            .all_held = holds_all(ids.rules, ids.values, positions),
            .known = end - positions.begin};
  }

  Matrix<const S> table;
  ResolvedIds ids;
};

/// Takes bags through the pooling kernel, a block at a time.
template <RowLocator Locator, class To>
struct BagPooler {
  void operator()(Range part, int /*worker*/) const {
    for (Range block{part.begin, part.begin}; block.end < part.end; block.begin = block.end) {
      const auto is_too_long = [&](Index more) {
        return bags.runs.items_of({block.begin, block.begin + more + 2}).size() > Locator::most_ids;
      };
      block.end += 1 + first_where(lesser(part.end - block.begin, index_block) - 1, is_too_long);
      const Range positions = bags.runs.items_of(block);
      if (positions.size() <= Locator::most_ids) {
        pool(block, positions, bags.runs.start(part.end), bags.mean);
      } else if constexpr (Locator::most_ids < max_index) {
        pool_long_bag(block.begin, positions);
      }
    }
  }

  void pool_long_bag(Index bag, Range all) const {
    Index length = 0;
    for (Index first = all.begin; first < all.end; first += Locator::most_ids) {
      const Range piece{first, lesser(first + Locator::most_ids, all.end)};
      length += pool({bag, bag + 1}, piece, all.end, /*divides=*/false);
    }
    for (Index column = 0; bags.mean && column < columns; ++column) {
      *output.at(bag, column) /= static_cast<To>(greater(length, 1));
    }
  }

  /// Pools those ids of the bags that lie at `positions`, and adds to the output if some came
  /// before. Returns how many of the first bag's count in a mean.
  Index pool(Range block, Range positions, Index end, bool divides) const {
    LocatorRoom room;
    Index starts[index_block + 1];
    Index lengths[index_block];
    const auto source = locate(positions, end, room);
    starts[0] = lengths[0] = 0;
    for (Index bag = 1; bags.runs.starts != nullptr && bag <= block.size(); ++bag) {
      starts[bag] = lesser(bags.runs.starts[block.begin + bag], positions.end) - positions.begin;
    }
    const Ragged runs{bags.runs.starts != nullptr ? starts : counting.values, block.size()};
    for (Index bag = 0; bags.mean && bag < runs.count; ++bag) {
      lengths[bag] = bags.length(source.ids, runs[bag]);
    }
    run_kernel(PoolRows<typename Locator::Element, To>{
        .segments = runs.count,
        .columns = columns,
        .source = source,
        .weights = bags.weights != nullptr ? bags.weights + positions.begin : nullptr,
        .starts = runs.starts,
        .target = output.from(block.begin, 0),
        .divisors = divides ? lengths : nullptr,
        .accumulate = positions.begin > bags.runs.start(block.begin)});
    return lengths[0];
  }

  const Locator& locate;
  const Bags<Computed<To>>& bags;
  Index columns;
  Matrix<To> output;
};

/// output[b] = the weighted sum or mean of the rows of bag b.
template <RowLocator Locator, class To>
void pool_bags(Workspace& work, const Locator& locate, const Bags<Computed<To>>& bags,
               Index columns, Matrix<To> output) {
  if (columns == 0) return;
  const Index row_bytes =
      bytes_across(static_cast<const typename Locator::Element*>(nullptr), columns);
  for_runs_of_rows(work, bags.runs, row_bytes + Locator::search_bytes, /*write_cost=*/1,
                   BagPooler<Locator, To>{locate, bags, columns, output});
}

}  // namespace rankops::detail
