// Builds rank_attention's rank_offset from pages and positions, on CUDA.
#pragma once

#include "rankops/cuda/detail/tables/row_groups.cuh"
#include "rankops/ops/rank_attention.hpp"

namespace rankops {
namespace detail::on_gpu {

/// Puts the first item of each page in group 0, and the item at position p in group p. A page can
/// be any length, so an item finds its page's ends and its peers by searching those groups.
struct PageMarks {
  Indices page;
  Indices position;
  Index max_rank;

  __device__ Index position_of(Index item) const {
    return position[item] >= 1 && position[item] <= max_rank ? position[item] : -1;
  }

  __device__ Entry operator()(Index mark) const {
    const Index item = mark / 2;
    if (mark % 2 == 1) return {position_of(item), item};
    const bool starts = item == 0 || page.exact(item - 1).bits != page.exact(item).bits;
    return {starts ? 0 : -1, item};
  }
};

template <std::same_as<PageMarks> Marks>
__global__ void describe_items(Marks marks, RowGroups sorted, Rows<std::uint32_t> lines) {
  const auto entries_before = [&](Index group, Index item) {
    return partition_point(sorted.count, [&](Index at) {
      return sorted.rows(at) < group || (sorted.rows(at) == group && sorted.terms(at) < item);
    });
  };
  for (const auto [item, pair] : ThreadCells(lines.count, lines.width / 2 + 1)) {
    const Index own = marks.position_of(item);
    Index peer = -1;
    if (own > 0 && pair > 0 && pair <= marks.max_rank) {
      const Index next = entries_before(0, item + 1);
      const Index end = sorted.rows(next) == 0 ? sorted.terms(next) : lines.count;
      const Index last = entries_before(pair, end) - 1;
      if (sorted.rows(last) == pair && sorted.terms(last) >= sorted.terms(next - 1)) {
        peer = sorted.terms(last);
      }
    }
    if (pair > 0) lines(item, 2 * pair - 1) = static_cast<std::uint32_t>(peer >= 0 ? pair : -1);
    if (2 * pair < lines.width) {
      lines(item, 2 * pair) = static_cast<std::uint32_t>(pair == 0 ? own : peer);
    }
  }
}

}  // namespace detail::on_gpu

/// Queues the table in which each item with a position in 1..R lists every such item of its page,
/// itself included, as peer number (position − 1); of two at one position, the later. All else is
/// −1. The items of a page must be neighbours.
///
/// All tensors must lie on the context's device until the work has run. A missing tensor or a wrong
/// shape is a `ShapeError`, and nothing is queued.
template <std::same_as<Device> Space = Device>
void build_rank_offset(Cuda& gpu, const BasicBuildRankOffsetArgs<Space>& args) {
  using namespace detail::on_gpu;
  const Index max_rank = detail::check(args);
  Call call(gpu, "build_rank_offset");
  const PageMarks marks{Indices(args.page), Indices(args.position), max_rank};
  const auto lines = rows_of(args.rank_offset);
  call.launch(describe_items<PageMarks>, threads_for(lines.count * (lines.width / 2 + 1)), marks,
              group_rows(call, marks, 2 * lines.count, max_rank + 1), lines);
}

}  // namespace rankops
