// The counting sort that groups pairs, ids and owners.
#pragma once

#include <utility>

#include "rankops/cpu/detail/runtime/workspace.hpp"

namespace rankops::detail {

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
    return in_parts(
        items, keys,
        [&](Range part, Index* counts) {
          visit(part, [counts](Index key, auto /*entry*/) { ++counts[key]; });
        },
        [&](Range part, Index* next) {
          visit(part, [place, next](Index key, auto entry) { place(next[key]++, entry); });
        });
  }

  /// The same with the caller's own loops. count(range, counts) adds 1 to counts[key] for each
  /// entry, and place(range, next) then puts each at next[key]++.
  template <std::invocable<Range, Index*> Count, std::invocable<Range, Index*> Place>
  const Index* in_parts(Index items, Index keys, const Count& count, const Place& place) {
    const Index length = ceil_div(items, parts_);
    work_.for_each(parts_, parts_, [&](Index part, int /*worker*/) {
      Index* const counts = cursors_ + part * stride_;
      for (Index key = 0; key < keys; ++key) counts[key] = 0;
      count(nth_range(part, length, items), counts);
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
      place(nth_range(part, length, items), cursors_ + part * stride_);
    });
    return starts_;
  }

  int parts() const { return parts_; }

 private:
  Workspace& work_;
  int parts_;
  Index stride_;
  Index* cursors_;
  Index* starts_;
};

}  // namespace rankops::detail
