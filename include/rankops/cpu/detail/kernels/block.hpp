// One cache-sized block of B, cut into panels and ready for the tile.
#pragma once

#include "rankops/cpu/detail/kernels/pack.hpp"

namespace rankops::detail::inline RANKOPS_ISA {

/// Rows of A that stay in cache together, and a multiple of every full tile's height.
inline constexpr Index band_rows = 48;

/// Runs of equally wide panels: as many of the widest as fit, then narrower ones. A single vector
/// is never left over, as its tile would load more than it multiplies.
template <class T>
class Block {
 public:
  [[gnu::always_inline]] Block(Index depth, Index columns, const T* bias, const AdjacentRows<T>& c,
                               bool accumulate)
      : depth_(depth) {
    constexpr Index widest = max_tile_vectors;
    for (Index start = 0; start < columns; ++count_) {
      const Index vectors = ceil_div(columns - start, L::width);
      Index width = widest;
      Index panels = vectors / widest - (vectors % widest == 1 ? 1 : 0);
      if (panels <= 0) {  // of one vector too many, 4 become 2 + 2, and 5 become 3 + 2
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
      run.accumulate = accumulate;
      start += run.columns;
    }
  }

  /// Reads B where it lies if it is a vector wide and `m` rows of A are too few to pay for a
  /// copy, and else packs it.
  [[gnu::always_inline]] void read_rows(AdjacentRows<const T> b, Index m, T* buffer) {
    const bool compact = depth_ * magnitude(b.stride) * bytes_of<T> <= 16 * 1024;
    const bool in_place = b.index == nullptr && m <= (compact ? 96 : 12);
    for (Panels<T>& run : *this) {
      if (in_place && run.columns >= L::width) {
        run.b = b.data;
        run.b_in_place = true;
        run.b_row_stride = b.stride;
        run.b_panel_stride = run.vectors * L::width;
      } else {
        with_constant<max_tile_vectors>(run.vectors, [&]<int Vectors>() {
          pack_rows<Vectors>(b, run.depth, run.columns, buffer);
        });
        buffer = adopt(run, buffer);
      }
      b = b.from(0, run.columns);
    }
  }

  /// Packs a B whose column c starts at b + c · stride.
  void read_columns(const T* b, Index stride, T* buffer) {
    for (Panels<T>& run : *this) {
      pack_columns(b, stride, run.depth, run.columns, run.vectors, buffer);
      buffer = adopt(run, buffer);
      b += run.columns * stride;
    }
  }

  /// Turns to another C and bias of the same shape.
  void move_on(Index c_step, Index bias_step) {
    for (Panels<T>& run : *this) {
      run.c += c_step;
      if (run.bias != nullptr) run.bias += bias_step;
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

  /// Points a run at its packed copy, and returns where that ends.
  static T* adopt(Panels<T>& run, T* packed) {
    run.b = packed;
    run.b_in_place = false;
    run.b_row_stride = run.vectors * L::width;
    run.b_panel_stride = run.depth * run.b_row_stride;
    return packed + run.depth * round_up(run.columns, L::width);
  }

  template <int Vectors>
  static void sum_run(const Panels<T>& run, T* total, bool accumulate) {
    const bool masked = Vectors == 1 && run.columns < L::width;
    const T* panel = run.b;
    for (Index column = 0; column < run.columns;
         column += Vectors * L::width, panel += run.b_panel_stride) {
      const auto out = [&](int v) {
        return total + vector_start<T>(column + v * L::width, run.columns);
      };
      typename L::Vector sums[Vectors];
      RANKOPS_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const T* const from = run.b_in_place ? run.b + (out(v) - total) : panel + v * L::width;
        sums[v] = sum_vectors(from, run.b_row_stride, run.depth);
        if (accumulate) sums[v] += masked ? L::load_first(total, run.columns) : L::load(out(v));
      }
      if (masked) return L::store_first(total, sums[0], run.columns);
      RANKOPS_UNROLL
      for (int v = 0; v < Vectors; ++v) L::store(out(v), sums[v]);
    }
  }

  [[gnu::noinline]] static typename L::Vector sum_vectors(const T* next, Index stride,
                                                          Index count) {
    constexpr int chains = 4;
    typename L::Vector sums[chains] = {L::splat(0), L::splat(0), L::splat(0), L::splat(0)};
    for (; count >= chains; count -= chains) {
      RANKOPS_UNROLL
      for (int chain = 0; chain < chains; ++chain, next += stride) sums[chain] += L::load(next);
    }
    for (; count > 0; --count, next += stride) sums[0] += L::load(next);
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }

  Panels<T> runs_[max_tile_vectors - 1];
  int count_ = 0;
  Index depth_;
};

}  // namespace rankops::detail
