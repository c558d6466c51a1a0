// Spreads long sums of matrices over threads without changing their bits.
#pragma once

#include "rankops/cpu/detail/tensors/copy.hpp"

namespace rankops::detail {

/// One task of a `SplitSums`: some terms of one group, for some rows of its result.
template <class T>
struct SumPiece {
  Index group = 0;
  Range terms{};
  Range rows{};
  T* partial = nullptr;  // where the whole result goes; null if the piece has all the terms
};

/// Groups of consecutive terms each sum to a matrix. So that few groups still make many tasks, long
/// ones are cut into pieces, whose number does not depend on the threads. The pieces are summed
/// apart, and then added in order.
template <class T>
class SplitSums {
 public:
  SplitSums(Workspace& work, Index most_terms, Index longest_group, Index rows, Index partial_size)
      : work_(work),
        rows_(rows),
        bands_(greater(1, ceil_div(rows, gemm_width<T>))),
        partial_size_(partial_size),
        partial_stride_(round_up(partial_size, cache_line / bytes_of<T>)),
        spacing_(
            greater(shortest_split_sum, ceil_div(most_terms, ceil_div(split_sum_tasks, bands_)))),
        places_(longest_group < 2 * spacing_ ? 0 : most_terms / spacing_),
        partials_(work.take<T>(places_ * partial_stride_)) {}

  bool may_split() const { return places_ > 0; }

  /// Group g has terms [start_of(g), start_of(g + 1)). Calls sum(piece, worker) in parallel, and
  /// then finish(group, total) for each group that was cut.
  template <std::invocable<Index> StartOf, std::invocable<SumPiece<T>, int> Sum,
            std::invocable<Index, T*> End>
  void run(Index groups, Crew crew, const StartOf& start_of, const Sum& sum, const End& finish) {
    const auto terms_of = [&](Index group) { return Range{start_of(group), start_of(group + 1)}; };
    work_.for_each((groups + places_) * bands_, crew, [&](Index task, int worker) {
      SumPiece<T> piece{.group = task / bands_,
                        .rows = nth_range(task % bands_, gemm_width<T>, rows_)};
      const Index place = piece.group - groups;
      if (place >= 0) {
        piece.group = first_where(
            groups, [&](Index group) { return start_of(group + 1) / spacing_ > place; });
        if (piece.group == groups) return;
      }
      piece.terms = terms_of(piece.group);
      const Range places = places_of(piece.terms);
      if (place < 0 ? places.size() > 0 : place >= places.end) return;
      if (place >= 0) {
        const Index all = piece.terms.size();
        const Range own = nth_range(place - places.begin, ceil_div(all, places.size()), all);
        piece.terms = {piece.terms.begin + own.begin, piece.terms.begin + own.end};
        piece.partial = partial_at(place);
      }
      sum(piece, worker);
    });
    for (Index group = 0; places_ > 0 && group < groups; ++group) {
      const Range places = places_of(terms_of(group));
      if (places.size() > 0) finish(group, add_up(places));
    }
  }

 private:
  /// Where the partial results of a group with these terms are kept: nowhere, if it is not cut.
  Range places_of(Range terms) const {
    if (terms.size() < 2 * spacing_) return {};
    return {terms.begin / spacing_, terms.begin / spacing_ + terms.size() / spacing_};
  }

  T* partial_at(Index place) const { return partials_ + place * partial_stride_; }

  /// Into the first of them.
  T* add_up(Range places) {
    T* const total = partial_at(places.begin);
    const Cycles cost = cycles_to_move(places.size(), partial_size_ * bytes_of<T>);
    work_.for_ranges(partial_size_, cost, [&](Range run) {
      for (Index place = places.begin + 1; place < places.end; ++place) {
        run_kernel(Convert<T, T>{
            1, run.size(), {partial_at(place) + run.begin}, {total + run.begin}, true});
      }
    });
    return total;
  }

  Workspace& work_;
  Index rows_;
  Index bands_;
  Index partial_size_;
  Index partial_stride_;
  Index spacing_;
  Index places_;
  T* partials_;
};

}  // namespace rankops::detail
