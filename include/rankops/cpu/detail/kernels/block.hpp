// One cache-sized block of B, cut into panels and ready for the tile.
#pragma once

#include "rankops/cpu/detail/kernels/pack.hpp"

namespace rankops::detail::inline RANKOPS_ISA {

/// Runs of equally wide panels: as many of the widest as fit, then narrower ones. A single vector
/// is never left over, as its tile would load more than it multiplies.
template <class T>
class Block {
 public:
  [[gnu::always_inline]] Block(Index rows, Index depth, Index columns, const T* bias,
                               const AdjacentRows<T>& c, Ending ending, bool cold)
      : depth_(depth) {
    const Index widest = widest_tile(rows);
    for (Index start = 0; start < columns; ++count_) {
      const Index vectors = ceil_div(columns - start, L::width);
      Index width = widest;
      Index panels = vectors / widest - (vectors % widest == 1 ? 1 : 0);
      if (panels <= 0) {  // 4 vectors become 2 + 2 rather than 3 + 1, and 5 become 3 + 2
        width = vectors <= widest ? vectors : vectors - 2;
        panels = vectors == 2 * width ? 2 : 1;
      }
      Panels<T>& run = runs_[count_];
      run.depth = depth;
      run.columns = lesser(columns - start, panels * width * L::width);
      run.vectors = width;
      run.bias = bias != nullptr ? bias + start : nullptr;
      run.c = c.data + start;
      run.c_stride = c.stride;
      run.c_index = c.index;
      run.ending = ending;
      run.lookahead = nullptr;
      run.prefetch_c = cold && depth >= least_depth_to_prefetch;
      run.column_step = width * L::width;
      run.panels = {panels, 0, 0, run.column_step, run.column_step};
      start += run.columns;
    }
  }

  /// Reads B where it lies if it is a vector wide and `m` rows of A are too few to pay for a
  /// copy, and else packs it. Returns whether it lies in place.
  template <class S>
  [[gnu::always_inline]] bool read_rows(AdjacentRows<const S> b, Index m, T* buffer) {
    if constexpr (std::same_as<S, T>) {
      if (b.index == nullptr && runs_[0].columns >= L::width &&
          m <= (is_compact<T>(depth_, b.stride) ? most_rows_in_place : most_rows_past_large_b)) {
        for (Panels<T>& run : *this) {
          run.b = b.data;
          run.b_in_place = true;
          run.b_row_stride = b.stride;
          run.panels.b = run.column_step;
          b.data += run.columns;
        }
        return true;
      }
    }
    pack(b, buffer);
    adopt(buffer);
    return false;
  }

  /// The same for a B in either layout.
  template <class S>
  [[gnu::always_inline]] bool read(const Matrix<const S>& b, Index m, T* buffer) {
    if (b.column_stride == 1) return read_rows<S>({b.data, b.row_stride}, m, buffer);
    pack(b, buffer);
    adopt(buffer);
    return false;
  }

  template <class S>
  void pack(Matrix<const S> b, T* buffer) {
    if (b.column_stride == 1) return pack(AdjacentRows<const S>{b.data, b.row_stride}, buffer);
    for (const Panels<T>& run : *this) {
      pack_columns(b.data, b.column_stride, depth_, run.columns, run.vectors, buffer);
      buffer += size_of(run);
      b.data += run.columns * b.column_stride;
    }
  }

  /// Has the tiles of so many `rows` prefetch what `next` lists.
  void look_ahead(Lookahead& next, Index rows) {
    Index tiles = 0;
    for (const Panels<T>& run : *this) {
      tiles += run.panels.count * (rows / tile_rows(static_cast<int>(run.vectors)));
    }
    if (!next.spread_over(tiles)) return;
    for (Panels<T>& run : *this) run.lookahead = &next;
  }

  /// Moves on to the C and the bias of the next product of a series.
  [[gnu::always_inline]] void move_on(const Series& series) {
    for (Panels<T>& run : *this) {
      run.c += series.c;
      if (run.bias != nullptr) run.bias += series.bias;
    }
  }

  /// Takes rows [first, m) of A in bands that stay in cache from one run to the next.
  template <class Factor>
  [[gnu::always_inline]] void multiply(const Factor& a, Index first, Index m) {
    const Index band = count_ == 1 ? m : band_rows;
    for (Index row = first; row < m; row += band) {
      for (const Panels<T>& run : *this) multiply_panels(run, a, row, lesser(row + band, m));
    }
  }

  /// The same for a series of products, of which this block holds the first.
  void multiply_series(const PlainFactor<T>& a, Index m, const Series& series) {
    for (const Panels<T>& run : *this) {
      for (Index panel = 0; panel < run.panels.count; ++panel) {
        const Index column = panel * run.column_step;
        Panels<T> one = run;
        one.columns -= column;
        one.b += panel * run.panels.b;
        one.c += column;
        if (one.bias != nullptr) one.bias += column;
        one.panels = series;
        one.column_step = 0;
        multiply_panels(one, a, 0, m);
      }
    }
  }

  /// total = the sum of B's rows, or total += that.
  void sum_rows(T* total, bool accumulate) {
    for (const Panels<T>& run : *this) {
      with_constant<max_tile_vectors>(
          run.vectors, [&]<int Vectors>() { sum_run<Vectors>(run, total, accumulate); });
      total += run.columns;
    }
  }

  Panels<T>* begin() { return runs_; }
  Panels<T>* end() { return runs_ + count_; }

 private:
  using L = Lanes<T>;

  static Index size_of(const Panels<T>& run) { return run.depth * round_up(run.columns, L::width); }

  template <class S>
  void pack(AdjacentRows<const S> b, T* buffer) {
    for (const Panels<T>& run : *this) {
      with_constant<max_tile_vectors>(
          run.vectors, [&]<int Vectors>() { pack_rows<Vectors>(b, depth_, run.columns, buffer); });
      buffer += size_of(run);
      b.data += run.columns;
    }
  }

  /// Points the runs at their packed copies.
  void adopt(const T* packed) {
    for (Panels<T>& run : *this) {
      run.b = packed;
      run.b_in_place = false;
      run.b_row_stride = run.column_step;
      run.panels.b = run.depth * run.column_step;
      packed += size_of(run);
    }
  }

  template <int Vectors>
  static void sum_run(const Panels<T>& run, T* total, bool accumulate) {
    const bool masked = Vectors == 1 && run.columns < L::width;
    const T* panel = run.b;
    for (Index column = 0; column < run.columns;
         column += Vectors * L::width, panel += run.panels.b) {
      const auto out = [&](int v) {
        return total + vector_start<T>(column + v * L::width, run.columns);
      };
      const Index last = run.b_in_place ? out(Vectors - 1) - out(0) : (Vectors - 1) * L::width;
      typename L::Vector sums[Vectors];
      sum_panel(panel, last, run.b_row_stride, run.depth, sums);
      Ending{accumulate, false}.apply(sums, [&](int v) {
        return masked ? L::load_first(total, run.columns) : L::load(out(v));
      });
      if (masked) return L::store_first(total, sums[0], run.columns);
      RANKOPS_UNROLL
      for (int v = 0; v < Vectors; ++v) L::store(out(v), sums[v]);
    }
  }

  /// Four chains of additions hide their latency. The last vector of a row starts at `last`.
  template <int Vectors>
  [[gnu::always_inline]] static void sum_panel(const T* next, Index last, Index stride, Index count,
                                               typename L::Vector (&totals)[Vectors]) {
    constexpr int chains = 4;
    typename L::Vector sums[chains][Vectors];
    RANKOPS_UNROLL
    for (int at = 0; at < chains * Vectors; ++at) sums[at / Vectors][at % Vectors] = L::splat(0);
    const auto add_row = [&](int chain) __attribute__((always_inline)) {
      RANKOPS_UNROLL
      for (int v = 0; v < Vectors; ++v)
        sums[chain][v] += L::load(next + (v + 1 < Vectors ? v * L::width : last));
      next += stride;
    };
    for (; count >= chains; count -= chains) {
      RANKOPS_UNROLL
      for (int chain = 0; chain < chains; ++chain) add_row(chain);
    }
    for (; count > 0; --count) add_row(0);
    RANKOPS_UNROLL
    for (int v = 0; v < Vectors; ++v)
      totals[v] = (sums[0][v] + sums[1][v]) + (sums[2][v] + sums[3][v]);
  }

  Panels<T> runs_[max_tile_vectors - 1];
  int count_ = 0;
  Index depth_;
};

}  // namespace rankops::detail
