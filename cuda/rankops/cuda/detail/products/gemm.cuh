// Runs a Product: chooses a tile, cuts the work, and adds partial sums in a fixed order.
#pragma once

#include <algorithm>

#include "rankops/cuda/detail/runtime/call.cuh"
#include "rankops/cuda/detail/products/gemm_tile.cuh"

namespace rankops::detail::on_gpu::inline RANKOPS_ISA {

/// Enough jobs to fill a large GPU. A constant, so that the order of sums follows from shapes
/// alone.
inline constexpr Index plenty_of_jobs = 2048;

/// A shorter piece of the depth would cost more to add up than it gains.
inline constexpr Index least_piece_depth = 256;

/// partials holds one packed matrix of `rows` × `columns` for each piece.
template <class T>
__global__ void add_partials(const SumType<T>* partials, Pieces pieces, Index rows, Index columns,
                             Result<T> c) {
  const Index size = rows * columns;
  for (const Cell cell : ThreadCells(pieces.groups, size)) {
    const Range range = pieces.range_of(cell.row);
    const Index first = pieces.first_of(cell.row);
    const Index end = first + ceil_div(range.end - range.begin, pieces.length);
    SumType<T> sum = 0;
#pragma unroll 8
    for (Index piece = first; piece < end; ++piece) sum += partials[piece * size + cell.column];
    c.store(cell.row, cell.column / columns, cell.column % columns, sum);
  }
}

/// Has `write_partials` fill one matrix for each piece, and gives each group's sum of them to `c`.
template <class T, std::invocable<const Lines<SumType<T>>&> Write>
void sum_over_pieces(Call& call, const Pieces& pieces, Index rows, Index columns,
                     const Result<T>& c, const Write& write_partials) {
  auto* const partials = call.scratch<SumType<T>>(pieces.count(), rows * columns);
  write_partials({partials, rows * columns, columns});
  call.launch(add_partials<T>, threads_for(pieces.groups * rows * columns), partials, pieces, rows,
              columns, c);
}

template <class T, class Tile>
void multiply_with(Call& call, Product<T> product) {
  Tiling tiling{.down = 1, .across = ceil_div(product.columns, Tile::width), .jobs = 0};
  const auto launch = [&] {
    tiling.jobs = product.pieces.count() * tiling.down * tiling.across;
    call.launch(multiply_tiles<T, Tile>, {tiling.jobs, tile_threads}, product, tiling);
  };
  if (!product.cuts_depth) {
    product.pieces.length = Tile::height;
    launch();
    return;
  }
  tiling.down = ceil_div(product.uncut, Tile::height);
  const Index cuts = ceil_div(plenty_of_jobs, product.pieces.groups * tiling.down * tiling.across);
  product.pieces.length =
      round_up(greater(ceil_div(product.usual_depth(), cuts), least_piece_depth), Tile::depth);
  const Result<T> c = product.c;
  sum_over_pieces(call, product.pieces, product.uncut, product.columns, c,
                  [&](const Lines<SumType<T>>& partials) {
                    product.c = Result<T>{.unrounded = partials};
                    launch();
                  });
}

template <class T>
struct TileChoice {
  double cost;
  void (*multiply)(Call&, Product<T>);
};

/// `slowness` is the time of one multiply-add against the largest tile's. It is an estimate from
/// the tile's loads for each multiply-add, not a measurement.
template <class Tile, class T>
TileChoice<T> consider(const Product<T>& product, double slowness) {
  const auto padded = [](Index extent, Index step) {
    return static_cast<double>(round_up(greater(extent, 1), step));
  };
  return {slowness * padded(product.usual_rows(), Tile::height) *
              padded(product.columns, Tile::width) * padded(product.usual_depth(), Tile::depth),
          multiply_with<T, Tile>};
}

/// The tile that wastes least on padding. Float has more to choose from, as each costs compile
/// time.
template <class T>
TileChoice<T> choose_tile(const Product<T>& product) {
  const auto cheapest = [](std::initializer_list<TileChoice<T>> choices) {
    return std::min(choices, [](const auto& a, const auto& b) { return a.cost < b.cost; });
  };
  const TileChoice<T> common = cheapest({consider<Tile<64, 64, 16, 8, 4>>(product, 1.25),
                                         consider<Tile<128, 16, 16, 4, 4>>(product, 2),
                                         consider<Tile<16, 16, 64, 4, 4>>(product, 3)});
  if constexpr (std::same_as<T, float>) {
    return cheapest({consider<Tile<128, 64, 16, 8, 8>>(product, 1),
                     consider<Tile<128, 32, 16, 8, 4>>(product, 1.4),
                     consider<Tile<32, 32, 32, 4, 4>>(product, 2), common});
  } else {
    return common;
  }
}

template <class T>
void multiply(Call& call, Product<T> product) {
  if (product.pieces.groups == 0 || product.usual_rows() == 0 || product.columns == 0) return;
  product.a = product.a.along_memory();
  product.b = product.b.along_memory();
  choose_tile(product).multiply(call, product);
}

}  // namespace rankops::detail::on_gpu::inline RANKOPS_ISA
