// What a product kernel declares, and the kernel for float and double.
#pragma once

#include "rankops/cpu/detail/kernels/products/jobs.hpp"

namespace rankops::detail::inline RANKOPS_ISA {

/// A kernel multiplies *words*, each of which holds `terms` neighbours along the sum. It broadcasts
/// a word of A against a vector of B's words, one for each column. Its tiles, and so the packed
/// layout of B, follow from this declaration, and never from the batch.
template <class K>
concept ProductKernel =
    requires(typename K::Sums sums, const typename K::Left* a, const typename K::Right* b) {
      typename K::L;  // the lanes of C
      { K::terms } -> std::convertible_to<Index>;
      { K::spare_registers } -> std::convertible_to<int>;  // beside the sums and a row of B
      { K::dot(sums, K::splat(a), K::load(b)) } -> std::same_as<typename K::Sums>;
    };

/// Its `dot` is a chain of several instructions, and also comes in two halves.
template <class K>
concept DotsInHalves = requires { &K::begin_dot, &K::end_dot; };

/// How many vectors wide K's widest tile is. A panel of B is as wide as its tile. Dots in halves
/// read B from memory, so their tile is the one with the fewest broadcasts.
template <ProductKernel K>
inline constexpr int widest_tile = K::L::registers == 32 || DotsInHalves<K> ? 4 : 3;

template <ProductKernel K>
inline constexpr Index panel_columns = widest_tile<K> * K::L::width;

/// As many rows as the registers hold. Past 8 the pointers to the rows of A would spill instead.
template <ProductKernel K>
constexpr int tallest_tile(int vectors) {
  return static_cast<int>(lesser(8, (K::L::registers - vectors - K::spare_registers) / vectors));
}

/// One term in a word, and one multiply-add for it. Packed weights may have 16 bits.
template <class T, class Packed = T>
struct FloatKernel {
  using L = Lanes<T>;
  using Left = T;
  using Right = Packed;
  using Sums = typename L::Vector;
  static constexpr Index terms = 1;
  static constexpr int spare_registers = 1;

  [[gnu::always_inline]] static Sums splat(const T* word) { return L::splat(*word); }
  [[gnu::always_inline]] static Sums load(const Packed* words) { return L::load(words); }
  [[gnu::always_inline]] static Sums dot(Sums sums, Sums a, Sums b) {
    return L::multiply_add(a, b, sums);
  }

  // A kernel that also serves weights that are not packed has the members from here on.

  /// Words whose terms are all 1.
  [[gnu::always_inline]] static Sums ones() { return L::splat(1); }

  /// The words of adjacent columns, from the first `count` of `terms` rows, and from zeros.
  template <class AnyLanes, class S>
  [[gnu::always_inline]] static Sums across(AnyLanes lanes, const S* const* rows, Index /*count*/,
                                            Index column) {
    return lanes.load(rows[0] + column);
  }

  /// A vector of words from adjacent terms: from all that it holds, or from fewer and zeros.
  template <class S>
  [[gnu::always_inline]] static Sums along(const S* from) {
    return L::load(from);
  }

  template <class S>
  [[gnu::always_inline]] static Sums along(const S* from, Index count) {
    return L::load_first(from, count);
  }
};

/// Rows of `terms` adjacent terms as rows of words: where they lie if that can be, else in
/// `buffer`.
template <ProductKernel K, class S, class T = typename K::Left>
[[gnu::always_inline]] inline AdjacentRows<const T> as_words(const AdjacentRows<const S>& from,
                                                             Index rows, Index terms, T* buffer) {
  if constexpr (std::same_as<S, T>) {
    return from;
  } else {
    const auto address = static_cast<Index>(reinterpret_cast<std::uintptr_t>(from.data));
    if (K::terms * sizeof(S) == sizeof(T) && address % bytes_of<T> == 0 &&
        (terms | from.stride) % K::terms == 0) {
      return {reinterpret_cast<const T*>(from.data), from.stride / K::terms, from.index};
    }
    return copy_words(K(), from, rows, terms, buffer);
  }
}

template <ProductKernel K, class S, class T>
[[gnu::noinline]] AdjacentRows<const T> copy_words(K /*kernel*/, const AdjacentRows<const S> from,
                                                   Index rows, Index terms, T* buffer) {
  using L = typename K::L;
  constexpr Index step = K::terms * L::width;
  const Index words = ceil_div(terms, K::terms);
  const bool one_run = from.is_one_run(words * K::terms) && terms % K::terms == 0;
  const Index length = one_run ? rows * terms : terms;
  for (Index row = 0; row < (one_run ? 1 : rows); ++row) {
    const S* source = from[row];
    T* target = buffer + row * words;
    Index left = length;
    for (; left >= step; left -= step, source += step, target += L::width) {
      L::store(target, K::along(source));
    }
    const Index last_words = ceil_div(left, K::terms);
    if (last_words == L::width) {
      L::store(target, K::along(source, left));
    } else if (last_words > 0) {
      L::store_first(target, K::along(source, left), last_words);
    }
  }
  return {buffer, words};
}

/// If each load takes a whole cache line, AMD's hardware prefetches well by itself: on a Zen 5,
/// prefetching B costs up to a third, and so does unrolling a loop that walks down it. On an
/// Emerald Rapids, doing both gains up to 30%.
template <ProductKernel K, class S = typename K::Right>
inline constexpr bool loads_whole_lines = K::L::width * bytes_of<S> >= cache_line;

}  // namespace rankops::detail
