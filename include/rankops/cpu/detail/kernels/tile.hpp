// The register tile behind every matrix product.
#pragma once

#include "rankops/cpu/detail/kernels/lookahead.hpp"
#include "rankops/cpu/detail/kernels/product.hpp"

namespace rankops::detail::inline RANKOPS_ISA {

inline constexpr int max_tile_vectors = vector_registers == 32 ? 4 : 3;

/// As many rows as leave registers for one row of B and one element of A. Past 8 the pointers to
/// the rows of A would spill instead.
constexpr int tile_rows(int vectors) {
  return static_cast<int>(lesser(8, (vector_registers - vectors - 1) / vectors));
}

/// How many vectors wide the tiles for so many rows are. A narrower tile is taller, so a few rows
/// take it if they then pass over B fewer times.
constexpr Index widest_tile(Index rows) {
  constexpr Index taller = tile_rows(max_tile_vectors - 1);
  const bool narrower = max_tile_vectors > 3 && rows <= 2 * taller &&
                        ceil_div(rows, taller) < ceil_div(rows, tile_rows(max_tile_vectors));
  return max_tile_vectors - (narrower ? 1 : 0);
}

/// Where the vector that would start at `column` lies in a row of `columns`. The last one moves
/// back to end with the row, and so repeats some lanes of the one before; only a row that is
/// shorter than a vector needs masks.
template <class T>
constexpr Index vector_start(Index column, Index columns) {
  return lesser(column, greater(columns - Lanes<T>::width, 0));
}

/// Whether so many rows of B, this far apart, stay in the first cache while tiles walk down them.
template <class T>
constexpr bool is_compact(Index depth, Index stride) {
  return depth * magnitude(stride) <= first_cache_room<T>;
}

/// Some columns of C = bias + A·B, or of C += A·B, in panels that are `vectors` wide. The panels
/// lie side by side in one product, or each in the next product of a series. It has no
/// initialisers, because zeroing it would cost a tiny product a third of its time.
template <class T>
struct Panels {
  Index depth;
  Index columns;
  Index vectors;
  const T* b;       // whole vectors, which hold the columns that `vector_start` says
  bool b_in_place;  // its last vector then lies where those columns do, not after the one before
  Index b_row_stride;
  const T* bias;
  T* c;
  Index c_stride;
  const Index* c_index;
  Ending ending;
  Series panels;         // how many, and how far apart
  Index column_step;     // 0 in a series
  Lookahead* lookahead;  // for a transposed A, or null
  bool prefetch_c;       // for a plain A
};

/// A whose rows lie along the sum.
template <class T>
struct PlainFactor {
  static constexpr bool is_transposed = false;
  AdjacentRows<const T> rows{};
  Index first_row = 0;  // the row of C that the first of them belongs to

  static constexpr int tallest(int vectors) { return tile_rows(vectors); }

  template <int Height>
  struct Tile {
    const T* rows[Height];
    [[gnu::always_inline]] T at(int row, Index k) const { return rows[row][k]; }
    [[gnu::always_inline]] void next_term() {}
  };

  template <int Height>
  [[gnu::always_inline]] Tile<Height> tile(Index first) const {
    Tile<Height> result;
    rows.locate(first - first_row, result.rows);
    return result;
  }

  /// The hardware cannot foresee where each long row starts, so the next tile's starts are
  /// prefetched. Short rows form one stream, which it follows, but not far enough ahead.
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
    for (Index at = 0; at < lesser(depth * bytes_of<T>, 4 * cache_line); at += cache_line) {
      RANKOPS_UNROLL
      for (int row = 0; row < Height; ++row) prefetch_past(next.rows[row], at);
    }
  }
};

/// A whose columns lie along the sum.
template <class T>
struct TransposedFactor {
  static constexpr bool is_transposed = true;
  const T* data = nullptr;
  Index stride = 0;     // from term to term
  Index first_row = 0;  // the row of C that the first column belongs to

  /// Its rows need no pointers, so the narrowest tile can have more sums to hide their latency.
  static constexpr int tallest(int vectors) {
    return vectors == 1 && vector_registers == 32 ? 12 : tile_rows(vectors);
  }

  [[gnu::always_inline]] T at(int row, Index /*k*/) const { return data[row]; }
  [[gnu::always_inline]] void next_term() { data += stride; }

  template <int Height>
  [[gnu::always_inline]] TransposedFactor tile(Index first) const {
    return {data + (first - first_row), stride};
  }

  /// A tile that enters a new cache line does so in every term, and would wait for each in turn.
  template <int Height>
  [[gnu::always_inline]] void prefetch_tile(Index first, Index depth) const {
    const Index column = first - first_row;
    if (!loads_whole_lines<T> || column % (cache_line / bytes_of<T>) >= Height) return;
    for (Index k = 0; k < depth; ++k) prefetch_past(data + k * stride + column, cache_line);
  }
};

/// sums += A · B, over A's terms [begin, end). Each element is one chain of multiply-adds in the
/// order of k, so its bits do not depend on the tile that it falls in.
template <int Height, int Vectors, class T, class Tile>
[[gnu::always_inline]] inline void add_products(typename Lanes<T>::Vector (&sums)[Height][Vectors],
                                                Tile a, const T* b, Index b_last, Index b_stride,
                                                Index begin, Index end, bool prefetch_b) {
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
    a.next_term();
  };
  if constexpr (loads_whole_lines<T> && Vectors >= 3 && Height > 1) {
    if (prefetch_b) {
      RANKOPS_UNROLL_BY_2
      for (Index k = begin; k < end; ++k) {
        RANKOPS_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          prefetch_past(b, terms_ahead * b_stride * bytes_of<T> + v * cache_line);
        }
        add_term(k);
      }
      return;
    }
  }
  // Unrolling costs compile time, so only tiles that do most of the work get it.
  if constexpr (!loads_whole_lines<T> && (Height == tile_rows(Vectors) || Height * Vectors >= 9)) {
    RANKOPS_UNROLL_BY_4
    for (Index k = begin; k < end; ++k) add_term(k);
  } else {
    for (Index k = begin; k < end; ++k) add_term(k);
  }
}

/// Rows [begin, end), `Height` at a time and each across all panels. Rows of C may repeat.
template <int Height, int Vectors, class T, class Factor>
[[gnu::noinline]] void multiply_tiles(const Panels<T>& panels, const Factor& factor, Index begin,
                                      Index end) {
  using L = Lanes<T>;
  using Vector = typename L::Vector;
  const Series& step = panels.panels;
  const Index c_ahead = Vectors == 1 && panels.c_index == nullptr ? stream_ahead : 0;
  const bool prefetch_b =
      is_intel_avx512() && (panels.b_in_place || !is_compact<T>(panels.depth, panels.b_row_stride));
  for (Index first = begin; first < end; first += Height) {
    if constexpr (Height == Factor::tallest(Vectors)) {
      if (first + Height < end) factor.template prefetch_tile<Height>(first + Height, panels.depth);
    }
    const auto a = factor.template tile<Height>(first);
    T* c[Height];
    AdjacentRows<T>{panels.c, panels.c_stride, panels.c_index}.locate(first, c);
    const T* b = panels.b;
    Index columns = panels.columns;
    for (Index left = step.count, term = 0, at_c = 0, at_bias = 0; left > 0; --left) {
      const bool masked = Vectors == 1 && columns < L::width;
      const Index last = Vectors == 1 ? 0 : lesser(Vectors * L::width, columns) - L::width;
      const auto start_of = [&](int v) { return v + 1 < Vectors ? v * L::width : last; };
      const auto load = [&](const T* row, int v) __attribute__((always_inline)) {
        return masked ? L::load_first(row, columns) : L::load(row + start_of(v));
      };

      Vector sums[Height][Vectors];
      RANKOPS_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const Vector start = panels.bias != nullptr ? load(panels.bias + at_bias, v) : L::splat(0);
        RANKOPS_UNROLL
        for (int row = 0; row < Height; ++row) sums[row][v] = start;
      }
      if (!Factor::is_transposed && panels.prefetch_c) {
        RANKOPS_UNROLL
        for (int row = 0; row < Height; ++row) {
          prefetch_past(c[row] + at_c + last, c_ahead);
          if (Vectors > 2) prefetch_past(c[row] + at_c, 0);
        }
      }
      if (Factor::is_transposed && panels.lookahead != nullptr) panels.lookahead->step();
      add_products(sums, a, b, panels.b_in_place ? last : (Vectors - 1) * L::width,
                   panels.b_row_stride, term, term + panels.depth, prefetch_b);

      panels.ending.unswitch([&](Ending ending) __attribute__((always_inline)) {
        RANKOPS_UNROLL
        for (int row = 0; row < Height; ++row) {
          T* const out = c[row] + at_c;
          ending.apply(sums[row],
                       [&](int v) __attribute__((always_inline)) { return load(out, v); });
          if (masked) {
            L::store_first(out, sums[row][0], columns);
            continue;
          }
          RANKOPS_UNROLL
          for (int v = 0; v < Vectors; ++v) L::store(out + start_of(v), sums[row][v]);
        }
      });
      if (left == 1) break;
      b += step.b;
      if constexpr (!Factor::is_transposed) term += step.a;
      at_c += step.c;
      at_bias += step.bias;
      columns -= panels.column_step;
    }
  }
}

/// Rows [begin, end), in the tallest tiles that fit.
template <class T, class Factor>
[[gnu::always_inline]] inline void multiply_panels(const Panels<T>& panels, const Factor& factor,
                                                   Index begin, Index end) {
  with_constant<max_tile_vectors>(
      panels.vectors, [&]<int Vectors>() __attribute__((always_inline)) {
        constexpr int tallest = Factor::tallest(Vectors);
        // A very low tile has too few sums to hide their latency. So the rows that are left over
        // join those of the last full tile, and the two halves make a tile each.
        auto rest = static_cast<Index>(to_size(end - begin) % tallest);
        if (rest > 0 && rest < tallest - 1 && end - begin > tallest) rest += tallest;
        if (end - rest > begin) multiply_tiles<tallest, Vectors>(panels, factor, begin, end - rest);
        while (rest > 0) {
          const Index height = rest > tallest ? rest / 2 : rest;
          const Index rows = rest == 2 * height ? rest : height;
          with_constant<tallest>(height, [&]<int Height>() __attribute__((always_inline)) {
            multiply_tiles<Height, Vectors>(panels, factor, end - rest, end - rest + rows);
          });
          rest -= rows;
        }
      });
}

}  // namespace rankops::detail
