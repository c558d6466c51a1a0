// The exact AUC, of all examples or group by group, on the CPU.
#pragma once

#include <algorithm>
#include <limits>

#include "rankops/cpu/detail/tensors/ragged.hpp"
#include "rankops/cpu/scores.hpp"

namespace rankops {
namespace detail {

/// The AUC of some examples, or −1 without both labels. `sorted` has room for their scores.
template <class Real>
double area_of_group(const Examples<Real>& group, Real* sorted) {
  Real* const end = sorted + group.count;
  Real* ones = end;  // the scores of label 0 go to the front, and the others to the back
  Real* next_zero = sorted;
  for (Index at = 0; at < group.count; ++at) {
    *(group.labels[at] == 0 ? next_zero++ : --ones) = group.logits[at];
  }
  if (ones == sorted || ones == end) return -1;
  std::sort(sorted, ones);
  std::sort(ones, end);
  const Real* below = sorted;
  const Real* not_above = sorted;
  double twice_the_wins = 0;
  for (const Real* one = ones; one != end; ++one) {
    while (below != ones && *below < *one) ++below;
    while (not_above != ones && *not_above <= *one) ++not_above;
    twice_the_wins += static_cast<double>((below - sorted) + (not_above - sorted));
  }
  return twice_the_wins / 2 / static_cast<double>(ones - sorted) / static_cast<double>(end - ones);
}

}  // namespace detail

/// The chance that an example with the label 1 scores above one with the label 0; ties count half.
/// With `offsets` it is the mean of the groups' AUCs, weighted by their sizes, over the groups that
/// have both labels. It is NaN if there is none.
///
/// Throws a `ShapeError` for a missing tensor or a wrong shape, an `IndexError` for bad offsets,
/// and a `ValueError` for a label that is neither 0 nor 1, or a score that is NaN.
template <RealElement T = float>
double area_under_roc(Cpu& cpu, const AreaUnderRocArgs<T>& args) {
  using namespace detail;
  using Real = SumType<T>;
  constexpr const char* op = "area_under_roc";
  check(args);
  Workspace work(cpu);
  const Index count = args.scores.size();
  const Index one_group[] = {0, count};
  const Index groups = args.offsets.present() ? args.offsets.size() - 1 : 1;
  const Ragged runs = args.offsets.present()
                          ? checked_offsets(work, op, args.offsets, {count, groups},
                                            {"offsets", "scores", "groups"})
                          : Ragged{one_group, 1};
  const auto examples =
      checked_examples<Real, T>(work, op, "scores", args.scores, args.labels, {}, Labels::binary);
  Real* const sorted = work.take<Real>(count);
  auto* const areas = work.take<double>(groups);
  constexpr Cycles cycles_to_sort_one = 50;
  work.for_ranges(groups, cycles_to_sort_one * static_cast<Cycles>(count), [&](Range range) {
    for (Index group = range.begin; group < range.end; ++group) {
      const Range own = runs[group];
      areas[group] = area_of_group(part_of(examples, own), sorted + own.begin);
    }
  });
  double mean = 0;
  double weights = 0;
  for (Index group = 0; group < groups; ++group) {
    if (areas[group] < 0) continue;
    const auto size = static_cast<double>(runs[group].size());
    weights += size;
    mean += (areas[group] - mean) * (size / weights);
  }
  return weights > 0 ? mean : std::numeric_limits<double>::quiet_NaN();
}

}  // namespace rankops
