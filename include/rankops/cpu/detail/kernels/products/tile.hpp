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

/// Whether they come near enough to that, so that a copy of them would cost more than it saves.
template <class T>
constexpr bool suits_reading_in_place(Index depth, Index stride) {
  return depth * magnitude(stride) <= in_place_room<T>;
}

/// Columns of a block whose panels are all `vectors` wide. Only the last vector may be short.
struct Run {
  Index begin;
  Index end;
  Index vectors;
};

/// What turns integer sums into floats: (the row's start + sum) · row · column. `columns` may be
/// read for a vector past its end. Without `rows`, C gets the bits of start + sum.
struct Scales {
  const std::int32_t* starts;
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
  Index a_step;  // from word to word, which is 1 unless A's rows are adjacent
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

/// The sums of one tile, in registers. It has `columns` of C, and a tile that is wider than a panel
/// takes several whole ones side by side.
template <ProductKernel K, int Height, int Vectors>
class Tile {
  using L = typename K::L;
  using T = typename L::Real;
  using Left = typename K::Left;
  using Right = typename K::Right;
  static constexpr int panel_vectors = static_cast<int>(lesser(Vectors, widest_tile<K>));
  static constexpr Index panel_width = panel_vectors * L::width;
  static constexpr bool may_be_transposed = std::same_as<Right, T>;

  /// With AVX2, a word is so few instructions that stepping to the next one counts.
  /// Unrolling costs compile time, so only the tiles that do most of the work get it.
  static constexpr bool is_unrolled =
      L::registers == 16 && has_fused_multiply_add && Vectors == panel_vectors &&
      !SumsIntegers<K> &&
      (std::same_as<Right, float> ? Height == tallest_tile<K>(Vectors) || Height * Vectors >= 9
                                  : Height * Vectors == 12);

 public:
  /// Floats start from the bias, and integers from the start of their row, `first` and on.
  [[gnu::always_inline]] Tile(const Operands<K>& block, Index first, Index columns, Index at_bias)
      : block_(block), columns_(Vectors > panel_vectors ? Vectors * L::width : columns) {
    for_sums([&](int row, int v) __attribute__((always_inline)) {
      if constexpr (SumsIntegers<K>) {
        sums_[row][v] = typename K::Sums{} + block.scales.starts[first + row];
      } else {
        sums_[row][v] = row == 0 ? bias(at_bias, v) : sums_[0][v];
      }
    });
  }

  /// Where vector v starts in a row of C.
  [[gnu::always_inline]] Index start_of(int v) const {
    return v + 1 < Vectors || v == 0 ? v * L::width : columns_ - L::width;
  }

  /// sums += A · B, from A's words a[row][at] on. Each element is one chain in the order of its
  /// terms, so its bits do not depend on the tile that it falls in.
  [[gnu::always_inline]] void add_products(const Left* const (&a)[Height], Index at, const Right* b,
                                           bool prefetch_b) {
    const Index a_step = block_.a_step;
    const Index b_stride = block_.packed ? lesser(columns_, panel_width) : block_.b_stride;
    const Index panel_step = panel_width * (block_.packed ? block_.depth : 1);
    const auto b_start = [&](int v) __attribute__((always_inline)) {
      if (Vectors == panel_vectors) return start_of(v);
      return v / panel_vectors * panel_step + v % panel_vectors * L::width;
    };
    Index left = block_.depth;
    if constexpr (is_unrolled) {
      if (!may_be_transposed || a_step == 1) {
        RANKOPS_UNROLL_BY_4
        for (; left > 0; --left, ++at, b += b_stride) {
          add_word([&](int row) { return a[row] + at; }, b, b_start);
        }
      } else {
        RANKOPS_UNROLL_BY_4
        for (const Left* words = a[0] + at; left > 0; --left, words += a_step, b += b_stride) {
          add_word([&](int row) { return words + row; }, b, b_start);
        }
      }
      return;
    }
    if constexpr (DotsInHalves<K> && Vectors == widest_tile<K> && Height > 1) {
      for (; b_stride == panel_width && left >= staggered_words; left -= staggered_words) {
        add_staggered_words(a, at, b);
        at += staggered_words;
        keep_as_offset(at);
        b += staggered_words * panel_width;
      }
    }
    const auto next_word = [&]() __attribute__((always_inline)) {
      add_word([&](int row) { return a[row] + at; }, b, b_start);
      b += b_stride;
      at += a_step;
      keep_as_offset(at);
    };
    if constexpr (loads_whole_lines<K> && K::terms == 1 && Vectors >= 3 && Height > 1) {
      if (prefetch_b) {
        RANKOPS_UNROLL_BY_2
        for (; left > 0; --left) {
          RANKOPS_UNROLL
          for (int v = 0; v < Vectors; ++v) {
            prefetch_past(b + b_start(v), terms_ahead * b_stride * bytes_of<Right>);
          }
          next_word();
        }
        return;
      }
    }
    for (; left > 0; --left) next_word();
  }

  /// Stores to the columns from `at` on of each row of C, which may repeat.
  [[gnu::always_inline]] void store(T* const (&c)[Height], Index at, Index first, Index column) {
    if constexpr (SumsIntegers<K>) {
      if (block_.scales.rows == nullptr) return store_sums(c, at, {false, false});
      block_.store.rectify ? store_scaled(c, at, first, column, true)
                           : store_scaled(c, at, first, column, false);
    } else {
      // The common cases are compiled with their flags known.
      if (block_.store.accumulate) return store_sums(c, at, {true, block_.store.rectify});
      block_.store.rectify ? store_sums(c, at, {false, true}) : store_sums(c, at, {false, false});
    }
  }

 private:
  /// The factor of which the tile has fewer is in the inner loop, and so stays in registers.
  template <class Step>
  [[gnu::always_inline]] static void for_sums(const Step& step) {
    RANKOPS_UNROLL
    for (int at = 0; at < Height * Vectors; ++at) {
      Vectors == panel_vectors ? step(at / Vectors, at % Vectors) : step(at % Height, at / Height);
    }
  }

  template <class WordOf, class StartOf>
  [[gnu::always_inline]] void add_word(const WordOf& word_of, const Right* b,
                                       const StartOf& b_start) {
    decltype(K::splat(word_of(0))) words[Height];
    decltype(K::load(b)) b_row[Vectors];
    for_sums([&](int row, int v) __attribute__((always_inline)) {
      if (v == 0) words[row] = K::splat(word_of(row));
      if (row == 0) b_row[v] = K::load(b + b_start(v));
      sums_[row][v] = K::dot(sums_[row][v], words[row], b_row[v]);
    });
  }

  /// Ends each dot only after two more have begun. Instructions that wait for their operands would
  /// otherwise fill the processor's queues.
  [[gnu::always_inline]] void add_staggered_words(const Left* const (&a)[Height], Index at,
                                                  const Right* b) {
    constexpr int lag = 2;
    constexpr int steps = staggered_words * Height;
    decltype(K::splat(a[0])) word{};
    typename K::Sums begun[lag + 1];
    RANKOPS_UNROLL
    for (int step = 0; step <= steps; ++step) {
      if (step < steps) word = K::splat(a[step % Height] + at + step / Height);
      asm volatile("" : "+r"(b));  // each row loads B again, as no register is left for it
      RANKOPS_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const int dot = step * Vectors + v;
        if (step < steps) {
          begun[dot % (lag + 1)] =
              K::begin_dot(word, K::load(b + step / Height * panel_width + v * L::width));
        }
        if (const int ended = dot - lag; ended >= 0 && ended < steps * Vectors) {
          auto& sums = sums_[ended / Vectors % Height][ended % Vectors];
          sums = K::end_dot(sums, begun[ended % (lag + 1)]);
        }
      }
    }
  }

  /// A row is read before any of it is written, since its last vector may repeat some lanes.
  [[gnu::always_inline]] void store_sums(T* const (&c)[Height], Index at, Store how) {
    RANKOPS_UNROLL
    for (int row = 0; row < Height; ++row) {
      Index own = at;
      keep_as_offset(own);
      T* const out = c[row] + own;
      typename L::Vector results[Vectors];
      RANKOPS_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        results[v] = how(L{}, __builtin_bit_cast(typename L::Vector, sums_[row][v]),
                         [&]() __attribute__((always_inline)) { return load(out, v); });
      }
      RANKOPS_UNROLL
      for (int v = 0; v < Vectors; ++v) put(out, v, results[v]);
    }
  }

  /// Each of these sums is scaled and stored by itself, since all at once would spill.
  [[gnu::always_inline]] void store_scaled(T* const (&c)[Height], Index at, Index first,
                                           Index column, bool rectify) {
    const Scales scales = block_.scales;
    const T* const biases = block_.bias;
    RANKOPS_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const auto scale = L::load(scales.columns + column + start_of(v));
      const auto start = biases != nullptr ? load(biases + column, v) : L::splat(0);
      RANKOPS_UNROLL
      for (int row = 0; row < Height; ++row) {
        const auto result =
            L::multiply_add(K::as_floats(sums_[row][v]), scale * scales.rows[first + row], start);
        put(c[row] + at, v, rectify ? ReluRule::value<L>(result) : result);
      }
    }
  }

  [[gnu::always_inline]] void put(T* row, int v, typename L::Vector value) const {
    is_masked() ? L::store_first(row, value, columns_) : L::store(row + start_of(v), value);
  }

  [[gnu::always_inline]] bool is_masked() const { return Vectors == 1 && columns_ < L::width; }

  [[gnu::always_inline]] typename L::Vector load(const T* row, int v) const {
    return is_masked() ? L::load_first(row, columns_) : L::load(row + start_of(v));
  }

  [[gnu::always_inline]] typename L::Vector bias(Index at, int v) const {
    return block_.bias != nullptr ? load(block_.bias + at, v) : L::splat(0);
  }

  const Operands<K>& block_;
  Index columns_;
  typename K::Sums sums_[Height][Vectors];
};

/// Rows [begin, end), `Height` at a time. Each goes across the run's panels, or in a series through
/// the one panel of each product.
template <ProductKernel K, int Height, int Vectors>
[[gnu::noinline]] void multiply_tiles(const Operands<K>& block, const Run& run, Index begin,
                                      Index end) {
  using T = typename K::L::Real;
  constexpr Index width = Vectors * K::L::width;
  const Index b_column = block.packed ? block.depth : 1;  // how far B's panels lie apart, by column
  const bool in_series = block.series.count > 1;
  const Series step =
      in_series ? block.series
                : Series{ceil_div(run.end - run.begin, width), 0, width * b_column, width, width};
  const Index column_step = in_series ? 0 : width;
  const bool prefetch_b =
      is_intel_avx512() && (!block.packed || !is_compact<T>(block.depth, panel_columns<K>));
  for (Index first = begin; first < end; first += Height) {
    if constexpr (Vectors <= widest_tile<K> && Height == tallest_tile<K>(Vectors)) {
      if (first + Height < end) prefetch_rows<Height>(block, first + Height);
    }
    const typename K::Left* a[Height];
    T* c[Height];
    block.a.locate(first, a);
    block.c.locate(first, c);
    const typename K::Right* b = block.b + run.begin * b_column;
    Index columns = run.end - run.begin;
    for (Index left = step.count, at_a = 0, at_c = run.begin, at_bias = run.begin;;) {
      if constexpr (!HalfBits<typename K::Right> && 2 * Height > tallest_tile<K>(Vectors)) {
        if (block.lookahead != nullptr) block.lookahead->step();
      }
      Tile<K, Height, Vectors> tile(block, first, lesser(columns, width), at_bias);
      if (block.prefetch_c) {
        const Index ahead = Vectors == 1 && block.c.index == nullptr ? stream_ahead : 0;
        RANKOPS_UNROLL
        for (int row = 0; row < Height; ++row) {
          prefetch_past(c[row] + at_c + tile.start_of(Vectors - 1), ahead);
          if (Vectors > 2) prefetch_past(c[row] + at_c, 0);
        }
      }
      tile.add_products(a, at_a, b, prefetch_b);
      tile.store(c, at_c, first, at_bias);
      if (--left == 0) break;
      b += step.b;
      at_a += step.a;
      at_c += step.c;
      at_bias += step.bias;
      columns -= column_step;
    }
  }
}

/// A low tile has too few sums in one panel to hide their latency, so it takes several at once.
template <ProductKernel K, int Height, int Vectors>
[[gnu::always_inline]] inline void multiply_rows(const Operands<K>& block, Run run, Index begin,
                                                 Index end) {
  constexpr int panels = (8 + Height * Vectors - 1) / (Height * Vectors);
  if constexpr (panels > 1 && Vectors == widest_tile<K> && (Height == 1 || !SumsIntegers<K>)) {
    const Index rest = run.end - (run.end - run.begin) % (panels * panel_columns<K>);
    if (rest > run.begin) {
      multiply_tiles<K, Height, panels * Vectors>(block, {run.begin, rest, Vectors}, begin, end);
    }
    if (rest == run.end) return;
    run.begin = rest;
  }
  multiply_tiles<K, Height, Vectors>(block, run, begin, end);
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
void multiply_run(const Operands<K>& block, const Run& run, Index begin, Index end) {
  with_constant<widest_tile<K>>(run.vectors, [&]<int Vectors>() __attribute__((always_inline)) {
    constexpr int tallest = tallest_tile<K>(Vectors);
    // A very low tile has too few sums to hide their latency. So the rows that are left over join
    // those of the last full tile, and the two halves make a tile each.
    auto rest = static_cast<Index>(to_size(end - begin) % tallest);
    const bool is_low = rest < tallest - 1;
    if (rest > 0 && is_low && end - begin > tallest) rest += tallest;
    if (end - rest > begin) multiply_tiles<K, tallest, Vectors>(block, run, begin, end - rest);
    while (rest > 0) {
      Index height = rest > tallest ? rest / 2 : rest;
      while (!has_tile<K>(height, Vectors)) --height;
      const Index rows = rest == 2 * height ? rest : height;
      with_constant<tallest>(height, [&]<int Height>() __attribute__((always_inline)) {
        if constexpr (has_tile<K>(Height, Vectors)) {
          multiply_rows<K, Height, Vectors>(block, run, end - rest, end - rest + rows);
        }
      });
      rest -= rows;
    }
  });
}

}  // namespace rankops::detail
