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
      : batch_size_(std::ssize(batch)),
        distinct_(
            IdNumbering(work, batch_size_, most_distinct)(batch.data(), batch_size_, is_left_out)) {
    if (nranks > 1) {
      sort_by_owner(work, most_distinct, nranks, owner_of);
    } else {
      starts_ = new (work.take<Index>(2)) Index[2]{0, count()};
    }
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
  void sort_by_owner(Workspace& work, Index most, int nranks, const OwnerOf& owner_of) {
    CountingSort sort(work, nranks, 8 * static_cast<Cycles>(most));
    Index* const sorted = work.take<Index>(most);
    Index* const place_of = work.take<Index>(most + 1) + 1;  // by an id's number
    place_of[-1] = -1;
    starts_ = sort(
        count(), nranks,
        [found = ids(), owner_of](Range range, const auto& emit) {
          for (Index at = range.begin; at < range.end; ++at) emit(owner_of(found[at]), at);
        },
        [found = ids(), sorted, place_of](Index place, Index number) {
          sorted[place] = found[number];
          place_of[number] = place;
        });
    distinct_.ids = sorted;
    work.for_ranges(batch_size_, static_cast<Cycles>(batch_size_),
                    [numbers = distinct_.numbers, place_of](Range range) {
                      for (Index at = range.begin; at < range.end; ++at)
                        numbers[at] = place_of[numbers[at]];
                    });
  }

  Index batch_size_;
  DistinctIds distinct_;
  const Index* starts_ = nullptr;
};

}  // namespace rankops::detail
