// Shuffles of squares whose rows have 16 bytes, as many side by side as one register holds.
#pragma once

#include <utility>

#include "rankops/cpu/detail/kernels/lanes.hpp"

namespace rankops::detail::inline RANKOPS_ISA {

template <class T>
class Squares {
 public:
  static constexpr int width = Lanes<T>::width;
  static constexpr int side = width > 1 ? 16 / sizeof(T) : 1;

  /// One row of one square.
  using Piece [[gnu::vector_size(side * sizeof(T))]] = T;

  /// With these two, pieces serve as the lanes of a `Store`.
  using Vector = Piece;
  [[gnu::always_inline]] static Piece not_negative(Piece piece) {
    return piece < 0 ? Piece{} : piece;
  }

  [[gnu::always_inline]] static Piece load(const T* from) {
    Piece piece;
    __builtin_memcpy(&piece, from, sizeof piece);
    return piece;
  }

  /// `side` elements of each of `width` rows become `side` rows of `width`.
  [[gnu::always_inline]] static void transpose(const T* from, Index from_stride, T* to,
                                               Index to_stride) {
    Long rows[side];
    RANKOPS_UNROLL
    for (int row = 0; row < side; ++row) {
      rows[row] = side_by_side<width>(from + row * from_stride, side * from_stride, all_lanes);
    }
    // Interleaving the upper rows with the lower ones log₂(side) times transposes each square.
    RANKOPS_UNROLL
    for (int round = 0; round < side / 2; ++round) {
      Long mixed[side];
      RANKOPS_UNROLL
      for (int at = 0; at < side; ++at) {
        const Long upper = rows[at / 2];
        const Long lower = rows[at / 2 + side / 2];
        mixed[at] = at % 2 == 0 ? interleave<0>(upper, lower, all_lanes)
                                : interleave<side / 2>(upper, lower, all_lanes);
      }
      RANKOPS_UNROLL
      for (int row = 0; row < side; ++row) rows[row] = mixed[row];
    }
    RANKOPS_UNROLL
    for (int row = 0; row < side; ++row) {
      __builtin_memcpy(to + row * to_stride, &rows[row], sizeof(Long));
    }
  }

  /// The same for rows of any `length` from `side` on. The last square repeats some elements.
  [[gnu::always_inline]] static void transpose_rows(const T* from, Index from_stride, Index length,
                                                    T* to, Index to_stride) {
    for (; length >= side; length -= side, from += side, to += side * to_stride) {
      transpose(from, from_stride, to, to_stride);
    }
    if (length > 0)
      transpose(from + length - side, from_stride, to + (length - side) * to_stride, to_stride);
  }

  /// The sum of the lanes of each of `side` vectors. All are added up in the same order.
  [[gnu::always_inline]] static Piece totals(const typename Lanes<T>::Vector* vectors) {
    return folded(vectors, [](auto a, auto b) __attribute__((always_inline)) { return a + b; });
  }

  /// The same for any way to combine two vectors, of any width.
  template <class AnyVector, class Combine>
  [[gnu::always_inline]] static Piece folded(const AnyVector* vectors, const Combine& combine) {
    Long rows[side];
    RANKOPS_UNROLL
    for (int row = 0; row < side; ++row) rows[row] = __builtin_bit_cast(Long, vectors[row]);
    RANKOPS_UNROLL
    for (int round = 0; round < side / 2; ++round) {
      const int half = side / 2 >> round;
      RANKOPS_UNROLL
      for (int row = 0; row < half; ++row) {
        rows[row] = combine(interleave<0>(rows[row], rows[row + half], all_lanes),
                            interleave<side / 2>(rows[row], rows[row + half], all_lanes));
      }
    }
    return fold_pieces(rows[0], combine, std::make_integer_sequence<int, width / 2>());
  }

 private:
  using Long [[gnu::vector_size(width * sizeof(T))]] = T;
  static constexpr std::make_integer_sequence<int, width> all_lanes{};

  /// Half of each square's row in `a`, from lane `First` on, alternating with the same half of `b`.
  template <int First, int... Lane>
  [[gnu::always_inline]] static Long interleave(Long a, Long b,
                                                std::integer_sequence<int, Lane...> /*lanes*/) {
    return __builtin_shufflevector(
        a, b, (Lane / side * side + First + Lane % side / 2 + Lane % 2 * width)...);
  }

  /// `Count` elements, in pieces of `side` that lie `stride` apart.
  template <int Count, int... Lane>
  [[gnu::always_inline]] static auto side_by_side(const T* from, Index stride,
                                                  std::integer_sequence<int, Lane...> /*lanes*/) {
    if constexpr (Count == side) {
      return load(from);
    } else {
      constexpr std::make_integer_sequence<int, Count / 2> half;
      return __builtin_shufflevector(
          side_by_side<Count / 2>(from, stride, half),
          side_by_side<Count / 2>(from + Count / 2 / side * stride, stride, half), Lane...);
    }
  }

  /// Combines the halves of `pieces` until one piece is left.
  template <class Pieces, class Combine, int... Lane>
  [[gnu::always_inline]] static Piece fold_pieces(Pieces pieces, const Combine& combine,
                                                  std::integer_sequence<int, Lane...> /*half*/) {
    constexpr int half = sizeof...(Lane);
    if constexpr (half < side) {
      return pieces;
    } else {
      return fold_pieces(combine(__builtin_shufflevector(pieces, pieces, Lane...),
                                 __builtin_shufflevector(pieces, pieces, (Lane + half)...)),
                         combine, std::make_integer_sequence<int, half / 2>());
    }
  }
};

}  // namespace rankops::detail
