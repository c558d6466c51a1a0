// The register tile behind every matrix product.
#pragma once

#include "rankops/cpu/detail/kernels/products/float_kernel.hpp"
#include "rankops/cpu/detail/kernels/products/lookahead.hpp"

namespace rankops::detail::inline RANKOPS_ISA {

/// Where the vector that would start at `column` lies in a row of `columns`. The last one moves
/// back to end with the row, and so repeats some lanes of the one before; only a row that is
/// shorter than a vector needs masks.
template <class L>
constexpr Index vector_start(Index column, Index columns) {
  return lesser(column, greater(columns - L::width, 0));
}

/// Whether so many rows of B, this far apart, stay in the first cache while tiles walk down them.
template <class T>
constexpr bool is_compact(Index depth, Index stride) {
  return depth * magnitude(stride) <= first_cache_room<T>;
}

/// Columns of a block whose panels are all `vectors` wide. Only the last vector may be short.
struct Run {
  Index begin;
  Index end;
  Index vectors;
};

/// What turns integer sums into floats: (start + sum) · row · column. Each array may be read for a
/// vector past its end. Without `rows`, C gets the bits of start + sum.
struct Scales {
  const std::int32_t* starts;  // null for zeros
  const float* rows;
  const float* columns;
};

/// One block of C = bias + A·B, or of C += A·B. It has no initialisers, because zeroing it would
/// cost a tiny product a third of its time.
template <ProductKernel K>
struct Operands {
  using T = typename K::L::Real;

  Index depth;  // in words
  AdjacentRows<const typename K::Left> a;
  Index a_step;  // from word to word, which is not 1 if A is transposed
  /// Packed, B is one panel after another, each row by row and without padding. A panel that is
  /// narrower than a vector is read past its end.
  const typename K::Right* b;
  bool packed;
  Index b_stride;     // if it is not packed
  AdjacentRows<T> c;  // whose rows may repeat
  const T* bias;
  Store store;
  Scales scales;  // for a kernel of integers
  Series series;
  Lookahead* lookahead;  // or null
  bool prefetch_c;
};

template <class K>
concept SumsIntegers = !std::same_as<typename K::Sums, typename K::L::Vector>;

/// Prefetches the `Height` rows of A from `first` on, for the next tile.
template <int Height, class K>
[[gnu::always_inline]] inline void prefetch_rows(const Operands<K>& block, Index first) {
  using Left = typename K::Left;
  const Index bytes = block.depth * bytes_of<Left>;
  if (block.a_step != 1) {
    // A transposed tile that enters a new cache line does so in every term, and would wait for
    // each.
    if (!loads_whole_lines<K> || first % (cache_line / bytes_of<Left>) >= Height) return;
    for (Index k = 0; k < block.depth; ++k) {
      prefetch_past(block.a.data + k * block.a_step + first, cache_line);
    }
    return;
  }
  // The hardware cannot foresee where each long row starts. Short rows form one stream, which it
  // follows, but not far enough ahead.
  const bool is_short = bytes < 2 * cache_line;
  if (is_short && block.a.index != nullptr) return;
  const Left* rows[Height];
  block.a.locate(first, rows);
  const Index begin = is_short ? stream_ahead : 0;
  for (Index at = begin; at <= begin + (is_short ? 0 : lesser(bytes - 1, 3 * cache_line));
       at += cache_line) {
    RANKOPS_UNROLL
    for (const Left* row : rows) prefetch_past(row, at);
  }
}

/// sums += A · B, where vector v of B's row lies at b[start_of(v)]. Each element is one chain in
/// the order of its terms, so its bits do not depend on the tile that it falls in.
template <class K, int Height, int Vectors, class StartOf>
[[gnu::always_inline]] inline void add_products(typename K::Sums (&sums)[Height][Vectors],
                                                const typename K::Left* const (&a)[Height],
                                                Index at, Index a_step, const typename K::Right* b,
                                                Index b_stride, const StartOf& start_of,
                                                Index depth, bool prefetch_b) {
  const auto add_word = [&]() __attribute__((always_inline)) {
    decltype(K::load(b)) b_row[Vectors];
    RANKOPS_UNROLL
    for (int row = 0; row < Height; ++row) {
      const auto word = K::splat(a[row] + at);
      RANKOPS_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        if (row == 0) b_row[v] = K::load(b + start_of(v));
        sums[row][v] = K::dot(sums[row][v], word, b_row[v]);
      }
    }
    b += b_stride;
    at += a_step;
    keep_as_offset(at);
  };
  if constexpr (loads_whole_lines<K> && K::terms == 1 && Vectors >= 3 && Height > 1) {
    if (prefetch_b) {
      RANKOPS_UNROLL_BY_2
      for (; depth > 0; --depth) {
        RANKOPS_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          prefetch_past(b + start_of(v), terms_ahead * b_stride * bytes_of<typename K::Right>);
        }
        add_word();
      }
      return;
    }
  }
  // Unrolling costs compile time, so only tiles that do most of the work get it.
  if constexpr (K::L::registers == 16 && Height * Vectors == 12) {
    RANKOPS_UNROLL_BY_4
    for (; depth > 0; --depth) add_word();
  } else {
    for (; depth > 0; --depth) add_word();
  }
}

/// Rows [begin, end), `Height` at a time, and each across the panels of every product. A tile that
/// is wider than a panel takes several whole ones side by side.
template <ProductKernel K, int Height, int Vectors>
[[gnu::noinline]] void multiply_tiles(const Operands<K>& block, const Run& run, Index begin,
                                      Index end) {
  using L = typename K::L;
  using T = typename L::Real;
  using Vector = typename L::Vector;
  constexpr int panel_vectors = static_cast<int>(lesser(Vectors, widest_tile<K>));
  const Index b_column = block.packed ? block.depth : 1;  // how far B's panels lie apart, by column
  const bool prefetch_b =
      is_intel_avx512() && (!block.packed || !is_compact<T>(block.depth, panel_columns<K>));
  for (Index first = begin; first < end; first += Height) {
    if constexpr (Height == tallest_tile<K>(panel_vectors)) {
      if (first + Height < end) prefetch_rows<Height>(block, first + Height);
    }
    const typename K::Left* a[Height];
    T* c[Height];
    block.a.locate(first, a);
    block.c.locate(first, c);
    for (Index product = 0, column = run.begin;;) {
      const Index columns = lesser(Vectors * L::width, run.end - column);
      const bool masked = Vectors == 1 && columns < L::width;
      const Index last = Vectors == 1 ? 0 : columns - L::width;
      const auto start_of = [&](int v) { return v + 1 < Vectors ? v * L::width : last; };
      const auto load = [&](const T* row, int v) __attribute__((always_inline)) {
        return masked ? L::load_first(row, columns) : L::load(row + start_of(v));
      };
      const auto bias = [&](int v) __attribute__((always_inline)) {
        if (block.bias == nullptr) return L::splat(0);
        return load(block.bias + product * block.series.bias + column, v);
      };
      const Index at_c = product * block.series.c + column;

      typename K::Sums sums[Height][Vectors];
      RANKOPS_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        if constexpr (!SumsIntegers<K>) {
          sums[0][v] = bias(v);
        } else if (const std::int32_t* const starts = block.scales.starts) {
          sums[0][v] = K::load(starts + column + start_of(v));
        } else {
          sums[0][v] = typename K::Sums{};
        }
        RANKOPS_UNROLL
        for (int row = 1; row < Height; ++row) sums[row][v] = sums[0][v];
      }
      if (block.prefetch_c) {
        const Index ahead = Vectors == 1 && block.c.index == nullptr ? stream_ahead : 0;
        RANKOPS_UNROLL
        for (int row = 0; row < Height; ++row) {
          prefetch_past(c[row] + at_c + last, ahead);
          if (Vectors > 2) prefetch_past(c[row] + at_c, 0);
        }
      }
      if (block.lookahead != nullptr) block.lookahead->step();
      add_products<K>(
          sums, a, product * block.series.a, block.a_step,
          block.b + product * block.series.b + column * b_column,
          block.packed ? lesser(columns, panel_columns<K>) : block.b_stride,
          [&](int v) __attribute__((always_inline)) {
            if (Vectors == panel_vectors) return start_of(v);
            return v / panel_vectors * panel_columns<K> * b_column + v % panel_vectors * L::width;
          },
          block.depth, prefetch_b);

      Vector results[Height][Vectors];
      RANKOPS_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        RANKOPS_UNROLL
        for (int row = 0; row < Height; ++row) {
          results[row][v] = __builtin_bit_cast(Vector, sums[row][v]);
        }
      }
      if constexpr (SumsIntegers<K>) {
        if (const float* const row_scales = block.scales.rows) {
          RANKOPS_UNROLL
          for (int v = 0; v < Vectors; ++v) {
            const Vector scale = L::load(block.scales.columns + column + start_of(v));
            const Vector start = bias(v);
            RANKOPS_UNROLL
            for (int row = 0; row < Height; ++row) {
              results[row][v] = L::multiply_add(K::as_floats(sums[row][v]),
                                                scale * row_scales[first + row], start);
            }
          }
        }
      }
      const auto put = [&](Store store) __attribute__((always_inline)) {
        RANKOPS_UNROLL
        for (int row = 0; row < Height; ++row) {
          T* const out = c[row] + at_c;
          RANKOPS_UNROLL
          for (int v = 0; v < Vectors; ++v) {
            results[row][v] = store(L{}, results[row][v],
                                    [&]() __attribute__((always_inline)) { return load(out, v); });
          }
          if (masked) {
            L::store_first(out, results[row][0], columns);
            continue;
          }
          RANKOPS_UNROLL
          for (int v = 0; v < Vectors; ++v) L::store(out + start_of(v), results[row][v]);
        }
      };
      // The common cases are compiled with their flags known.
      if (!SumsIntegers<K> && block.store.accumulate) {
        put({true, block.store.rectify});
      } else {
        block.store.rectify ? put({false, true}) : put({false, false});
      }
      if ((column += columns) < run.end) continue;
      if (++product == block.series.count) break;
      column = run.begin;
    }
  }
}

/// A single row has too few sums in one panel to hide their latency, so it takes several at once.
/// Returns the rest of the run.
template <ProductKernel K>
[[gnu::always_inline]] inline Run multiply_one_row(const Operands<K>& block, Run run) {
  constexpr int panels = (8 + widest_tile<K> - 1) / widest_tile<K>;
  constexpr Index columns = panels * panel_columns<K>;
  const Index end = run.begin + (run.end - run.begin) / columns * columns;
  if (end == run.begin || run.vectors != widest_tile<K>) return run;
  multiply_tiles<K, 1, panels * widest_tile<K>>(block, {run.begin, end, run.vectors}, 0, 1);
  return {end, run.end, run.vectors};
}

/// Each tile costs compile time. So only the kernels that train in float and bf16 have narrow tiles
/// of every height: the others mostly meet them in the last panel of many.
template <ProductKernel K>
constexpr bool has_tile(Index height, int vectors) {
  return std::same_as<typename K::Right, float> || vectors == widest_tile<K> ||
         height == tallest_tile<K>(vectors) || (height & (height - 1)) == 0;
}

/// Rows [begin, end), in the tallest tiles that fit.
template <ProductKernel K>
void multiply_run(const Operands<K>& block, Run run, Index begin, Index end) {
  if (end == 1) run = multiply_one_row(block, run);
  if (run.begin == run.end) return;
  with_constant<widest_tile<K>>(run.vectors, [&]<int Vectors>() __attribute__((always_inline)) {
    constexpr int tallest = tallest_tile<K>(Vectors);
    // A very low tile has too few sums to hide their latency. So the rows that are left over join
    // those of the last full tile, and the two halves make a tile each.
    auto rest = static_cast<Index>(to_size(end - begin) % tallest);
    if (rest > 0 && rest < tallest - 1 && end - begin > tallest) rest += tallest;
    if (end - rest > begin) multiply_tiles<K, tallest, Vectors>(block, run, begin, end - rest);
    while (rest > 0) {
      Index height = rest > tallest ? rest / 2 : rest;
      while (!has_tile<K>(height, Vectors)) --height;
      const Index rows = rest == 2 * height ? rest : height;
      with_constant<tallest>(height, [&]<int Height>() __attribute__((always_inline)) {
        if constexpr (has_tile<K>(Height, Vectors)) {
          multiply_tiles<K, Height, Vectors>(block, run, end - rest, end - rest + rows);
        }
      });
      rest -= rows;
    }
  });
}

}  // namespace rankops::detail
