// Runs of uneven lengths, such as bags, sequences and groups of equal rows, and how threads share
// them.
#pragma once

#include "rankops/cpu/detail/tensors/indices.hpp"
#include "rankops/ops/offset_rules.hpp"

namespace rankops::detail {

/// 0, 1, 2, ...: the starts of up to `index_block` runs of one item each.
inline constexpr struct Counting {
  constexpr Counting() {
    for (Index at = 0; at <= index_block; ++at) values[at] = at;
  }

  Index values[index_block + 1] = {};
} counting;

/// Calls body(range, worker) in parallel for ranges that cover [0, count) and cost about the same.
/// cost_before(i) gives the `Cycles` of all before i. There are no more workers than `count`.
template <std::invocable<Index> CostBefore, std::invocable<Range, int> Body>
void for_ranges_by_cost(Workspace& work, Index count, const CostBefore& cost_before,
                        const Body& body) {
  if (count == 0) return;
  const Cycles total = cost_before(count);
  const auto workers = static_cast<int>(lesser(count, work.workers_for(total)));
  if (workers == 1) return body(Range{0, count}, 0);
  const Index parts = Index{8} * workers;
  const auto first_of = [&](Index part) {
    const Cycles done = total * static_cast<Cycles>(part) / static_cast<Cycles>(parts);
    if (part == parts) return count;
    return first_where(count, [&](Index at) { return cost_before(at) >= done; });
  };
  work.for_each(parts, workers, [&](Index part, int worker) {
    const Range own{first_of(part), first_of(part + 1)};
    if (own.size() > 0) body(own, worker);
  });
}

/// Run r has the items [starts[r], starts[r + 1]). Without `starts` it has the one item r.
struct Ragged {
  Index start(Index run) const { return starts != nullptr ? starts[run] : run; }
  Range operator[](Index run) const { return {start(run), start(run + 1)}; }

  /// The items of several runs.
  Range items_of(Range runs) const { return {start(runs.begin), start(runs.end)}; }

  const Index* starts = nullptr;
  Index count = 0;
};

/// `for_ranges_by_cost` where each run reads a row for each of its items, and then writes one. That
/// costs as much as reading `write_cost` rows.
template <std::invocable<Range, int> Body>
void for_runs_of_rows(Workspace& work, Ragged runs, Index row_bytes, Index write_cost,
                      const Body& body) {
  const auto cost_before = [=](Index run) {
    return 2 * cycles_to_move(runs.items_of({0, run}).size() + write_cost * run, row_bytes);
  };
  for_ranges_by_cost(work, runs.count, cost_before, body);
}

/// Throws an `IndexError` for the first offset that the rules refuse. If `view` is absent, each run
/// has one item.
inline Ragged checked_offsets(Workspace& work, const char* op, const IndexView<Host>& view,
                              const OffsetRules& rules, const OffsetNames& names = {}) {
  if (!view.present()) return {.count = rules.runs};
  const Index* const offsets = read_bits(work, view);
  bool suspect = false;
  run_kernel(AnyBadStep{rules.runs, offsets, rules.items, false, &suspect});
  suspect = suspect || rules.refuses(0, 0, offsets[0]) ||
            rules.refuses(rules.runs, 0, offsets[rules.runs]);
  for (Index at = 0, previous = 0; suspect && at <= rules.runs; previous = offsets[at++]) {
    if (rules.refuses(at, previous, offsets[at])) {
      refuse_offset(op, at, previous, value_at(view, at), rules.items, names);
    }
  }
  return {offsets, rules.runs};
}

}  // namespace rankops::detail
