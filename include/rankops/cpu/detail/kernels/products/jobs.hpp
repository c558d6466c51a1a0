// The matrix products that one thread is given, and the scratch that they work in.
#pragma once

#include "rankops/cpu/detail/kernels/products/ending.hpp"

namespace rankops::detail {

/// Products of one shape, whose operands each lie this far after those of the one before.
struct Series {
  Index count;
  Index a;
  Index b;
  Index c;
  Index bias;
};

/// C [m, n] = bias + A [m, k] · B [k, n], or C += A · B. The order of an element's sum depends on
/// `k`, B's layout and the last two fields alone, and not on the rows and columns around it.
template <class S, class W = S>
struct Multiply {
  Index m = 0;
  Index n = 0;
  Index k = 0;
  AdjacentRows<const S> a{};
  Matrix<const W> b{};  // one of its strides is 1
  AdjacentRows<Computed<S>> c{};
  const S* bias = nullptr;
  bool accumulate = false;
  Computed<S>* pack = nullptr;  // pack_size(k, n), and at least first_cache_room for a series
  Series series{1, 0, 0, 0, 0};
  Destination<S> destination{};
  bool cold = false;     // whether the operands are far away, and worth prefetching
  Index usual_rows = 0;  // m and n, as they would be if the work were not cut into jobs
  Index all_columns = 0;
};

/// C [m, n] = Aᵀ · B, for A [k, m] and B [k, n], and optionally the sum of B's rows.
template <class S>
struct OuterSum {
  Index m = 0;
  Index n = 0;
  Index k = 0;
  AdjacentRows<const S> a{};
  AdjacentRows<const S> b{};
  AdjacentRows<Computed<S>> c{};
  bool accumulate = false;
  Computed<S>* b_total = nullptr;
  bool accumulate_total = false;
  Computed<S>* pack = nullptr;   // pack_size(k, n) elements, and with n = 1 pack_size(k, m + 1)
  Series series{1, 0, 0, 0, 0};  // whose `bias` is for `b_total`
  bool cold = false;
  Index later_terms = 0;  // how many more rows of A and B the next job will take
};

inline namespace RANKOPS_ISA {

/// The room for a packed block of B, in whole cache lines, and for a vector that starts in its last
/// row.
template <class T>
constexpr Index packed_size(Index k, Index n) {
  constexpr Index line = cache_line / bytes_of<T>;
  return round_up(lesser(k, gemm_depth) * lesser(n, gemm_width<T>), line) + line;
}

/// The room for that block and then a band of A.
template <class T>
constexpr Index pack_size(Index k, Index n) {
  return packed_size<T>(k, n) + (lesser(k, dot_depth) + 1) * band_rows;
}

}  // namespace
}  // namespace rankops::detail
