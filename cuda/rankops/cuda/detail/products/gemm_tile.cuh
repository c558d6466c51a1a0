// Products without tensor cores: a block stages panels of A and B in shared memory, and each of its
// threads keeps a patch of C in registers.
#pragma once

#include "rankops/cuda/detail/products/partial_sums.cuh"
#include "rankops/cuda/detail/runtime/instructions.cuh"

namespace rankops::detail::on_gpu {

/// If the patches are fewer than a block's threads, groups of threads take a slice of the depth
/// each.
template <int Height, int Width, int Depth, int PatchHeight, int PatchWidth, int Slowness>
struct Tile {
  static constexpr int height = Height;
  static constexpr int width = Width;
  static constexpr int depth = Depth;
  static constexpr int slowness = Slowness;
  static constexpr int row_quads = PatchHeight / quad;
  static constexpr int column_quads = PatchWidth / quad;
  static constexpr int patches_down = Height / PatchHeight;
  static constexpr int patches_across = Width / PatchWidth;
  static constexpr int slices = tile_threads / (patches_down * patches_across);
  static_assert(slices * patches_down * patches_across == tile_threads && Depth % slices == 0);
};

/// Outer × Depth of a factor on its way from global memory, through registers, to shared memory,
/// where it lies depth by depth. What falls outside the job is zero.
template <class T, int Outer, int Depth>
class Panel {
 public:
  using Sums = Quad<SumType<T>>;

  /// One spare quad spreads a transposing store over the banks.
  static constexpr int pitch = Outer / quad + 1;
  static constexpr int shared_quads = Depth * pitch;

  __device__ void fetch(const Factor<T>& factor, Index group, Range outer, Range depth) {
    const Range lines = factor.lines_by_depth ? depth : outer;
    const Range along = factor.lines_by_depth ? outer : depth;
    const bool has_quads = factor.lines.template has_packs<quad>();
#pragma unroll
    for (int i = 0; i < per_thread; ++i) {
      const Place place = place_of(i, factor.lines_by_depth);
      const Index line = lines.begin + place.line;
      const Index at = along.begin + place.at;
      quads_[i] = {};
      if (!exists(i) || line >= lines.end || at >= along.end) continue;
      const T* const source = factor.lines.address(group, line, at);
      if (has_quads && at + quad <= along.end) {
        quads_[i] = *reinterpret_cast<const Quad<T>*>(source);
        continue;
      }
#pragma unroll
      for (int lane = 0; lane < quad; ++lane) {
        if (at + lane < along.end) quads_[i][lane] = source[lane * factor.lines.step];
      }
    }
  }

  __device__ void stage(bool lines_by_depth, Sums* shared) const {
#pragma unroll
    for (int i = 0; i < per_thread; ++i) {
      if (!exists(i)) continue;
      const auto [line, at] = place_of(i, lines_by_depth);
      const Sums values = widen(quads_[i]);
      if (lines_by_depth) {
        shared[line * pitch + at / quad] = values;
        continue;
      }
#pragma unroll
      for (int lane = 0; lane < quad; ++lane) {
        shared[(at + lane) * pitch + line / quad][line % quad] = values[lane];
      }
    }
  }

 private:
  static constexpr int all_quads = Outer * Depth / quad;
  static constexpr int per_thread = (all_quads + tile_threads - 1) / tile_threads;

  struct Place {
    int line;
    int at;
  };

  __device__ static int number_of(int i) {
    return i * tile_threads + static_cast<int>(threadIdx.x % tile_threads);
  }

  __device__ static bool exists(int i) { return number_of(i) < all_quads; }

  /// Neighbouring threads take neighbouring quads of a line.
  __device__ static Place place_of(int i, bool lines_by_depth) {
    const int first = number_of(i) * quad;
    return lines_by_depth ? Place{first / Outer, first % Outer}
                          : Place{first / Depth, first % Depth};
  }

  Quad<T> quads_[std::size_t{per_thread}];
};

/// One thread's sums. Its quads lie a stride apart, so that a warp reads shared memory in one run.
template <class Sum, class Tile>
class Patch {
 public:
  __device__ void add_product(const Quad<Sum>* a, int a_pitch, const Quad<Sum>* b, int b_pitch) {
    constexpr int terms = Tile::depth / Tile::slices;
    a += slice_ * terms * a_pitch + down_;
    b += slice_ * terms * b_pitch + across_;
#pragma unroll
    for (int term = 0; term < terms; ++term, a += a_pitch, b += b_pitch) {
#pragma unroll
      for (int i = 0; i < Tile::row_quads; ++i) {
        const Quad<Sum> left = a[i * Tile::patches_down];
#pragma unroll
        for (int j = 0; j < Tile::column_quads; ++j) {
          const Quad<Sum> right = b[j * Tile::patches_across];
#pragma unroll
          for (int lane = 0; lane < quad; ++lane) sums_[i][j][lane].add_scaled(left[lane], right);
        }
      }
    }
  }

  /// Into one row-major tile for each slice.
  __device__ void stage(Quad<Sum>* shared) const {
    constexpr int pitch = Tile::width / quad;
    shared += (slice_ * Tile::height + down_ * quad) * pitch + across_;
#pragma unroll
    for (int i = 0; i < Tile::row_quads; ++i) {
#pragma unroll
      for (int j = 0; j < Tile::column_quads; ++j) {
#pragma unroll
        for (int lane = 0; lane < quad; ++lane) {
          const int row = i * Tile::patches_down * quad + lane;
          shared[row * pitch + j * Tile::patches_across] = sums_[i][j][lane];
        }
      }
    }
  }

 private:
  int thread_ = static_cast<int>(threadIdx.x % tile_threads);
  int across_ = thread_ % Tile::patches_across;
  int down_ = thread_ / Tile::patches_across % Tile::patches_down;
  int slice_ = thread_ / (Tile::patches_across * Tile::patches_down);
  Quad<Sum> sums_[std::size_t{Tile::row_quads}][std::size_t{Tile::column_quads}][quad] = {};
};

/// Adds the slices and the bias, and writes the tile with neighbouring threads side by side.
template <class Tile, class T>
__device__ void write_tile(const Result<T>& c, const Job& job, const Quad<SumType<T>>* shared) {
  constexpr unsigned pitch = Tile::width / quad;
  const unsigned across = threadIdx.x % pitch;
  const Range columns{job.columns.begin + Index{across} * quad, job.columns.end};
  if (columns.begin >= columns.end) return;
  const Quad<SumType<T>> bias = c.bias_at(job.group, columns);
  const auto rows = static_cast<unsigned>(job.rows.end - job.rows.begin);
#pragma unroll 1
  for (unsigned row = threadIdx.x / pitch; row < rows; row += tile_threads / pitch) {
    Quad<SumType<T>> sums = bias;
    for (unsigned slice = 0; slice < Tile::slices; ++slice) {
      sums += Quad<SumType<T>>(shared[(slice * Tile::height + row) * pitch + across]);
    }
    c.with_row(job.result_group, job.rows.begin + row,
               [&](const auto& target) { target.store(columns, sums); });
  }
}

template <class T, class Tile>
__global__ void __launch_bounds__(tile_threads) multiply_tiles(Product<T> product, Tiling tiling) {
  using PanelA = Panel<T, Tile::height, Tile::depth>;
  using PanelB = Panel<T, Tile::width, Tile::depth>;
  auto* const shared = shared_memory<Quad<SumType<T>>>();
  auto* const shared_a = shared;
  auto* const shared_b = shared + PanelA::shared_quads;

  for (const Index number : block_items(tiling.jobs)) {
    const Job job = job_of<Tile>(product, tiling, number);
    if (job.rows.begin >= job.rows.end) continue;
    PanelA a;
    PanelB b;
    Patch<SumType<T>, Tile> patch;
    // While the staged panels are multiplied, the next ones are on their way.
    for (Index next = job.depth.begin;; next += Tile::depth) {
      if (next < job.depth.end) {
        a.fetch(product.a, job.group, job.rows, {next, job.depth.end});
        b.fetch(product.b, job.group, job.columns, {next, job.depth.end});
      }
      if (next > job.depth.begin) {
        patch.add_product(shared_a, PanelA::pitch, shared_b, PanelB::pitch);
      }
      __syncthreads();  // the old contents have been read
      if (next >= job.depth.end) break;
      a.stage(product.a.lines_by_depth, shared_a);
      b.stage(product.b.lines_by_depth, shared_b);
      __syncthreads();  // the panels are whole
    }
    patch.stage(shared);
    __syncthreads();  // the tile is whole
    write_tile<Tile>(product.c, job, shared);
  }
}

template <class Tile, class T>
void multiply_tiled(Call& call, Product<T> product) {
  // The finished tile takes the panels' place.
  constexpr Index shared_quads = greater(Panel<T, Tile::height, Tile::depth>::shared_quads +
                                             Panel<T, Tile::width, Tile::depth>::shared_quads,
                                         Tile::slices * Tile::height * Tile::width / quad);
  const auto launch = [&](Product<T> tiled, const Tiling& tiling) {
    tiled.a = tiled.a.along_memory();
    tiled.b = tiled.b.along_memory();
    call.launch(multiply_tiles<T, Tile>,
                {tiling.jobs, tile_threads, shared_quads * bytes_of<Quad<SumType<T>>>}, tiled,
                tiling);
  };
  if (!product.cuts_depth) {
    const Index across = ceil_div(product.columns, Tile::width);
    product.pieces.length = Tile::height;
    launch(product, {.down = 1, .across = across, .jobs = product.pieces.count() * across});
    return;
  }
  sum_columns(call, product);
  product.column_sums = Result<T>();
  const Tiling tiling = cut_depth<Tile>(call.tuning(), product);
  sum_over_pieces(call, product, {product.uncut, product.columns},
                  [&](const Partials<SumType<T>>& partials) {
                    Product<T> into_partials = product;
                    into_partials.c = Result<T>::of_sums(partials.lines());
                    launch(into_partials, tiling);
                  });
}

}  // namespace rankops::detail::on_gpu
