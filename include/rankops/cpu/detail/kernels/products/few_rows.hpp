// Products of a few rows with a large B, which is read once and in the order of its memory.
//
// The tile walks down B's columns, and waits for memory unless B is packed first. Here a few
// elements of A are in registers, while B and the sums pass by, the sums from the first cache. Each
// is the same chain as in the tile, and so has the same bits.
#pragma once

#include "rankops/cpu/detail/kernels/products/tile.hpp"

namespace rankops::detail::inline RANKOPS_ISA {

template <ProductKernel K, class S>
class FewRows {
  using T = typename K::Left;
  using L = typename K::L;

 public:
  /// The widest strip of columns whose sums fit.
  static Index widest(Index rows) { return most_few_rows / rows * gemm_width<T>; }

  /// For at least a vector of columns. A line between the rows of sums keeps them in different sets
  /// of the cache.
  template <class Bias>
  FewRows(Index rows, Index columns, const Bias* bias)
      : rows_(rows), columns_(columns), stride_(round_up(columns, line) + line) {
    for (Index column = 0; column < columns; column += L::width) {
      const auto start = bias != nullptr ? L::load(bias + start_of(column)) : L::splat(0);
      for (Index row = 0; row < rows; ++row) L::store(sums_ + row * stride_ + column, start);
    }
  }

  /// The rows of `a` hold words.
  void add_products(AdjacentRows<const T> a, AdjacentRows<const S> b, Index terms) {
    const Index passes = ceil_div(rows_, tallest);
    with_constant<tallest>(ceil_div(rows_, passes), [&]<int Height>() {
      constexpr int words = static_cast<int>(lesser(8, (L::registers - 1) / (Height + K::terms)));
      constexpr Index taken = words * K::terms;
      // If the next terms of B follow on in memory, the passes take turns to prefetch them.
      const Index step = b.stride == columns_ ? taken * L::width * bytes_of<S> / passes : 0;
      const Index share = step * ceil_div(columns_, L::width);
      const Index tall_passes = rows_ - passes * (Height - 1);
      Index k = 0;
      for (; k + taken <= terms; k += taken) {
        Ahead ahead{taken * b.stride * bytes_of<S>, step};
        for (Index pass = 0, row = 0; pass < passes; ++pass, ahead.bytes += share) {
          if (pass < tall_passes) {
            add_terms<Height, words>(a, row, k, K::terms, b, ahead);
            row += Height;
          } else if constexpr (Height > 2) {
            add_terms<Height - 1, words>(a, row, k, K::terms, b, ahead);
            row += Height - 1;
          }
        }
      }
      for (; k < terms; k += K::terms) {
        for (Index row = 0; row < rows_; ++row) {
          add_terms<1, 1>(a, row, k, lesser(K::terms, terms - k), b, {0, 0});
        }
      }
    });
  }

  /// Rows of C may repeat.
  void store(AdjacentRows<T> c, Store how) {
    for (Index row = 0; row < rows_; ++row) {
      const T* const sums = sums_ + row * stride_;
      T* const out = c[row];
      const auto result = [&](Index column) {
        return how(L{}, L::load(sums + column), [&] { return L::load(out + start_of(column)); });
      };
      const Index last = round_up(columns_, L::width) - L::width;
      const auto overlapping = result(last);  // before the lanes that it repeats are added to
      for (Index column = 0; column < last; column += L::width) {
        L::store(out + column, result(column));
      }
      L::store(out + start_of(last), overlapping);
    }
  }

 private:
  static constexpr Index line = cache_line / bytes_of<T>;
  static constexpr int tallest = loads_whole_lines<K, S> ? 1 : 4;

  Index start_of(Index column) const { return vector_start<L>(column, columns_); }

  /// One pass along `Words` words of B from term `k` on, for `Height` rows of A. A single word has
  /// `count` terms.
  template <int Height, int Words>
  [[gnu::noinline]] void add_terms(const AdjacentRows<const T>& a, Index first, Index k,
                                   Index count, const AdjacentRows<const S>& b, Ahead ahead) {
    typename L::Vector factors[Height][Words];
    RANKOPS_UNROLL
    for (int row = 0; row < Height; ++row) {
      const T* const own = a[first + row] + k / K::terms;
      RANKOPS_UNROLL
      for (int word = 0; word < Words; ++word) factors[row][word] = K::splat(own + word);
    }
    const Index b_stride = b.stride;
    const S* const b_row = b.data + k * b_stride;
    const Index stride = stride_;
    const Index last = columns_ - L::width;
    T* sums = sums_ + first * stride;
    for (Index column = 0; column < last + L::width; column += L::width, sums += L::width) {
      if constexpr (!loads_whole_lines<K, S>) {
        RANKOPS_UNROLL
        for (Index at = 0; at < Words * K::terms * L::width * bytes_of<S>; at += cache_line) {
          prefetch_past(b_row, ahead.bytes + at);
        }
        ahead.bytes += ahead.step;
      }
      const S* const from = b_row + lesser(column, last);
      typename L::Vector words[Words];
      RANKOPS_UNROLL
      for (int word = 0; word < Words; ++word) {
        const S* rows[K::terms];
        AdjacentRows<const S>{from, b_stride}.locate(word * K::terms, rows);
        words[word] = K::across(L{}, rows, Words > 1 ? K::terms : count, 0);
      }
      RANKOPS_UNROLL
      for (int row = 0; row < Height; ++row) {
        typename L::Vector sum = L::load(sums + row * stride);
        RANKOPS_UNROLL
        for (int word = 0; word < Words; ++word) sum = K::dot(sum, factors[row][word], words[word]);
        L::store(sums + row * stride, sum);
      }
    }
  }

  alignas(cache_line) T sums_[most_few_rows * (gemm_width<T> + 2 * line)];
  Index rows_;
  Index columns_;
  Index stride_;
};

}  // namespace rankops::detail
