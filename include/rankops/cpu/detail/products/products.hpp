// Spreads matrix products over threads without changing their bits.
#pragma once

#include "rankops/cpu/detail/tensors/copy.hpp"

namespace rankops::detail::inline RANKOPS_ISA {

/// Pack buffers, one for each worker.
template <class T>
class PackBuffers {
 public:
  PackBuffers(Workspace& work, int workers, Index size)
      : size_(size), data_(work.take<T>(workers * size)) {}

  T* operator[](int worker) const { return data_ + worker * size_; }

 private:
  Index size_;
  T* data_;
};

/// One task of a `GroupSums`: some terms of one group, for some rows of its result.
template <class T>
struct SumPiece {
  Index group = 0;
  Range terms{};
  Range rows{};
  T* partial = nullptr;  // where the whole result goes; null for the first piece of a group
};

/// Groups of consecutive terms each sum to a matrix. So that few groups still make many tasks, the
/// list of all terms is cut at fixed places, which depend on shapes alone. What follows a cut
/// inside a group is summed apart, and added to the group's result afterwards, in order.
template <class T>
class GroupSums {
 public:
  /// `group_terms` is the length of every group, if they have one; cuts then avoid short groups.
  GroupSums(Workspace& work, Index most_terms, Index group_terms, Index rows, Index partial_size)
      : work_(work),
        rows_(rows),
        bands_(greater(1, ceil_div(rows, gemm_width<T>))),
        partial_size_(round_up(partial_size, cache_line / bytes_of<T>)) {
    constexpr Index tasks_wanted = 32;
    constexpr Index shortest = 2 * gemm_depth;  // adding a partial result then costs about 2%
    spacing_ = greater(shortest, ceil_div(most_terms, ceil_div(tasks_wanted, bands_)));
    if (group_terms > 0 && 2 * spacing_ > group_terms) spacing_ = greater(most_terms, 1);
    cuts_ = greater(0, most_terms - 1) / spacing_;
    partials_ = work.take<T>(cuts_ * partial_size_);
  }

  /// Group g has terms [start_of(g), start_of(g + 1)). Calls sum(piece, worker) in parallel, and
  /// then merge(group, partial) for each partial result.
  template <class StartOf, class Sum, class Merge>
  void run(Index groups, int workers, const StartOf& start_of, const Sum& sum, const Merge& merge) {
    // The group that a cut falls strictly inside of, or `groups`.
    const auto group_cut_at = [&](Index term) {
      const Index group = first_where(groups, [&](Index g) { return start_of(g + 1) > term; });
      return group < groups && start_of(group) < term ? group : groups;
    };
    work_.for_each((groups + cuts_) * bands_, workers, [&](Index task, int worker) {
      const Index cut = task / bands_ - groups;
      SumPiece<T> piece{.group = task / bands_,
                        .rows = nth_range(task % bands_, gemm_width<T>, rows_)};
      if (cut >= 0) {
        piece.group = group_cut_at((cut + 1) * spacing_);
        if (piece.group == groups) return;
        piece.partial = partials_ + cut * partial_size_;
      }
      const Index begin = cut >= 0 ? (cut + 1) * spacing_ : start_of(piece.group);
      piece.terms = {begin, lesser(start_of(piece.group + 1), (begin / spacing_ + 1) * spacing_)};
      sum(piece, worker);
    });
    for (Index cut = 0; cut < cuts_; ++cut) {
      const Index group = group_cut_at((cut + 1) * spacing_);
      if (group < groups) merge(group, static_cast<const T*>(partials_ + cut * partial_size_));
    }
  }

 private:
  Workspace& work_;
  Index rows_;
  Index bands_;
  Index partial_size_;
  Index spacing_ = 0;
  Index cuts_ = 0;
  T* partials_ = nullptr;
};

/// target += partial, a packed [rows, columns] matrix.
template <class T>
void add_partial(Workspace& work, const T* partial, Index rows, Index columns,
                 AdjacentRows<T> target) {
  copy_view<T, T>(work, {partial, {rows, columns}},
                  {target.data, {rows, columns}, {target.stride, 1}}, true);
}

}  // namespace rankops::detail
