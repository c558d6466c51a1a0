// Picks the lanes that a kernel computes with. Kernels are written once, against either kind.
#pragma once

#include "rankops/cpu/detail/kernels/scalar.hpp"

// With rankops::dispatch the vector kernels come compiled, and users' files are spared xsimd.
#if !defined(RANKOPS_DISPATCH) && (defined(__SSE2__) || defined(__aarch64__))
#define RANKOPS_DETAIL_SIMD
#include "rankops/cpu/detail/kernels/instructions/simd.hpp"
#endif

namespace rankops::detail::inline RANKOPS_ISA {

template <class T>
struct WidestLanes {
  using Type = Scalar<T>;
};

#if defined(RANKOPS_DETAIL_SIMD)
template <class T>
  requires std::same_as<T, float> || std::same_as<T, double>
struct WidestLanes<T> {
  using Type = Simd<T>;
};
#endif

template <class T>
using Lanes = typename WidestLanes<T>::Type;

/// The address of an element. Vector lanes are only used on adjacent elements, so they skip the
/// multiplication by the stride.
template <class L, class S>
[[gnu::always_inline]] inline S* element(const Matrix<S>& matrix, Index row, Index column) {
  return L::width > 1 ? matrix.at(row) + column : matrix.at(row, column);
}

/// Lanes L, of which loads and stores touch only the first `count`.
template <class L>
struct FirstLanes : L {
  Index count;

  template <class S>
  [[gnu::always_inline]] typename L::Vector load(const S* from) const {
    return L::load_first(from, count);
  }

  template <class S>
  [[gnu::always_inline]] void store(S* to, typename L::Vector value) const {
    L::store_first(to, value, count);
  }
};

/// Calls step(lanes, column) across a row, with vectors up to its end, so that no result depends on
/// where in a row it lies.
template <class L, class Step>
[[gnu::always_inline]] inline void in_vectors(Index columns, const Step& step) {
  Index column = 0;
  for (; column + L::width <= columns; column += L::width) step(L{}, column);
  if (column < columns) step(FirstLanes<L>{{}, columns - column}, column);
}

/// How many elements `across_row` loads, with masked lanes, whose cache lines are fetched too.
template <class T>
constexpr Index lanes_across(Index columns) {
  return columns % Lanes<T>::width >= fewest_masked ? round_up(columns, Lanes<T>::width) : columns;
}

/// Calls step(lanes, column) across a row: with vectors if its elements are `adjacent`, and with
/// scalars otherwise and for a short rest.
template <class T, class Step>
[[gnu::always_inline]] inline void across_row(Index columns, bool adjacent, const Step& step) {
  using L = Lanes<T>;
  const Index whole = adjacent ? columns - columns % L::width : 0;
  for (Index column = 0; column < whole; column += L::width) step(L{}, column);
  if constexpr (L::width > fewest_masked) {
    if (adjacent && columns - whole >= fewest_masked) {
      return step(FirstLanes<L>{{}, columns - whole}, whole);
    }
  }
  for (Index column = whole; column < columns; ++column) step(Scalar<T>{}, column);
}

/// The sum of term(lanes, column) across a row. A term of zeros must be zero.
template <class T, class Term>
[[gnu::always_inline]] inline T sum_across_row(Index columns, bool adjacent, const Term& term) {
  typename Lanes<T>::Vector vectors = Lanes<T>::splat(0);
  T scalars = 0;
  across_row<T>(columns, adjacent, [&]<class L>(L lanes, Index column) {
    if constexpr (L::width > 1) {
      vectors += term(lanes, column);
    } else {
      scalars += term(lanes, column);
    }
  });
  return Lanes<T>::total(vectors) + scalars;
}

}  // namespace rankops::detail
