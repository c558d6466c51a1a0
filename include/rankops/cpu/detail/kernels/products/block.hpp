// One cache-sized block of B, cut into panels and ready for the tile.
#pragma once

#include "rankops/cpu/detail/kernels/products/pack.hpp"

namespace rankops::detail::inline RANKOPS_ISA {

/// As many of the widest panels as fit, and then the rest. Set the operands that it leaves open
/// before each `multiply`.
template <ProductKernel K>
class Block : public Operands<K> {
  using L = typename K::L;
  using T = typename L::Real;

 public:
  /// A last panel of one vector loads more than it multiplies, so `even_out` gives it a vector of
  /// the one before.
  [[gnu::always_inline]] Block(Index terms, Index columns, bool even_out = true)
      : terms_(terms), columns_(columns) {
    constexpr Index widest = widest_tile<K>;
    const Index vectors = ceil_div(columns, L::width);
    const bool evens = even_out && vectors > widest && vectors % widest == 1;
    Index begin = 0;
    const auto add = [&](Index panels, Index width) {
      if (panels == 0 || width == 0) return;
      const Index end = lesser(begin + panels * width * L::width, columns);
      runs_[count_++] = {begin, end, width};
      begin = end;
    };
    add(vectors / widest - (evens ? 1 : 0), widest);
    if (evens) add(widest == 3 ? 2 : 1, widest - 1);
    add(1, ceil_div(columns - begin, L::width));
    this->depth = ceil_div(terms, K::terms);
    this->a_step = 1;
    this->series = {1, 0, 0, 0, 0};
    this->lookahead = nullptr;
    this->prefetch_c = false;
  }

  /// Reads B where it lies if it is a vector wide and `m` rows of A are too few to pay for a copy,
  /// and else packs it.
  template <class S>
  [[gnu::always_inline]] void read(const AdjacentRows<const S>& rows, Index m, T* buffer) {
    if constexpr (std::same_as<S, T>) {
      if (rows.index == nullptr && columns_ >= L::width &&
          m <= (suits_reading_in_place<T>(terms_, rows.stride) ? most_rows_in_place
                                                               : most_rows_past_large_b)) {
        return read_in_place(rows);
      }
    }
    for (const Run& run : *this) {
      pack_rows<K>(rows.from(0, run.begin), terms_, run.end - run.begin, run.vectors * L::width,
                   buffer + run.begin * this->depth);
    }
    adopt(buffer);
  }

  /// The same for a B in either layout.
  template <class S>
  [[gnu::always_inline]] void read(const Matrix<const S>& matrix, Index m, T* buffer) {
    if (matrix.column_stride == 1) {
      return read(AdjacentRows<const S>{matrix.data, matrix.row_stride}, m, buffer);
    }
    for (const Run& run : *this) {
      pack_columns<K>(matrix.at(0, run.begin), matrix.column_stride, terms_, run.end - run.begin,
                      run.vectors * L::width, buffer + run.begin * this->depth);
    }
    adopt(buffer);
  }

  /// Rows that are narrower than a vector are read past their end.
  [[gnu::always_inline]] void read_in_place(const AdjacentRows<const T>& words) {
    this->b = words.data;
    this->b_stride = words.stride;
    this->packed = false;
  }

  [[gnu::always_inline]] void adopt(const typename K::Right* panels) {
    this->b = panels;
    this->packed = true;
  }

  /// Has the tiles of so many `rows` prefetch what `next` lists.
  void look_ahead(Lookahead& next, Index rows) {
    Index tiles = 0;
    for (const Run& run : *this) {
      tiles += ceil_div(run.end - run.begin, run.vectors * L::width) *
               (rows / tallest_tile<K>(static_cast<int>(run.vectors)));
    }
    this->lookahead = next.spread_over(tiles) ? &next : nullptr;
  }

  /// Takes the rows of A in bands that stay in cache from one run to the next.
  [[gnu::always_inline]] void multiply(Index rows) const {
    const Index band = count_ == 1 ? rows : band_rows;
    for (Index row = 0; row < rows; row += band) {
      for (const Run& run : *this) multiply_run(*this, run, row, lesser(row + band, rows));
    }
  }

  /// Multiplies a band's last terms, and ends its sums. The tiles prefetch what the ending needs.
  template <class Lanes, class S>
  [[gnu::always_inline]] void multiply_and_end(Index rows, const Finisher<Lanes, S>& finish,
                                               const Destination<S>& to, bool cold) {
    const Finish<S> sums{rows, columns_, this->c, to};
    Lookahead operands;
    if (cold) {
      finish.list_operands(sums, operands);
      look_ahead(operands, rows);
    }
    multiply(rows);
    this->lookahead = nullptr;
    finish(sums);
  }

  /// `multiply` for a series of products, of which the operands are the first.
  void multiply_series(Index rows) const {
    for (const Run& run : *this) {
      const Index width = run.vectors * L::width;
      for (Index column = run.begin; column < run.end; column += width) {
        multiply_run(*this, {column, lesser(column + width, run.end), run.vectors}, 0, rows);
      }
    }
  }

  /// total = the sum of B's rows, or total += that.
  void sum_rows(T* total, bool accumulate) const {
    for (const Run& run : *this) {
      with_constant<widest_tile<K>>(run.vectors, [&]<int Vectors>() {
        for (Index column = run.begin; column < run.end; column += Vectors * L::width) {
          sum_panel<Vectors>(column, lesser(Vectors * L::width, run.end - column), total + column,
                             accumulate);
        }
      });
    }
  }

  const Run* begin() const { return runs_; }
  const Run* end() const { return runs_ + count_; }

 private:
  /// Four chains of additions hide their latency.
  template <int Vectors>
  void sum_panel(Index column, Index columns, T* total, bool accumulate) const {
    constexpr int chains = 4;
    const auto start_of = [&](int v) { return vector_start<L>(v * L::width, columns); };
    const T* next = this->b + column * (this->packed ? this->depth : 1);
    const Index stride = this->packed ? columns : this->b_stride;
    typename L::Vector sums[chains][Vectors];
    RANKOPS_UNROLL
    for (int at = 0; at < chains * Vectors; ++at) sums[at / Vectors][at % Vectors] = L::splat(0);
    const auto add_row = [&](int chain) __attribute__((always_inline)) {
      RANKOPS_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        sums[chain][v] = K::dot(sums[chain][v], K::ones(), K::load(next + start_of(v)));
      }
      next += stride;
    };
    Index left = this->depth;
    for (; left >= chains; left -= chains) {
      RANKOPS_UNROLL
      for (int chain = 0; chain < chains; ++chain) add_row(chain);
    }
    for (; left > 0; --left) add_row(0);
    const bool masked = Vectors == 1 && columns < L::width;
    RANKOPS_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      sums[0][v] = (sums[0][v] + sums[1][v]) + (sums[2][v] + sums[3][v]);
      if (!accumulate) continue;
      sums[0][v] += masked ? L::load_first(total, columns) : L::load(total + start_of(v));
    }
    if (masked) return L::store_first(total, sums[0][0], columns);
    RANKOPS_UNROLL
    for (int v = 0; v < Vectors; ++v) L::store(total + start_of(v), sums[0][v]);
  }

  Run runs_[3];
  int count_ = 0;
  Index terms_;
  Index columns_;
};

/// How many rows of so many columns are multiplied before they are ended: a multiple of the height
/// of K's tiles that stays in the first cache.
template <ProductKernel K>
constexpr Index rows_to_end(Index columns) {
  constexpr Index step = K::L::registers == 32 ? band_rows / 2 : band_rows / 4;
  return step * greater(1, lesser(first_cache_room<typename K::L::Real> / (step * columns),
                                  band_rows / step));
}

}  // namespace rankops::detail
