// The second stage: groups the ids that stand for one row, with one radix sort.
#pragma once

#include <atomic>
#include <bit>

#include "rankops/cpu/detail/tables/resolve.hpp"
#include "rankops/cpu/detail/tables/sort.hpp"

namespace rankops::detail::inline RANKOPS_ISA {

/// Group g is the row rows[g], and has members[starts[g] .. starts[g + 1]), in the order of their
/// ids. Without `starts` its one member is g, and without `rows` its row is g.
struct RowGroups {
  Index count = 0;
  const Index* rows = nullptr;  // ascending
  const Index* starts = nullptr;
  const Index* members = nullptr;
};

/// A radix sort over the bits that a shard's rows use. A Word holds any row and any label.
template <class Word>
class RowSort {
 public:
  RowSort(Workspace& work, const ResolvedIds& ids)
      : ids_(ids),
        digit_(digit_bits(ids.count, ids.rules.rows)),
        sort_(work, Index{1} << digit_, 8 * static_cast<Cycles>(ids.count)),
        sorted_(work.take<Entry>(ids.count)),
        spare_(work.take<Entry>(ids.count)),
        members_(work.take<Index>(ids.count)),
        rows_(work.take<Index>(lesser(ids.count, ids.rules.rows) + 1)),
        starts_(work.take<Index>(lesser(ids.count, ids.rules.rows) + 1)) {}

  RowGroups operator()(const Index* labels) {
    const Index keys = Index{1} << digit_;
    std::atomic<Index> bits_in_use = 0;
    const auto visit_ids = [&](Range part, const auto& emit) {
      const ResolvedIds ids = ids_;
      const Index* const label_at = labels;
      const Index mask = keys - 1;
      Index used = 0;
      for (Index at = ids.used.begin + part.begin, end = at + part.size(); at < end; ++at) {
        const Index id = ids.values[at];
        if (!ids.rules.holds(id)) continue;
        const Index row = id - ids.rules.start;
        used |= row;
        emit(row & mask, Entry{static_cast<Word>(row),
                               static_cast<Word>(label_at != nullptr ? label_at[at] : at)});
      }
      bits_in_use |= used;
    };
    const Index kept = sort_(ids_.used.size(), keys, visit_ids, Place{sorted_})[keys];
    for (Index done = digit_; done < bits_of(bits_in_use); done += digit_) {
      const auto visit_entries = [&](Range part, const auto& emit) {
        const Index shift = done;
        const Index mask = keys - 1;
        for (const Entry *entry = sorted_ + part.begin, *end = sorted_ + part.end; entry < end;
             ++entry) {
          emit(static_cast<Index>(entry->row >> shift) & mask, *entry);
        }
      };
      sort_(kept, keys, visit_entries, Place{spare_});
      std::swap(sorted_, spare_);
    }
    return group(kept);
  }

 private:
  struct Entry {
    Word row;
    Word label;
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
  RowGroups group(Index kept) const {
    Index count = 0;
    for (Index at = 0, previous = -1; at < kept; ++at) {
      const Entry entry = sorted_[at];
      const auto row = static_cast<Index>(entry.row);
      members_[at] = static_cast<Index>(entry.label);
      rows_[count] = row;
      starts_[count] = at;
      count += row != std::exchange(previous, row) ? 1 : 0;
    }
    starts_[count] = kept;
    return {.count = count, .rows = rows_, .starts = starts_, .members = members_};
  }

  ResolvedIds ids_;
  Index digit_;
  CountingSort sort_;
  Entry* sorted_;
  Entry* spare_;
  Index* members_;
  Index* rows_;
  Index* starts_;
};

/// Leaves out the ids of no row. A member is labels[position], which lies below `label_count`, or
/// else the position itself.
inline RowGroups group_rows(Workspace& work, const ResolvedIds& ids, const Index* labels = nullptr,
                            Index label_count = 0) {
  constexpr Index narrow = Index{1} << 32U;
  if (greater(ids.rules.rows, greater(ids.count, label_count)) <= narrow) {
    return RowSort<std::uint32_t>(work, ids)(labels);
  }
  return RowSort<std::uint64_t>(work, ids)(labels);
}

/// For a list of rows and −1. If the rows ascend and only −1 follows, as a sparse backward pass
/// leaves them, they are groups already.
inline RowGroups group_listed_rows(Workspace& work, const Index* rows, Index count,
                                   const IdRules& rules) {
  Index listed = count;
  while (listed > 0 && rows[listed - 1] < 0) --listed;
  for (Index at = 0, previous = -1; at < listed; previous = rows[at++]) {
    if (rows[at] <= previous) return group_rows(work, {rows, count, {0, listed}, rules});
  }
  group_rows(work, {rows, count, {}, rules});  // takes the scratch that other rows would need
  return {.count = listed, .rows = rows};
}

}  // namespace rankops::detail::inline RANKOPS_ISA
