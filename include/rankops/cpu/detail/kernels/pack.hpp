// Copies B into the order in which the tile reads it: panel by panel, and row by row within each.
#pragma once

#include <utility>

#include "rankops/cpu/detail/kernels/tile.hpp"

namespace rankops::detail::inline RANKOPS_ISA {

/// From a B whose rows are adjacent, a row at a time so that memory is read in order.
template <int Vectors, class T>
void pack_rows(const AdjacentRows<const T> from, Index depth, Index columns, T* to) {
  using L = Lanes<T>;
  constexpr Index width = Vectors * L::width;
  constexpr Index ahead = 12;
  for (Index row = 0; row < depth; ++row, to += width) {
    if (from.index != nullptr && row + ahead < depth) {
      prefetch(from[row + ahead], columns * bytes_of<T>);
    }
    const T* const source = from[row];
    if (Vectors == 1 && columns < L::width) {
      L::store(to, L::load_first(source, columns));
      continue;
    }
    for (Index column = 0; column < columns; column += width) {
      RANKOPS_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const Index start = v + 1 < Vectors ? column + v * L::width
                                            : vector_start<T>(column + v * L::width, columns);
        L::store(to + column * depth + v * L::width, L::load(source + start));
      }
    }
  }
}

/// Transposes squares of 16-byte rows, as many side by side as one register shuffles at once.
template <class T>
struct Transposer {
  static constexpr int side = Lanes<T>::width > 1 ? 16 / sizeof(T) : 1;
  static constexpr int width = Lanes<T>::width;

  /// `side` elements of each of `width` rows become `side` rows of `width`.
  [[gnu::always_inline]] static void run(const T* from, Index from_stride, T* to, Index to_stride) {
    if constexpr (side == 1) {
      *to = *from;
    } else {
      shuffle(from, from_stride, to, to_stride, std::make_integer_sequence<int, width>());
    }
  }

 private:
  template <int... Lane>
  [[gnu::always_inline]] static void shuffle(const T* from, Index from_stride, T* to,
                                             Index to_stride,
                                             std::integer_sequence<int, Lane...> /*lanes*/) {
    using Long [[gnu::vector_size(width * sizeof(T))]] = T;
    Long rows[side];
    RANKOPS_UNROLL
    for (int row = 0; row < side; ++row) {
      rows[row] = side_by_side<width>(from + row * from_stride, side * from_stride,
                                      std::make_integer_sequence<int, width>());
    }
    // Interleaving the upper rows with the lower ones log₂(side) times transposes each square.
    RANKOPS_UNROLL
    for (int round = 0; round < side / 2; ++round) {
      Long mixed[side];
      RANKOPS_UNROLL
      for (int row = 0; row < side / 2; ++row) {
        const Long a = rows[row];
        const Long b = rows[row + side / 2];
        mixed[2 * row] = __builtin_shufflevector(a, b, interleaved(Lane)...);
        mixed[2 * row + 1] = __builtin_shufflevector(a, b, (interleaved(Lane) + side / 2)...);
      }
      RANKOPS_UNROLL
      for (int row = 0; row < side; ++row) rows[row] = mixed[row];
    }
    RANKOPS_UNROLL
    for (int row = 0; row < side; ++row) {
      __builtin_memcpy(to + row * to_stride, &rows[row], sizeof(Long));
    }
  }

  /// `Count` elements, in pieces of `side` that lie `stride` apart.
  template <int Count, int... Lane>
  [[gnu::always_inline]] static auto side_by_side(const T* from, Index stride,
                                                  std::integer_sequence<int, Lane...> /*lanes*/) {
    if constexpr (Count == side) {
      using Piece [[gnu::vector_size(16)]] = T;
      Piece piece;
      __builtin_memcpy(&piece, from, sizeof piece);
      return piece;
    } else {
      constexpr std::make_integer_sequence<int, Count / 2> half;
      return __builtin_shufflevector(
          side_by_side<Count / 2>(from, stride, half),
          side_by_side<Count / 2>(from + Count / 2 / side * stride, stride, half), Lane...);
    }
  }

  static constexpr int interleaved(int lane) {
    return lane / side * side + lane % side / 2 + lane % 2 * width;
  }
};

/// From a B whose column c starts at from + c · stride.
template <class T>
void pack_columns(const T* from, Index stride, Index depth, Index columns, Index vectors, T* to) {
  using L = Lanes<T>;
  using Squares = Transposer<T>;
  const Index width = vectors * L::width;
  const Index lanes = lesser(columns, L::width);
  const Index square_rows = lanes == L::width ? depth - depth % Squares::side : 0;
  for (Index panel = 0; panel < columns; panel += width) {
    for (Index offset = 0; offset < width; offset += L::width) {
      const T* const source = from + vector_start<T>(panel + offset, columns) * stride;
      T* const out = to + panel * depth + offset;
      for (Index lane = 0; lane < L::width; lane += Squares::width) {
        for (Index row = 0; row < square_rows; row += Squares::side) {
          Squares::run(source + lane * stride + row, stride, out + row * width + lane, width);
        }
      }
      for (Index row = square_rows; row < depth; ++row) {
        L::store(out + row * width, L::splat(0));
        for (Index lane = 0; lane < lanes; ++lane) {
          out[row * width + lane] = source[lane * stride + row];
        }
      }
    }
  }
}

}  // namespace rankops::detail
