// The counting sort that groups pairs and ids, and the id sort built on it.
#pragma once

#include <atomic>
#include <bit>
#include <utility>

#include "rankops/cpu/detail/runtime/workspace.hpp"
#include "rankops/ops/id_rules.hpp"

namespace rankops::detail::inline RANKOPS_ISA {

/// Stable, so its result does not depend on the number of threads.
class CountingSort {
 public:
  CountingSort(Workspace& work, Index most_keys, Cycles cost)
      : work_(work),
        parts_(work.workers_for(cost)),
        stride_(round_up(most_keys, 8)),
        cursors_(work.take<Index>(parts_ * stride_)),
        starts_(work.take<Index>(most_keys + 1)) {}

  /// visit(range, emit) calls emit(key, entry) for the entries of the items in `range`, the same
  /// each time. Each entry then goes to place(its index in sorted order, entry). Returns where each
  /// key starts, and then the number of entries.
  template <class Visit, class Place>
  const Index* operator()(Index items, Index keys, const Visit& visit, const Place& place) {
    const Index length = ceil_div(items, parts_);
    work_.for_each(parts_, parts_, [&](Index part, int /*worker*/) {
      Index* const counts = cursors_ + part * stride_;
      for (Index key = 0; key < keys; ++key) counts[key] = 0;
      visit(nth_range(part, length, items), [counts](Index key, auto /*entry*/) { ++counts[key]; });
    });
    Index total = 0;
    for (Index key = 0; key < keys; ++key) {
      starts_[key] = total;
      for (Index part = 0; part < parts_; ++part) {
        total += std::exchange(cursors_[part * stride_ + key], total);
      }
    }
    starts_[keys] = total;
    work_.for_each(parts_, parts_, [&](Index part, int /*worker*/) {
      visit(nth_range(part, length, items),
            [place, next = cursors_ + part * stride_](Index key, auto entry) {
              place(next[key]++, entry);
            });
    });
    return starts_;
  }

 private:
  Workspace& work_;
  int parts_;
  Index stride_;
  Index* cursors_;
  Index* starts_;
};

/// The ids of a shard, grouped by row.
struct SortedIds {
  Index count = 0;                   // of different rows
  const Index* rows = nullptr;       // [count], ascending
  const Index* starts = nullptr;     // [count + 1], into `positions`
  const Index* positions = nullptr;  // where each row's ids stand, ascending
};

/// A radix sort over the bits that a shard's rows use. Other shards' ids are left out.
class IdSort {
 public:
  /// Takes the scratch for up to `capacity` ids.
  IdSort(Workspace& work, Index capacity, const IdRules& rules)
      : rules_(rules),
        digit_(digit_bits(capacity, rules.rows)),
        sort_(work, Index{1} << digit_, 8 * static_cast<Cycles>(capacity)),
        sorted_(work.take<Entry>(capacity)),
        spare_(work.take<Entry>(capacity)),
        positions_(work.take<Index>(capacity)),
        rows_(work.take<Index>(lesser(capacity, rules.rows) + 1)),
        starts_(work.take<Index>(lesser(capacity, rules.rows) + 1)) {}

  SortedIds operator()(const Index* ids, Range range) {
    const Index keys = Index{1} << digit_;
    std::atomic<Index> bits_in_use = 0;
    const auto visit_ids = [&](Range part, const auto& emit) {
      const IdRules rules = rules_;
      const Index mask = keys - 1;
      Index used = 0;
      for (Index at = range.begin + part.begin, end = range.begin + part.end; at < end; ++at) {
        const Index row = rules.row_of(ids[at]);
        if (row < 0) continue;
        used |= row;
        emit(row & mask, Entry{row, at});
      }
      bits_in_use |= used;
    };
    const Index kept = sort_(range.size(), keys, visit_ids, Place{sorted_})[keys];
    for (Index done = digit_; done < bits_of(bits_in_use); done += digit_) {
      const auto visit_entries = [&](Range part, const auto& emit) {
        const Index shift = done;
        const Index mask = keys - 1;
        for (const Entry *entry = sorted_ + part.begin, *end = sorted_ + part.end; entry < end;
             ++entry) {
          emit((entry->row >> shift) & mask, *entry);
        }
      };
      sort_(kept, keys, visit_entries, Place{spare_});
      std::swap(sorted_, spare_);
    }
    return group(kept);
  }

 private:
  struct Entry {
    Index row;
    Index position;
  };

  struct Place {
    Entry* entries;
    void operator()(Index at, Entry entry) const { entries[at] = entry; }
  };

  static Index bits_of(Index value) { return static_cast<Index>(std::bit_width(to_size(value))); }

  // Up to 2¹¹ cursors stay in the first cache, and few ids are not worth that many.
  static Index digit_bits(Index ids, Index rows) {
    const Index row_bits = bits_of(greater(rows - 1, 1));
    return ceil_div(row_bits, ceil_div(row_bits, lesser(11, greater(4, bits_of(ids)))));
  }

  // Without a branch: each entry is written as the next row's first, and only a new row stays.
  SortedIds group(Index kept) const {
    Index count = 0;
    for (Index at = 0, previous = -1; at < kept; ++at) {
      const Entry entry = sorted_[at];
      positions_[at] = entry.position;
      rows_[count] = entry.row;
      starts_[count] = at;
      count += entry.row != std::exchange(previous, entry.row) ? 1 : 0;
    }
    starts_[count] = kept;
    return {.count = count, .rows = rows_, .starts = starts_, .positions = positions_};
  }

  IdRules rules_;
  Index digit_;
  CountingSort sort_;
  Entry* sorted_;
  Entry* spare_;
  Index* positions_;
  Index* rows_;
  Index* starts_;
};

/// Calls body(range of segments) in parallel, with about as many rows to read and write in each.
template <std::invocable<Range> Body>
void for_segments(Workspace& work, const Index* starts, Index segments, Index row_bytes,
                  const Body& body) {
  const auto rows_before = [starts](Index segment) {
    return starts[segment] - starts[0] + segment;
  };
  const Index rows = rows_before(segments);
  work.for_ranges(rows, 2 * cycles_to_move(rows, row_bytes), [&](Range range) {
    const Range own{first_where(segments, [&](Index s) { return rows_before(s) >= range.begin; }),
                    first_where(segments, [&](Index s) { return rows_before(s) >= range.end; })};
    if (own.size() > 0) body(own);
  });
}

}  // namespace rankops::detail::inline RANKOPS_ISA
