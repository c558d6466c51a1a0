// Long sums on tensor cores, as a weight's gradient is: a warp adds up the outer products of some
// rows of A and B. B's own sum, which is the bias's gradient, is taken from the same loads.
#pragma once

#include "rankops/cuda/detail/products/fragments.cuh"
#include "rankops/cuda/detail/products/partial_sums.cuh"

namespace rankops::detail::on_gpu {

template <int Height, int Width, int Rows, int Slowness>
struct OuterTile {
  static constexpr int height = Height;
  static constexpr int width = Width;
  static constexpr int depth = 4 * Rows;
  static constexpr int slowness = Slowness;
  static constexpr int lane_rows = Rows;
};

/// A lane's N neighbours of each of Count rows, which lie 4 apart. On their way they wait in a
/// `Bay` of shared memory, in places that only this lane touches, so no barrier is needed.
template <class T, int N, int Count>
class RowSlices {
  static constexpr int unit_lanes = N < vector_lanes<T> ? N : vector_lanes<T>;
  static constexpr int units = N / unit_lanes;
  using Unit = Registers<T, unit_lanes>;
  static constexpr int unit_registers = unit_lanes / per_register<T>;

 public:
  using Bay = Unit[std::size_t{Count}][std::size_t{units}][outer_threads];

  /// The bay is full after `wait_for_copies`.
  __device__ static void fetch(Bay& bay, const Lines<const T>& lines, Index group, Range rows,
                               Range columns) {
    const Lane lane;
    const T* starts[std::size_t{Count}];
    lines.locate(starts, group, {rows.begin + lane.t, rows.end}, 4);
    columns.begin += lane.g * N;
    if (loads_packs<N>(lines, columns) && starts[Count - 1] != nullptr) {
      for_each_unit([&](int r, int at) {
        const auto* const slice = reinterpret_cast<const Unit*>(starts[r] + columns.begin);
        start_copy(&bay[r][at][threadIdx.x], slice + at);
      });
      return;
    }
    Registers<T, N> loaded[std::size_t{Count}];
    load_rows<N>(loaded, starts, lines, columns);
    for_each_unit([&](int r, int at) {
      Unit unit;
      memcpy(&unit, &loaded[r][at * unit_registers], sizeof unit);
      bay[r][at][threadIdx.x] = unit;
    });
  }

  __device__ explicit RowSlices(const Bay& bay) {
    for_each_unit([&](int r, int at) {
      const Unit unit = bay[r][at][threadIdx.x];
      memcpy(&rows_[r][at * unit_registers], &unit, sizeof unit);
    });
  }

  /// Register `at` of a column, counted down the rows.
  __device__ Register down(int column, int at) const {
    if constexpr (per_register<T> == 1) {
      return rows_[at][column];
    } else {
      constexpr unsigned low_halves = 0x5410, high_halves = 0x7632;
      return __byte_perm(rows_[2 * at][column / 2], rows_[2 * at + 1][column / 2],
                         column % 2 == 0 ? low_halves : high_halves);
    }
  }

  __device__ void add_to(Pack<float, N>& sums) const {
#pragma unroll
    for (int r = 0; r < Count; ++r) sums += widen(with_bits_of<Pack<T, N>>(rows_[r]));
  }

 private:
  template <class Use>
  __device__ static void for_each_unit(const Use& use) {
#pragma unroll
    for (int at = 0; at < Count * units; ++at) use(at / units, at % units);
  }

  Registers<T, N> rows_[std::size_t{Count}];
};

/// A warp's tile of C. Fragment (i, j) has the columns 2i and 2i + 1 of each slice of A, and the
/// column j of each slice of B.
template <TensorArithmetic Arithmetic, class Tile>
class OuterSums {
 public:
  using T = typename Arithmetic::Element;
  static constexpr int a_columns = Tile::height / 8;
  static constexpr int b_columns = Tile::width / 8;
  using SlicesOfA = RowSlices<T, a_columns, Tile::lane_rows>;
  using SlicesOfB = RowSlices<T, b_columns, Tile::lane_rows>;

  struct Bays {
    typename SlicesOfA::Bay a;
    typename SlicesOfB::Bay b;
  };

  __device__ void add(const SlicesOfA& a_rows, const SlicesOfB& b_rows) {
    constexpr int registers = Tile::lane_rows / per_register<T>;
    typename Arithmetic::template Fragment<4> a[std::size_t{a_columns / 2}][registers / 2];
#pragma unroll
    for (int column = 0; column < a_columns; ++column) {
#pragma unroll
      for (int at = 0; at < registers; ++at) {
        a[column / 2][at / 2].set(at % 2 * 2 + column % 2,
                                  Arithmetic::rounded(a_rows.down(column, at)));
      }
    }
#pragma unroll
    for (int j = 0; j < b_columns; ++j) {
      typename Arithmetic::template Fragment<2> b[registers / 2];
#pragma unroll
      for (int at = 0; at < registers; ++at) {
        b[at / 2].set(at % 2, Arithmetic::rounded(b_rows.down(j, at)));
      }
#pragma unroll
      for (int i = 0; i < a_columns / 2; ++i) Arithmetic::add(sums_[i][j], a[i], b);
    }
  }

  /// `corner` starts a whole, aligned tile.
  __device__ void write(float* corner, Index pitch) const {
    const Lane lane;
#pragma unroll
    for (int row = 0; row < a_columns; ++row) {
      float* const line = corner + (lane.g * a_columns + row) * pitch;
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        Pack<float, b_columns> run;
#pragma unroll
        for (int j = 0; j < b_columns; ++j) run[j] = sums_[row / 2][j][row % 2 * 2 + side];
        reinterpret_cast<Pack<float, b_columns>*>(line)[2 * lane.t + side] = run;
      }
    }
  }

 private:
  Quad<float> sums_[std::size_t{a_columns / 2}][std::size_t{b_columns}] = {};
};

/// Adds the four lanes that share a slice, and writes it.
template <int N>
__device__ void write_column_sums(Pack<float, N> sums, float* line) {
#pragma unroll
  for (int at = 0; at < N; ++at) {
    sums[at] += __shfl_xor_sync(~0U, sums[at], 1);
    sums[at] += __shfl_xor_sync(~0U, sums[at], 2);
  }
  if (Lane().t == 0) reinterpret_cast<Pack<float, N>*>(line)[Lane().g] = sums;
}

template <TensorArithmetic Arithmetic, class Tile, class T = typename Arithmetic::Element>
__global__ void __launch_bounds__(outer_threads)
    sum_outer_products(Product<T> product, Tiling tiling, Partials<float> partials) {
  using Sums = OuterSums<Arithmetic, Tile>;
  constexpr Index lead = (outer_stages - 1) * Tile::depth;
  auto* const bays = shared_memory<typename Sums::Bays>();
  for (const Index number : warp_items(tiling.jobs)) {
    const Job job = job_of<Tile>(product, tiling, number);
    if (job.rows.begin >= job.rows.end) continue;
    const bool sums_columns = product.column_sums.present() && job.rows.begin == 0;
    Sums sums;
    Pack<float, Sums::b_columns> column_sums{};
    int stage = 0;
#pragma unroll 1
    for (Index next = job.depth.begin; next < job.depth.end + lead; next += Tile::depth) {
      if (const Range rows{next, job.depth.end}; next < rows.end) {
        Sums::SlicesOfA::fetch(bays[stage].a, product.a.lines, job.group, rows, job.rows);
        Sums::SlicesOfB::fetch(bays[stage].b, product.b.lines, job.group, rows, job.columns);
      }
      wait_for_copies<outer_stages - 1>();
      stage = (stage + 1) % outer_stages;  // the oldest, which is multiplied and then filled anew
      if (next < job.depth.begin + lead) continue;
      const typename Sums::SlicesOfB b(bays[stage].b);
      sums.add(typename Sums::SlicesOfA(bays[stage].a), b);
      if (sums_columns) b.add_to(column_sums);
    }
    sums.write(partials.row(job.result_group, job.rows.begin) + job.columns.begin, partials.pitch);
    if (sums_columns) {
      write_column_sums(column_sums, partials.column_sums(job.result_group) + job.columns.begin);
    }
  }
}

template <TensorArithmetic Arithmetic, class Tile, class T>
void multiply_outer(Call& call, Product<T> product) {
  product.a = product.a.with_lines_by_depth(true);
  product.b = product.b.with_lines_by_depth(true);
  const Tiling tiling = cut_depth<Tile>(call.tuning(), product);
  const Extents whole_tiles{tiling.down * Tile::height, tiling.across * Tile::width};
  sum_over_pieces(call, product, whole_tiles, [&](const Partials<float>& partials) {
    call.launch(sum_outer_products<Arithmetic, Tile>,
                {ceil_div(tiling.jobs, outer_threads / warp_threads), outer_threads,
                 outer_stages * bytes_of<typename OuterSums<Arithmetic, Tile>::Bays>},
                product, tiling, partials);
  });
}

}  // namespace rankops::detail::on_gpu
