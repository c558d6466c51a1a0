// Sums the terms of one group, for a kernel that uses each sum at once.
#pragma once

#include "rankops/cpu/detail/kernels/lanes.hpp"

namespace rankops::detail {

/// Group g is the sum, in order, of weights[k] · rows[members[k]] for k in
/// [starts[g], starts[g + 1]). Its bits are those of the same segment of `PoolRows`.
template <class S>
struct GroupMembers {
  Matrix<const S> rows{};
  const Index* starts = nullptr;
  const Index* members = nullptr;
  const Computed<S>* weights = nullptr;  // 1 when null
  Index last_known = 0;                  // how far `members` may be read ahead
};

inline namespace RANKOPS_ISA {

/// The row that is added some members after the k-th.
template <class S>
[[gnu::always_inline]] inline const S* upcoming_term(const GroupMembers<S>& terms, Index k) {
  return terms.rows.at(terms.members[lesser(k + rows_ahead / 2, terms.last_known)]);
}

/// `Vectors` vectors of the sum, from column `first` on. Of the last, only `lanes` are read.
template <class L, int Vectors, class S>
void sum_group_columns(const GroupMembers<S>& shared_terms, Index group, Index first, Index lanes,
                       Computed<S>* sum) {
  const GroupMembers<S> terms = shared_terms;
  constexpr Index bytes = Vectors * L::width * bytes_of<S>;
  typename L::Vector sums[Vectors];
  RANKOPS_UNROLL
  for (int v = 0; v < Vectors; ++v) sums[v] = L::splat(0);
  for (Index k = terms.starts[group], end = terms.starts[group + 1]; k < end; ++k) {
    if constexpr (L::width > 1) {
      prefetch_lines<ceil_div(bytes, cache_line)>(upcoming_term(terms, k) + first, bytes, true);
    }
    const auto weight = L::splat(terms.weights != nullptr ? terms.weights[k] : 1);
    const S* const from = element<L>(terms.rows, terms.members[k], first);
    RANKOPS_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const S* const part = from + v * L::width;
      const bool whole = v + 1 < Vectors || lanes >= L::width;
      sums[v] =
          L::multiply_add(weight, whole ? L::load(part) : L::load_first(part, lanes), sums[v]);
    }
  }
  RANKOPS_UNROLL
  for (int v = 0; v < Vectors; ++v) L::store(sum + first + v * L::width, sums[v]);
}

/// Writes a group's sum to `sum` in whole vectors, which the loads that follow can take straight
/// from the stores.
template <class S>
[[gnu::noinline]] void sum_group(const GroupMembers<S>& terms, Index group, Index columns,
                                 Computed<S>* sum) {
  using L = Lanes<Computed<S>>;
  if (terms.rows.column_stride != 1) {
    for (Index column = 0; column < columns; ++column) {
      sum_group_columns<Scalar<Computed<S>>, 1>(terms, group, column, 1, sum);
    }
    return;
  }
  for (Index first = 0; first < columns; first += most_summed_vectors * L::width) {
    with_constant<most_summed_vectors>(ceil_div(columns - first, L::width), [&]<int Vectors>() {
      const Index lanes = columns - first - (Vectors - 1) * L::width;
      sum_group_columns<L, Vectors>(terms, group, first, lanes, sum);
    });
  }
}

}  // namespace
}  // namespace rankops::detail
