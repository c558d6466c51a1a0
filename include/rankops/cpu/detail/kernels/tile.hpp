// The register tile behind every matrix product.
#pragma once

#include "rankops/cpu/detail/kernels/lanes.hpp"

namespace rankops::detail::inline RANKOPS_ISA {

inline constexpr int max_tile_vectors = vector_registers == 32 ? 4 : 3;

/// As many rows as leave registers for one row of B and one element of A. Past 8 the pointers to
/// the rows of A would spill instead.
constexpr int tile_rows(int vectors) {
  return static_cast<int>(lesser(8, (vector_registers - vectors - 1) / vectors));
}

/// Where the vector that would start at `column` lies in a row of `columns`. The last one moves
/// back to end with the row, and so repeats some lanes of the one before; only a row that is
/// shorter than a vector needs masks.
template <class T>
constexpr Index vector_start(Index column, Index columns) {
  return lesser(column, greater(columns - Lanes<T>::width, 0));
}

/// Some columns of C = bias + A·B, or of C += A·B, in panels that are `vectors` wide. It has no
/// initialisers, because zeroing it would cost a tiny product a third of its time.
template <class T>
struct Panels {
  Index depth;
  Index columns;
  Index vectors;
  const T* b;       // whole vectors, which hold the columns that `vector_start` says
  bool b_in_place;  // its last vector then lies where those columns do, not after the one before
  Index b_row_stride;
  Index b_panel_stride;
  const T* bias;
  T* c;
  Index c_stride;
  const Index* c_index;
  bool accumulate;
};

/// A whose rows lie along the sum.
template <class T>
struct PlainFactor {
  AdjacentRows<const T> rows{};

  template <int Height>
  struct Tile {
    const T* rows[Height];
    [[gnu::always_inline]] T at(int row, Index k) const { return rows[row][k]; }
  };

  template <int Height>
  [[gnu::always_inline]] Tile<Height> tile(Index first) const {
    Tile<Height> result;
    rows.locate(first, result.rows);
    return result;
  }

  /// Long rows, gathered or not, are too many streams for the hardware to find their starts. Short
  /// ones are one stream, which it does not follow far enough ahead.
  template <int Height>
  [[gnu::always_inline]] void prefetch_tile(Index first, Index depth) const {
    const bool is_short = depth * bytes_of<T> < 2 * cache_line;
    if (is_short && rows.index != nullptr) return;
    const Tile<Height> next = tile<Height>(first);
    if (is_short) {
      RANKOPS_UNROLL
      for (int row = 0; row < Height; ++row) prefetch_past(next.rows[row], stream_ahead);
      return;
    }
    RANKOPS_UNROLL
    for (int row = 0; row < Height; ++row) {
      RANKOPS_UNROLL
      for (int line = 0; line < 4; ++line) prefetch_past(next.rows[row], line * cache_line);
    }
  }
};

/// A whose columns lie along the sum: one pointer for each term.
template <class T>
struct TransposedFactor {
  const T* const* terms = nullptr;
  Index first = 0;

  [[gnu::always_inline]] T at(int row, Index k) const { return (terms[k] + first)[row]; }

  template <int Height>
  [[gnu::always_inline]] TransposedFactor tile(Index row) const {
    return {terms, first + row};
  }

  template <int Height>
  void prefetch_tile(Index /*first*/, Index /*depth*/) const {}
};

/// sums += A · B. Each element is one chain of multiply-adds in the order of k, so its bits do not
/// depend on the tile that it falls in.
template <int Height, int Vectors, class T, class Tile>
[[gnu::always_inline]] inline void add_products(typename Lanes<T>::Vector (&sums)[Height][Vectors],
                                                const Tile& a, const T* b, Index b_last,
                                                Index b_stride, Index depth) {
  using L = Lanes<T>;
  const auto add_term = [&](Index k) __attribute__((always_inline)) {
    typename L::Vector b_row[Vectors];
    RANKOPS_UNROLL
    for (int v = 0; v < Vectors; ++v)
      b_row[v] = L::load(b + (v + 1 < Vectors || v == 0 ? v * L::width : b_last));
    b += b_stride;
    RANKOPS_UNROLL
    for (int row = 0; row < Height; ++row) {
      const typename L::Vector element = L::splat(a.at(row, k));
      RANKOPS_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        sums[row][v] = L::multiply_add(element, b_row[v], sums[row][v]);
      }
    }
  };
  // Unrolling costs compile time, so only tiles that do most of the work get it.
  if constexpr (Height == tile_rows(Vectors) || Height * Vectors >= 9) {
    RANKOPS_UNROLL_BY_4
    for (Index k = 0; k < depth; ++k) add_term(k);
  } else {
    for (Index k = 0; k < depth; ++k) add_term(k);
  }
}

/// Rows [begin, end), `Height` at a time and each across all panels. Rows of C may repeat.
template <int Height, int Vectors, class T, class Factor>
[[gnu::noinline]] void multiply_tiles(const Panels<T>& panels, const Factor& factor, Index begin,
                                      Index end) {
  using L = Lanes<T>;
  using Vector = typename L::Vector;
  const Index c_ahead = Vectors == 1 && panels.c_index == nullptr ? stream_ahead : 0;
  for (Index first = begin; first < end; first += Height) {
    if constexpr (Height == tile_rows(Vectors)) {
      if (first + Height < end) factor.template prefetch_tile<Height>(first + Height, panels.depth);
    }
    const auto a = factor.template tile<Height>(first);
    T* c[Height];
    AdjacentRows<T>{panels.c, panels.c_stride, panels.c_index}.locate(first, c);
    const T* b = panels.b;
    for (Index column = 0, columns = panels.columns; column < columns;
         column += Vectors * L::width) {
      const bool masked = Vectors == 1 && columns < L::width;
      const Index last = vector_start<T>(column + (Vectors - 1) * L::width, columns);
      const auto start_of = [&](int v) { return v + 1 < Vectors ? column + v * L::width : last; };
      const auto load = [&](const T* row, int v) __attribute__((always_inline)) {
        return masked ? L::load_first(row, columns) : L::load(row + start_of(v));
      };

      Vector sums[Height][Vectors];
      RANKOPS_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const Vector start = panels.bias != nullptr ? load(panels.bias, v) : L::splat(0);
        RANKOPS_UNROLL
        for (int row = 0; row < Height; ++row) sums[row][v] = start;
      }
      RANKOPS_UNROLL
      for (int row = 0; row < Height; ++row) prefetch_past(c[row] + last, c_ahead);
      add_products(sums, a, b, panels.b_in_place ? last - column : (Vectors - 1) * L::width,
                   panels.b_row_stride, panels.depth);
      b += panels.b_panel_stride;

      const bool accumulate = panels.accumulate;
      RANKOPS_UNROLL
      for (int row = 0; row < Height; ++row) {
        if (accumulate) {
          RANKOPS_UNROLL
          for (int v = 0; v < Vectors; ++v) sums[row][v] += load(c[row], v);
        }
        if (masked) {
          L::store_first(c[row], sums[row][0], columns);
        } else {
          RANKOPS_UNROLL
          for (int v = 0; v < Vectors; ++v) L::store(c[row] + start_of(v), sums[row][v]);
        }
      }
    }
  }
}

/// Rows [begin, end), in the tallest tiles that fit.
template <class T, class Factor>
[[gnu::always_inline]] inline void multiply_panels(const Panels<T>& panels, const Factor& factor,
                                                   Index begin, Index end) {
  with_constant<max_tile_vectors>(
      panels.vectors, [&]<int Vectors>() __attribute__((always_inline)) {
        constexpr int tallest = tile_rows(Vectors);
        // A flat tile has too few sums to hide their latency: share the rest with one full tile.
        auto rest = static_cast<Index>(to_size(end - begin) % tallest);
        if (rest > 0 && rest < tallest - 1 && end - begin > tallest) rest += tallest;
        if (end - rest > begin) multiply_tiles<tallest, Vectors>(panels, factor, begin, end - rest);
        while (rest > 0) {
          const Index height = rest > tallest ? rest / 2 : rest;
          with_constant<tallest>(height, [&]<int Height>() __attribute__((always_inline)) {
            multiply_tiles<Height, Vectors>(panels, factor, end - rest, end - rest + Height);
          });
          rest -= height;
        }
      });
}

}  // namespace rankops::detail
