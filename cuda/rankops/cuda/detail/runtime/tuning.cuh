// Every constant of the CUDA back end that only a GPU can settle.
//
// `./run gpu` sweeps the fields of `Tuning`, whose values were the best on an H100. The others are
// estimates, and are fixed when the code is compiled. No sum is cut by the size of the device, so
// the order of sums follows from shapes alone.
#pragma once

#include <chrono>

#include "rankops/core/index.hpp"

namespace rankops::detail::on_gpu {

struct Tuning {
  /// A grid is cut to this many blocks. Fewer stride more; more even out the last wave.
  Index blocks_per_multiprocessor = 64;

  /// batch_fc goes to cuBLAS if N, I and O all reach this. cuBLAS multiplies faster, but needs a
  /// pass of its own for the bias, and another for the bias's gradient.
  Index blas_extent_float = 256;
  Index blas_extent_double = 32;
  Index blas_extent_tensor_cores = 256;

  /// An entry of `FloatTiles`, `StreamedTiles` or `OuterTiles` to use whatever the shape.
  Index float_tile = dynamic;
  Index streamed_tile = dynamic;
  Index outer_tile = dynamic;

  /// A long sum is cut into waves of this many jobs, which is eight for each multiprocessor of an
  /// H100. A job's partial sums cost as much as `depth_overhead` more terms would.
  Index depth_jobs = 1056;
  Index depth_overhead = 64;

  /// A job that streams rows first stages the weights, which takes as long as this many rows do.
  Index staging_overhead = 64;

  /// Shared memory for those weights. With more, deep weights are staged only once; with less,
  /// several blocks fit on a multiprocessor.
  Index streamed_kib = 128;

  /// Sorted ids that one thread sums. More leave fewer edges to sum again, but make fewer threads.
  Index chunk_entries = 32;

  /// Long bags are summed in blocks of 2^this ids. Larger blocks need fewer launches, and make
  /// longer chains of additions.
  Index bag_block_bits = 8;

  /// A norm's backward pass cuts the rows into this many pieces at most, which is one wave of
  /// blocks. Each leaves a partial sum of the weight's and the bias's gradients.
  Index norm_pieces = 264;
};

/// The threads of a block: in most kernels, in `multiply_tiles`, and in `sum_outer_products`.
inline constexpr int block_threads = 256;
inline constexpr int tile_threads = 128;
inline constexpr int outer_threads = 128;

/// The blocks that must fit on a multiprocessor at once, in the kernels that pool or sum a table's
/// rows. More hide latency, but leave each thread fewer registers.
inline constexpr int resident_pool_blocks = 4;
inline constexpr int resident_table_blocks = 3;

/// `stream_rows` keeps two blocks on a multiprocessor if a tile's width, times the elements in a
/// register, is at most this. A wider tile would spill from the 128 registers that two blocks
/// leave.
inline constexpr int widest_paired_tile = 32;

/// The four lanes that share a streamed row prefetch addresses that lie this far apart.
inline constexpr int prefetch_bytes = 128;

/// `sum_outer_products` has the rows of this many steps in shared memory, or on their way there.
inline constexpr int outer_stages = 3;

/// Tiles are chosen for a GPU of this size, and jobs are cut for at most this many waves.
inline constexpr int usual_multiprocessors = 132;
inline constexpr int most_planned_waves = 8;

/// batch_fc never cuts a sum of up to this many terms for its output or its input's gradient.
inline constexpr Index longest_uncut_sum = 256;

/// The elements of a usual tile, by which batch_fc judges whether a result fills the GPU.
inline constexpr Index elements_in_a_job = 4096;

/// What NVIDIA advises for Hopper. With a workspace of ours, cuBLAS allocates none inside a graph.
inline constexpr Index blas_workspace_bytes = Index{32} << 20U;

/// The columns that a lane multiplies for the gradient of a bag's weight. More need fewer shuffles.
inline constexpr Index dot_columns_per_lane = 4;

/// A warp sums the losses of this many examples. Fewer fill the GPU with a smaller batch, but leave
/// more sums for the one warp that adds them up.
inline constexpr Index losses_in_a_warp = 256;

/// A thread holds this many packs of a norm's row, each of `norm_lanes` elements if they fit.
inline constexpr int held_packs = 4;
inline constexpr int norm_lanes = 4;

/// The lanes that add up one column's partial sums.
inline constexpr int lanes_for_partial_sums = 8;

/// A wait for other ranks spins for this long, and then sleeps between looks at the stream.
inline constexpr std::chrono::milliseconds spinning_time{20};
inline constexpr std::chrono::microseconds polling_pause{100};

/// Independent loads that a thread starts before it uses the first. More cost registers.
inline constexpr int loads_in_flight = 4;

template <class... Tiles>
struct TileList {};

/// A block computes Height × Width of C, Depth terms at a time, and a thread a patch of that.
/// Slowness is the time of a multiply-add in per cent of the best tile's, judged by its loads.
template <int Height, int Width, int Depth, int PatchHeight, int PatchWidth, int Slowness>
struct Tile;

/// A warp computes 32 rows of Width columns on tensor cores.
template <int Width, int Slowness>
struct StreamedTile;

/// A warp sums Height × Width products of two rows on tensor cores. A lane loads Rows rows at once.
template <int Height, int Width, int Rows, int Slowness>
struct OuterTile;

// Each tile costs compile time, so only float has many.
using FewTiles = TileList<Tile<64, 64, 16, 8, 4, 125>, Tile<128, 16, 16, 4, 4, 200>,
                          Tile<16, 16, 64, 4, 4, 300>>;
using FloatTiles = TileList<Tile<128, 64, 16, 8, 8, 100>, Tile<64, 64, 16, 8, 4, 125>,
                            Tile<128, 32, 16, 8, 4, 140>, Tile<128, 16, 16, 4, 4, 200>,
                            Tile<32, 32, 32, 4, 4, 200>, Tile<16, 16, 64, 4, 4, 300>>;
using StreamedTiles = TileList<StreamedTile<64, 100>, StreamedTile<32, 140>, StreamedTile<16, 220>>;

/// In the first of these, a lane reads 16 bytes of a row of A.
template <class T>
using OuterTiles = TileList<OuterTile<128 / int{sizeof(T)}, 64, 4, 100>, OuterTile<32, 32, 8, 160>,
                            OuterTile<16, 16, 8, 320>>;

}  // namespace rankops::detail::on_gpu
