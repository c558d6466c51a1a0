// Finds the ids or keys that a rank has to ask of each other one.
#pragma once

#include "rankops/cpu/detail/tables/distinct_ids.hpp"
#include "rankops/cpu/detail/tables/sort.hpp"

namespace rankops::detail {

/// A batch's distinct ids, in the order of their owners, and then of their first appearance.
class IdsByOwner {
 public:
  /// At most `most_distinct` of the ids differ. owner_of(id) is a rank below `nranks`.
  template <std::predicate<Index> IsLeftOut, std::invocable<Index> OwnerOf>
  IdsByOwner(Workspace& work, std::span<const Index> batch, Index most_distinct,
             const IsLeftOut& is_left_out, int nranks, const OwnerOf& owner_of)
      : batch_size_(std::ssize(batch)), starts_(work.take<Index>(Index{nranks} + 1)) {
    const auto distinct_in = [&](Workspace& scratch) {
      return IdNumbering(scratch, batch_size_, most_distinct)(batch.data(), batch_size_,
                                                              is_left_out);
    };
    if (nranks == 1) {
      distinct_ = distinct_in(work);
      starts_[0] = 0;
      starts_[1] = count();
      return;
    }
    Index* const sorted = work.take<Index>(most_distinct);
    Index* const places = work.take<Index>(batch_size_);
    Workspace step = work.for_a_step();
    const DistinctIds found = distinct_in(step);
    sort_by_owner(step, found, most_distinct, nranks, owner_of, sorted, places);
    distinct_ = {found.count, sorted, places};
  }

  Index batch_size() const { return batch_size_; }
  Index count() const { return distinct_.count; }
  const Index* ids() const { return distinct_.ids; }
  const std::uint64_t* keys() const { return reinterpret_cast<const std::uint64_t*>(ids()); }

  /// [P + 1]: where each owner's ids start.
  const Index* starts() const { return starts_; }
  Range of(int owner) const { return {starts_[owner], starts_[owner + 1]}; }

  /// For each id of the batch, its place among `ids()`, or −1 if it was left out.
  const Index* places() const { return distinct_.numbers; }

 private:
  template <class OwnerOf>
  void sort_by_owner(Workspace& work, const DistinctIds& found, Index most, int nranks,
                     const OwnerOf& owner_of, Index* sorted, Index* places) {
    CountingSort sort(work, nranks, 8 * static_cast<Cycles>(most));
    Index* const place_of = work.take<Index>(most + 1) + 1;  // by an id's number
    place_of[-1] = -1;
    const Index* const starts = sort(
        found.count, nranks,
        [ids = found.ids, owner_of](Range range, const auto& emit) {
          for (Index at = range.begin; at < range.end; ++at) emit(owner_of(ids[at]), at);
        },
        [ids = found.ids, sorted, place_of](Index place, Index number) {
          sorted[place] = ids[number];
          place_of[number] = place;
        });
    std::copy_n(starts, nranks + 1, starts_);
    work.for_ranges(batch_size_, static_cast<Cycles>(batch_size_),
                    [numbers = found.numbers, place_of, places](Range range) {
                      for (Index at = range.begin; at < range.end; ++at)
                        places[at] = place_of[numbers[at]];
                    });
  }

  Index batch_size_;
  Index* starts_;
  DistinctIds distinct_;
};

}  // namespace rankops::detail
