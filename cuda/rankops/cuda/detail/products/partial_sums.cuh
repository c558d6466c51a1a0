// Long sums are cut into pieces, whose results are then added in a fixed order.
#pragma once

#include <cmath>

#include "rankops/cuda/detail/products/product.cuh"
#include "rankops/cuda/detail/runtime/call.cuh"

namespace rankops::detail::on_gpu {

/// For each piece, a matrix of `rows` × `pitch`, and then one row for the column sums.
template <class Sum>
struct Partials {
  Sum* data;
  Index rows;
  Index pitch;

  __host__ __device__ Index piece_size() const { return (rows + 1) * pitch; }
  __device__ Sum* row(Index piece, Index at) const {
    return data + piece * piece_size() + at * pitch;
  }
  __device__ Sum* column_sums(Index piece) const { return row(piece, rows); }

  Lines<Sum> lines() const { return {data, piece_size(), pitch}; }
};

/// Cuts the depth so that the tiles of all pieces fill the GPU.
template <class Tile, class T>
Tiling cut_depth(const Tuning& tuning, Product<T>& product) {
  const Index down = ceil_div(product.uncut, Tile::height);
  const Index across = ceil_div(product.columns, Tile::width);
  product.pieces.cut(down * across, tuning.depth_jobs, Tile::depth, tuning.depth_overhead);
  return {down, across, product.pieces.count() * down * across};
}

/// The row after C's last stands for the column sums.
template <class T>
__global__ void add_partials(Product<T> product, Partials<SumType<T>> partials, Index rows) {
  const Pieces& pieces = product.pieces;
  for (const auto [group, at] : ThreadCells(pieces.groups, rows * product.columns)) {
    const Index row = at / product.columns;
    const Index column = at % product.columns;
    const bool in_c = row < product.uncut;
    const Range range = pieces.range_of(group);
    const Index count = ceil_div(range.end - range.begin, pieces.length);
    const auto* const first = partials.row(pieces.first_of(group), in_c ? row : partials.rows);
    SumType<T> sum = 0;
#pragma unroll 8
    for (Index piece = 0; piece < count; ++piece)
      sum += first[piece * partials.piece_size() + column];
    if (in_c) {
      product.c.store(group, row, column, sum);
    } else {
      product.column_sums.store(group, 0, column, sum);
    }
  }
}

/// Has `write` fill partial sums of the given extents, and delivers each group's sum of them.
template <class T, std::invocable<const Partials<SumType<T>>&> Write>
void sum_over_pieces(Call& call, const Product<T>& product, Extents extents, const Write& write) {
  Partials<SumType<T>> partials{nullptr, extents.rows, extents.width};
  partials.data = call.scratch<SumType<T>>(product.pieces.count(), partials.piece_size());
  write(partials);
  const Index rows = product.uncut + (product.column_sums.present() ? 1 : 0);
  call.launch(add_partials<T>, threads_for(product.pieces.groups * rows * product.columns), product,
              partials, rows);
}

template <class T>
__global__ void sum_piece_columns(Lines<const T> b, Pieces pieces, Partials<SumType<T>> partials) {
  for (const Cell cell : ThreadCells(pieces.count(), partials.pitch)) {
    const auto [group, rows] = pieces[cell.row];
    const T* const column = b.data + group * b.group_stride + cell.column * b.step;
    SumType<T> sum = 0;
#pragma unroll 8
    for (Index row = rows.begin; row < rows.end; ++row) {
      sum += widen(column[row * b.line_stride]);
    }
    partials.column_sums(cell.row)[cell.column] = sum;
  }
}

/// Writes the `column_sums` of a product, if it has any, and nothing of C.
template <class T>
void sum_columns(Call& call, Product<T> product) {
  if (!product.column_sums.present()) return;
  product.uncut = 0;
  // Two stages of √N terms each keep the longest chain of additions short.
  const double length = std::sqrt(static_cast<double>(product.usual_depth()));
  product.pieces.length = greater(static_cast<Index>(length), warp_threads);
  sum_over_pieces(call, product, {0, product.columns}, [&](const Partials<SumType<T>>& partials) {
    call.launch(sum_piece_columns<T>, threads_for(product.pieces.count() * product.columns),
                product.b.with_lines_by_depth(true).lines, product.pieces, partials);
  });
}

}  // namespace rankops::detail::on_gpu
