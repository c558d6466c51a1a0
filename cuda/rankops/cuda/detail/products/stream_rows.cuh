// Products with many rows on tensor cores: a block keeps some columns of B in shared memory, and
// its warps stream rows of A past them. The bias and a ReLU are applied as it stores.
#pragma once

#include "rankops/cuda/detail/products/fragments.cuh"
#include "rankops/cuda/detail/runtime/call.cuh"

namespace rankops::detail::on_gpu {

template <int Width, int Slowness>
struct StreamedTile {
  static constexpr int height = 32;
  static constexpr int width = Width;
  static constexpr int depth = 16;
  static constexpr int slowness = Slowness;
  static constexpr int fragments_across = Width / 8;
};

/// The rows that a block's warps take together.
inline constexpr int pass_rows = block_threads / warp_threads * 32;

/// The depth of two `mma`: four lanes read 16 bytes of a row each.
template <class T>
inline constexpr int chunk_depth = 4 * vector_lanes<T>;

/// What a lane holds of a row of A, or of a column of B, for one chunk.
using Chunk = Pack<Register, 4>;

/// A lane's four rows of A, which lie 8 apart, and the chunk of them that is on its way.
template <class T>
class RowStream {
 public:
  /// Also prefetches the start of each row, because too few warps run to hide the wait for it.
  __device__ void seek(const Lines<const T>& a, Index group, Range rows, Index depth) {
    const Index ahead = Lane().t * prefetch_bytes / bytes_of<T>;
    a.locate(rows_, group, {rows.begin + Lane().g, rows.end}, 8);
#pragma unroll
    for (const T* const row : rows_) {
      if (row != nullptr && a.step == 1 && ahead > 0 && ahead < depth) prefetch(row + ahead);
    }
  }

  __device__ void fetch(const Lines<const T>& a, Index chunk, Index depth) {
    const Index first = chunk * chunk_depth<T> + Lane().t * vector_lanes<T>;
    load_rows<vector_lanes<T>>(next_, rows_, a, {first, depth});
  }

  /// By half of the warp's rows, and then by half of the chunk.
  template <TensorArithmetic Arithmetic>
  __device__ void take(typename Arithmetic::template Fragment<4> (&a)[2][2]) const {
#pragma unroll
    for (int r = 0; r < 4; ++r) {
#pragma unroll
      for (int at = 0; at < 4; ++at) {
        a[r / 2][at / 2].set(at % 2 * 2 + r % 2, Arithmetic::rounded(next_[r][at]));
      }
    }
  }

 private:
  const T* rows_[4];
  Chunk next_[4];
};

/// Writes some chunks of B as [chunk][fragment][lane]. Two fragments share 16 columns in such a way
/// that each lane's four results in a row are neighbours.
template <TensorArithmetic Arithmetic, class Tile, class T>
__device__ void stage_weights(const Product<T>& product, const Job& job, Range chunks,
                              Chunk* shared) {
  const Lines<const T>& b = product.b.lines;
  const Lane lane;
  const int count = static_cast<int>(chunks.end - chunks.begin) * Tile::fragments_across;
#pragma unroll 2
  for (auto at = static_cast<int>(threadIdx.x); at < count * warp_threads; at += block_threads) {
    const int fragment = at / warp_threads % Tile::fragments_across;
    const Index chunk = chunks.begin + at / warp_threads / Tile::fragments_across;
    const Index first = chunk * chunk_depth<T> + lane.t * vector_lanes<T>;
    const Index column =
        job.columns.begin + fragment / 2 * 16 + lane.g / 2 * quad + fragment % 2 * 2 + lane.g % 2;
    Pack<Register, vector_lanes<T>> elements{};
    if (column < job.columns.end && first < job.depth.end) {
      elements = load_elements<vector_lanes<T>>(b.address(job.group, first, column), b.line_stride,
                                                job.depth.end - first);
    }
    Chunk values = joined<T>(elements);
#pragma unroll
    for (int k = 0; k < 4; ++k) values[k] = Arithmetic::rounded(values[k]);
    shared[at] = values;
  }
}

/// A warp's 32 rows of C.
template <TensorArithmetic Arithmetic, class Tile>
class StreamedSums {
 public:
  using FragmentsOfA = typename Arithmetic::template Fragment<4>[2][2];

  __device__ void add(const FragmentsOfA& a, const Chunk* staged) {
#pragma unroll
    for (int j = 0; j < Tile::fragments_across; ++j) {
      const Chunk column = staged[j * warp_threads];
      typename Arithmetic::template Fragment<2> b[2];
#pragma unroll
      for (int at = 0; at < 4; ++at) b[at / 2].set(at % 2, column[at]);
      Arithmetic::add(sums_[0][j], a[0], b);
      Arithmetic::add(sums_[1][j], a[1], b);
    }
  }

  template <class T>
  __device__ void write(const Result<T>& c, const Job& job, Index first_row) {
    const Lane lane;
    const Range columns{job.columns.begin + lane.t * quad, job.columns.end};
    if (c.bias.data != nullptr) add_bias(c, job.group, columns);
    // Shifting the sums, rather than indexing them, keeps them in registers without unrolling.
#pragma unroll 1
    for (int r = 0; r < 4 && first_row + 8 * r + lane.g < job.rows.end; ++r) {
      c.with_row(job.group, first_row + 8 * r + lane.g, [&](const auto& row) {
#pragma unroll
        for (int q = 0; q < quads; ++q) {
          const Quad<float>&left = sums_[0][2 * q], &right = sums_[0][2 * q + 1];
          row.store({columns.begin + 16 * q, columns.end},
                    {{left[0], left[1], right[0], right[1]}});
        }
      });
#pragma unroll
      for (int j = 0; j < Tile::fragments_across; ++j) {
        Quad<float>&upper = sums_[0][j], &lower = sums_[1][j];
        upper = {{upper[2], upper[3], lower[0], lower[1]}};
        lower = {{lower[2], lower[3], 0, 0}};
      }
    }
  }

 private:
  static constexpr int quads = Tile::width / 16;

  template <class T>
  __device__ void add_bias(const Result<T>& c, Index group, Range columns) {
#pragma unroll
    for (int q = 0; q < quads; ++q) {
      const Quad<float> bias = c.bias_at(group, {columns.begin + 16 * q, columns.end});
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        sums_[half][2 * q] += {{bias[0], bias[1], bias[0], bias[1]}};
        sums_[half][2 * q + 1] += {{bias[2], bias[3], bias[2], bias[3]}};
      }
    }
  }

  Quad<float> sums_[2][std::size_t{Tile::fragments_across}] = {};
};

template <TensorArithmetic Arithmetic, class Tile>
inline constexpr int resident_blocks =
    Arithmetic::terms == 1 &&
            Tile::width * per_register<typename Arithmetic::Element> <= widest_paired_tile
        ? 2
        : 1;

/// Shared memory holds a slab of `slab_chunks` of B. If that is all of it, it is staged only once.
template <TensorArithmetic Arithmetic, class Tile, class T = typename Arithmetic::Element>
__global__ void __launch_bounds__(block_threads, (resident_blocks<Arithmetic, Tile>))
    stream_rows(Product<T> product, Tiling tiling, Index slab_chunks) {
  constexpr int staged_per_chunk = Tile::fragments_across * warp_threads;
  Chunk* const shared = shared_memory<Chunk>();
  const Lines<const T>& a = product.a.lines;
  const Index chunks = ceil_div(product.uncut, chunk_depth<T>);
  const Index own_rows = threadIdx.x / warp_threads * Tile::height;

  for (const Index number : block_items(tiling.jobs)) {
    const Job job = job_of<Tile>(product, tiling, number);
    RowStream<T> stream;
    stream.seek(a, job.group, {job.rows.begin + own_rows, job.rows.end}, product.uncut);
    stream.fetch(a, 0, product.uncut);
    for (Index pass = job.rows.begin; pass < job.rows.end; pass += pass_rows) {
      const Index first_row = pass + own_rows;
      StreamedSums<Arithmetic, Tile> sums;
      for (Index first = 0; first < chunks; first += slab_chunks) {
        const Range slab{first, lesser(first + slab_chunks, chunks)};
        if (pass == job.rows.begin || chunks > slab_chunks) {
          __syncthreads();  // the old weights have been read
          stage_weights<Arithmetic, Tile>(product, job, slab, shared);
          __syncthreads();  // the weights are whole
        }
        if (first_row >= job.rows.end) continue;
        const Chunk* staged = shared + threadIdx.x % warp_threads;
#pragma unroll 1
        for (Index next = slab.begin + 1; next <= slab.end; ++next, staged += staged_per_chunk) {
          typename StreamedSums<Arithmetic, Tile>::FragmentsOfA fragments;
          stream.template take<Arithmetic>(fragments);
          if (next == chunks) {
            stream.seek(a, job.group, {first_row + pass_rows, job.rows.end}, product.uncut);
          }
          stream.fetch(a, next == chunks ? 0 : next, product.uncut);
          sums.add(fragments, staged);
        }
      }
      sums.write(product.c, job, first_row);
    }
  }
}

template <TensorArithmetic Arithmetic, class Tile, class T>
void multiply_streamed(Call& call, Product<T> product) {
  constexpr Index chunk_bytes = Tile::fragments_across * warp_threads * bytes_of<Chunk>;
  const Tuning& tuning = call.tuning();
  product.a = product.a.with_lines_by_depth(false);
  product.b = product.b.with_lines_by_depth(true);
  Tiling tiling{.down = 1, .across = ceil_div(product.columns, Tile::width), .jobs = 0};
  const Index resident = call.resources().multiprocessors * resident_blocks<Arithmetic, Tile>;
  product.pieces.cut(tiling.across, resident, pass_rows, tuning.staging_overhead);
  tiling.jobs = product.pieces.count() * tiling.across;

  const Index room = lesser(tuning.streamed_kib * 1024, call.resources().most_shared_bytes);
  const Index chunks = ceil_div(product.uncut, chunk_depth<T>);
  const Index slab_chunks = greater(lesser(chunks, room / chunk_bytes), 1);
  call.launch(stream_rows<Arithmetic, Tile>,
              {.blocks = tiling.jobs, .shared_bytes = slab_chunks * chunk_bytes}, product, tiling,
              slab_chunks);
}

}  // namespace rankops::detail::on_gpu
