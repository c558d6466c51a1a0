// The second stage: groups the ids that stand for one row, with one radix sort.
#pragma once

#include <atomic>
#include <bit>

#include "rankops/cpu/detail/tables/resolve.hpp"
#include "rankops/cpu/detail/tables/sort.hpp"

namespace rankops::detail {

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
      : work_(work),
        ids_(ids),
        digit_(digit_bits(ids.count, ids.rules.rows)),
        sort_(work, (Index{1} << digit_) + 1, 8 * static_cast<Cycles>(ids.count)),
        sorted_(work.take<Entry>(ids.count)),
        spare_(work.take<Entry>(ids.count)),
        members_(work.take<Index>(ids.count)),
        rows_(work.take<Index>(lesser(ids.count, ids.rules.rows))),
        starts_(work.take<Index>(lesser(ids.count, ids.rules.rows) + 1)),
        groups_before_(work.take<Index>(sort_.parts() + 1)) {}

  RowGroups operator()(const Index* labels) {
    if (ids_.used.size() == 0) return group(0);
    const Index mask = (Index{1} << digit_) - 1;
    const Index kept = pass(ids_.used.size(), [ids = ids_, labels, mask](Index item) {
      const Index at = ids.used.begin + item;
      if (!ids.rules.holds(ids.values[at])) return Keyed{mask + 1, {}};  // after all rows
      const Index row = ids.values[at] - ids.rules.start;
      const Index label = labels != nullptr ? labels[at] : at;
      return Keyed{row & mask, {static_cast<Word>(row), static_cast<Word>(label)}};
    });
    for (Index done = digit_; done < bits_of(bits_in_use_); done += digit_) {
      pass(kept, [entries = sorted_, done, mask](Index at) {
        return Keyed{static_cast<Index>(entries[at].row >> done) & mask, entries[at]};
      });
    }
    return group(kept);
  }

 private:
  struct Entry {
    Word row;
    Word label;
  };

  struct Keyed {
    Index key;
    Entry entry;
  };

  static Index bits_of(Index value) { return static_cast<Index>(std::bit_width(to_size(value))); }

  // The passes take equally many bits, and fewer if there are few ids.
  static Index digit_bits(Index ids, Index rows) {
    const Index row_bits = bits_of(greater(rows - 1, 1));
    return ceil_div(row_bits,
                    ceil_div(row_bits, lesser(most_digit_bits, greater(4, bits_of(ids) - 2))));
  }

  template <int Count, class Item>
  [[gnu::always_inline]] static void move(const Item& item, Index first, Index* next, Entry* to) {
    Keyed keyed[Count];
    Index places[Count];
    RANKOPS_UNROLL
    for (int k = 0; k < Count; ++k) keyed[k] = item(first + k);
    RANKOPS_UNROLL
    for (int k = 0; k < Count; ++k) places[k] = next[keyed[k].key]++;
    RANKOPS_UNROLL
    for (int k = 0; k < Count; ++k) {
      to[places[k]] = keyed[k].entry;
      // The keys' runs are too many for the processor to see that each is written in order.
      __builtin_prefetch(to + places[k] + cache_line / bytes_of<Entry>, 1);
    }
  }

  /// Sorts the entries of item(0 .. count) by key. Returns how many lie before the last key.
  template <class Item>
  Index pass(Index count, const Item& shared_item) {
    const auto count_keys = [&](Range part, Index* counts) {
      const Item item = shared_item;
      Word used = 0;
      for (Index at = part.begin; at < part.end; ++at) {
        const Keyed keyed = item(at);
        used |= keyed.entry.row;
        ++counts[keyed.key];
      }
      bits_in_use_ |= static_cast<Index>(used);
    };
    const auto place_entries = [&](Range part, Index* next) {
      const Item item = shared_item;
      Entry* const to = spare_;
      Index at = part.begin;
      for (; at + sorted_together <= part.end; at += sorted_together) {
        move<sorted_together>(item, at, next, to);
      }
      for (; at < part.end; ++at) move<1>(item, at, next, to);
    };
    const Index last_key = Index{1} << digit_;
    const Index kept = sort_.in_parts(count, last_key + 1, count_keys, place_entries)[last_key];
    std::swap(sorted_, spare_);
    return kept;
  }

  /// Each task takes whole groups, and first counts them if another comes after it.
  RowGroups group(Index kept) const {
    const int parts = sort_.parts();
    const auto first_of = [&](Index part) {
      const Index even = lesser(part * ceil_div(kept, parts), kept);
      if (even == kept) return kept;
      return first_where(even, [&](Index at) { return sorted_[at].row == sorted_[even].row; });
    };
    const auto entries_of = [&](Index part) { return Range{first_of(part), first_of(part + 1)}; };
    groups_before_[0] = starts_[0] = 0;
    work_.for_each(parts - 1, parts, [&](Index part, int /*worker*/) {
      groups_before_[part + 1] = count_groups(entries_of(part));
    });
    for (Index part = 1; part < parts; ++part) groups_before_[part] += groups_before_[part - 1];
    work_.for_each(parts, parts, [&](Index part, int /*worker*/) {
      const Index end = write_groups(entries_of(part), groups_before_[part]);
      if (part + 1 == parts) groups_before_[parts] = end;
    });
    return {.count = groups_before_[parts], .rows = rows_, .starts = starts_, .members = members_};
  }

  Index count_groups(Range entries) const {
    Index count = entries.size() > 0 ? 1 : 0;
    for (Index at = entries.begin + 1; at < entries.end; ++at) {
      count += sorted_[at].row != sorted_[at - 1].row ? 1 : 0;
    }
    return count;
  }

  // Without a branch: each entry is written as the last of its group, and the true last stays.
  Index write_groups(Range entries, Index count) const {
    for (Index at = entries.begin, previous = -1; at < entries.end; ++at) {
      const Entry entry = sorted_[at];
      const auto row = static_cast<Index>(entry.row);
      count += row != std::exchange(previous, row) ? 1 : 0;
      members_[at] = static_cast<Index>(entry.label);
      rows_[count - 1] = row;
      starts_[count] = at + 1;
    }
    return count;
  }

  Workspace& work_;
  ResolvedIds ids_;
  Index digit_;
  CountingSort sort_;
  Entry* sorted_;
  Entry* spare_;
  Index* members_;
  Index* rows_;
  Index* starts_;
  Index* groups_before_;  // each task's, and then all
  std::atomic<Index> bits_in_use_ = 0;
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

/// For a list of rows and −1, used from its start. Rows that ascend, as a sparse backward pass
/// leaves them, are groups already.
inline RowGroups group_listed_rows(Workspace& work, const ResolvedIds& rows) {
  for (Index at = 0, previous = -1; at < rows.used.end; previous = rows.values[at++]) {
    if (rows.values[at] <= previous) return group_rows(work, rows);
  }
  // Takes the scratch that other rows would need.
  group_rows(work, {rows.values, rows.count, {}, rows.rules});
  return {.count = rows.used.end, .rows = rows.values};
}

}  // namespace rankops::detail
