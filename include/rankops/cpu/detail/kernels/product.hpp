// The two kinds of matrix product that one thread is given, and the scratch that they work in.
#pragma once

#include "rankops/cpu/detail/kernels/lanes.hpp"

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
/// `k` and `as_dots` alone, so its bits do not depend on the rows and columns around it.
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
  bool as_dots = false;         // only for a B whose columns have adjacent elements
  Series series{1, 0, 0, 0, 0};
  Activation activation = Activation::none;  // applied to C at the end
  bool cold = false;  // whether the operands are far away, and worth prefetching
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
  Computed<S>* pack = nullptr;   // pack_size(k, n) elements
  bool as_dots = false;          // for n = 1 and m ≤ 1, where A and B are each adjacent elements
  Series series{1, 0, 0, 0, 0};  // whose `bias` is for `b_total`
  bool cold = false;
  Index later_terms = 0;  // how many more rows of A and B the next job will take
};

inline namespace RANKOPS_ISA {

/// If each load takes a whole cache line, AMD's hardware prefetches well by itself: on a Zen 5,
/// prefetching B costs up to a third, and so does unrolling a loop that walks down it. On an
/// Emerald Rapids, doing both gains up to 30%.
template <class S>
inline constexpr bool loads_whole_lines = Lanes<Computed<S>>::width * bytes_of<S> >= cache_line;

/// What a pass over B prefetches: from so many bytes after its start, and `step` more for each
/// vector.
struct Ahead {
  Index bytes;
  Index step;
};

/// The last step of every product kernel, which turns sums into elements of C in registers.
struct Ending {
  bool accumulate;
  bool activate;

  /// load_c(i) returns what C holds now in the place of sums[i].
  template <class Sums, int Count, class LoadC>
  [[gnu::always_inline]] void apply(Sums (&sums)[Count], const LoadC& load_c) const {
    if (accumulate) {
      RANKOPS_UNROLL
      for (int at = 0; at < Count; ++at) sums[at] += load_c(at);
    }
    if (activate) {
      RANKOPS_UNROLL
      for (Sums& sum : sums) sum = relu(sum);
    }
  }

  template <class Sums, class LoadC>
  [[gnu::always_inline]] Sums operator()(Sums sum, const LoadC& load_c) const {
    Sums sums[1] = {sum};
    apply(sums, [&](int /*at*/) { return load_c(); });
    return sums[0];
  }

  /// Calls body(this ending) with flags that the compiler knows, so that its loops test none.
  template <class Body>
  [[gnu::always_inline]] void unswitch(const Body& body) const {
    if (accumulate) return body(Ending{true, activate});
    if (activate) return body(Ending{false, true});
    body(Ending{false, false});
  }
};

/// For the sums of `depth` terms from `term` on.
template <class S, class W>
[[gnu::always_inline]] inline Ending ending_of(const Multiply<S, W>& job, Index term, Index depth) {
  return {job.accumulate || term > 0, job.activation == Activation::relu && term + depth == job.k};
}

/// The room for a packed block of B, on every instruction set and in whole cache lines.
template <class T>
constexpr Index packed_size(Index k, Index n) {
  return lesser(k, gemm_depth) * round_up(lesser(n, gemm_width<T>), cache_line / bytes_of<T>);
}

/// The room for that block and then a band of A.
template <class T>
constexpr Index pack_size(Index k, Index n) {
  return packed_size<T>(k, n) + lesser(k, dot_depth) * band_rows;
}

/// Rows in the type of the sums: where they lie, or if they have 16 bits, converted in `buffer`.
template <class T>
[[gnu::always_inline]] inline AdjacentRows<const T> widened(const AdjacentRows<const T>& from,
                                                            Index /*rows*/, Index /*columns*/,
                                                            T* /*buffer*/) {
  return from;
}

template <HalfBits S>
[[gnu::noinline]] AdjacentRows<const float> widened(AdjacentRows<const S> from, Index rows,
                                                    Index columns, float* buffer) {
  const bool one_run = from.is_one_run(columns);
  for (Index row = 0; row < (one_run ? 1 : rows); ++row) {
    const S* const source = from[row];
    float* const target = buffer + row * columns;
    across_row<float>(one_run ? rows * columns : columns, true, [&](auto lanes, Index at) {
      lanes.store(target + at, lanes.load(source + at));
    });
  }
  return {buffer, columns};
}

/// The bias of some columns, as the sums from `term` on start with it: null for all but the first.
template <class S, class W>
[[gnu::always_inline]] inline const Computed<S>* bias_of(const Multiply<S, W>& job, Index term,
                                                         Index first, Index columns,
                                                         Computed<S>* buffer) {
  if (job.bias == nullptr || term > 0) return nullptr;
  return widened(AdjacentRows<const S>{job.bias + first}, 1, columns, buffer).data;
}

}  // namespace
}  // namespace rankops::detail
