// Builds rank_attention's rank_offset from pages and positions.
#pragma once

#include "rankops/cpu/detail/tensors/indices.hpp"
#include "rankops/cpu/detail/tensors/staging.hpp"
#include "rankops/ops/rank_attention.hpp"

namespace rankops {

namespace detail {

/// Fills the lines of one page's items. Its first line collects the peers that they all share.
inline void describe_page(Range items, const Index* positions, Index max_rank, Index columns,
                          AdjacentRows<std::int32_t> lines) {
  const auto takes_part = [&](Index item) {
    return positions[item] >= 1 && positions[item] <= max_rank;
  };
  const auto clear = [&](std::int32_t* line) {
    for (Index column = 0; column < columns; ++column) line[column] = -1;
  };
  std::int32_t* const shared = lines[items.begin];
  clear(shared);
  for (Index item = items.begin; item < items.end; ++item) {
    if (!takes_part(item)) continue;
    shared[2 * positions[item] - 1] = static_cast<std::int32_t>(positions[item]);
    shared[2 * positions[item]] = static_cast<std::int32_t>(item);
  }
  for (Index item = items.end - 1; item >= items.begin; --item) {
    if (takes_part(item)) {
      std::memmove(lines[item], shared, to_size(columns) * sizeof(std::int32_t));
      lines[item][0] = static_cast<std::int32_t>(positions[item]);
    } else {
      clear(lines[item]);
    }
  }
}

}  // namespace detail

/// Each item with a position in 1..R lists every such item of its page, itself included, as peer
/// number (position − 1); of two at one position, the later. All else is −1.
/// The items of a page must be consecutive. A missing tensor or a wrong shape is a `ShapeError`.
inline void build_rank_offset(Cpu& cpu, const BuildRankOffsetArgs& args) {
  using namespace detail;
  const Index max_rank = check(args);
  const Index items = args.page.size();
  const Index columns = args.rank_offset.shape()[1];
  Workspace work(cpu);
  // Pages are only compared, and may be hashes: read as signed, they keep all 64 bits.
  const Index* const pages =
      read_indices(work, is_uint64(index_type(args.page))
                             ? IndexView<Host>(static_cast<const Index*>(args.page.data()),
                                               args.page.shape(), {args.page.stride(0)})
                             : args.page);
  const Index* const positions = read_indices(work, args.position);
  const StagedOutput<std::int32_t, std::int32_t> output(work, args.rank_offset, Need::unit_stride);
  const AdjacentRows<std::int32_t> lines{output.view().data(), output.view().stride(0)};

  work.for_ranges(items, cycles_to_move(items, columns * 8), [&](Range range) {
    for (Index first = range.begin; first < range.end; ++first) {
      if (first > 0 && pages[first - 1] == pages[first]) continue;
      Index end = first + 1;
      while (end < items && pages[end] == pages[first]) ++end;
      describe_page({first, end}, positions, max_rank, columns, lines);
    }
  });
  output.commit();
}

}  // namespace rankops
