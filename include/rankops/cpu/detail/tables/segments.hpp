// Shares segments of uneven lengths among threads: bags, and groups of equal rows.
#pragma once

#include "rankops/cpu/detail/tensors/indices.hpp"

namespace rankops::detail {

/// 0, 1, 2, ...: the starts of up to `index_block` segments of one member each.
inline constexpr struct Counting {
  constexpr Counting() {
    for (Index at = 0; at <= index_block; ++at) values[at] = at;
  }

  Index values[index_block + 1] = {};
} counting;

/// Segment s reads the rows starts[s] .. starts[s + 1], and writes one. Without `starts` it reads
/// one too.
class Segments {
 public:
  /// Writing a segment's row costs as much as reading `write_cost` of them.
  Segments(Workspace& work, const Index* starts, Index count, Index row_bytes, Index write_cost = 1)
      : work_(work),
        starts_(starts),
        count_(count),
        write_cost_(write_cost),
        workers_(static_cast<int>(
            lesser(count, work.workers_for(2 * cycles_to_move(cost_before(count), row_bytes))))) {}

  /// Calls body(range of segments, worker) in parallel, with about the same cost in each range.
  /// There are no more workers than segments.
  template <std::invocable<Range, int> Body>
  void for_each(const Body& body) const {
    if (count_ == 0) return;
    if (workers_ == 1) return body(Range{0, count_}, 0);
    const Index parts = Index{8} * workers_;
    const Index share = ceil_div(cost_before(count_), parts);
    const auto first_of = [&](Index part) {
      return first_where(count_, [&](Index at) { return cost_before(at) >= part * share; });
    };
    work_.for_each(parts, workers_, [&](Index part, int worker) {
      const Range own{first_of(part), first_of(part + 1)};
      if (own.size() > 0) body(own, worker);
    });
  }

 private:
  Index cost_before(Index segment) const {
    return (starts_ != nullptr ? starts_[segment] - starts_[0] : segment) + write_cost_ * segment;
  }

  Workspace& work_;
  const Index* starts_;
  Index count_;
  Index write_cost_;
  int workers_;
};

}  // namespace rankops::detail
