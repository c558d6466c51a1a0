// Runs a Product: chooses tensor cores or plain arithmetic, and then a tile.
#pragma once

#include <algorithm>
#include <iterator>

#include "rankops/cuda/detail/products/gemm_tile.cuh"
#include "rankops/cuda/detail/products/outer_products.cuh"
#include "rankops/cuda/detail/products/stream_rows.cuh"

namespace rankops::detail::on_gpu {

/// The time of a product in this tile, in no particular unit. It counts the padding, and the
/// multiprocessors that too few jobs leave idle.
template <class Tile, class T>
double cost_in(const Product<T>& product) {
  const auto padded = [](Index extent, Index step) {
    return static_cast<double>(round_up(greater(extent, 1), step));
  };
  const double depth = padded(product.usual_depth(), Tile::depth);
  const double all_terms = padded(product.pieces.groups, 1) * depth *
                           padded(product.usual_rows(), Tile::height) *
                           padded(product.columns, Tile::width);
  const double in_a_job = Tile::height * Tile::width * (product.cuts_depth ? Tile::depth : depth);
  return Tile::slowness * std::max(all_terms, usual_multiprocessors * in_a_job);
}

/// Calls use(tile) with the cheapest of the tiles, or with number `forced` if they have one.
template <class... Tiles, class T, class Use>
void with_best_tile(TileList<Tiles...> /*tiles*/, Index forced, const Product<T>& product,
                    const Use& use) {
  const double costs[] = {cost_in<Tiles>(product)...};
  const Index best =
      is_below(forced, std::ssize(costs)) ? forced : std::ranges::min_element(costs) - costs;
  Index number = 0;
  ((number++ == best ? use(Tiles()) : void()), ...);
}

template <class T>
void multiply_plainly(Call& call, const Product<T>& product) {
  using Tiles = std::conditional_t<std::same_as<T, float>, FloatTiles, FewTiles>;
  with_best_tile(Tiles(), call.tuning().float_tile, product,
                 [&]<class Tile>(Tile) { multiply_tiled<Tile>(call, product); });
}

template <TensorArithmetic Arithmetic, class T>
void multiply_on_tensor_cores(Call& call, const Product<T>& product) {
  if (product.cuts_depth) {
    with_best_tile(OuterTiles<T>(), call.tuning().outer_tile, product,
                   [&]<class Tile>(Tile) { multiply_outer<Arithmetic, Tile>(call, product); });
  } else {
    with_best_tile(StreamedTiles(), call.tuning().streamed_tile, product,
                   [&]<class Tile>(Tile) { multiply_streamed<Arithmetic, Tile>(call, product); });
  }
}

/// Whether our products of T use `mma`. It is the code that needs sm_80, and not only the device: a
/// new GPU also runs code that was compiled for an old one.
template <class T>
bool uses_tensor_cores(const Call& call) {
  const CudaOptions& options = call.gpu().options();
  const bool wanted =
      HalfElement<T> || (std::same_as<T, float> && (options.tf32 || options.tf32x3));
  if (!wanted || !may_lack_tensor_cores) return wanted;
  cudaFuncAttributes code{};
  call.check("cudaFuncGetAttributes", cudaFuncGetAttributes(&code, add_partials<T>));
  return code.ptxVersion >= 80;
}

template <class T>
void multiply(Call& call, const Product<T>& product) {
  if (product.pieces.groups == 0 || product.columns == 0) return;
  if (product.usual_rows() == 0) {
    sum_columns(call, product);
  } else if (!uses_tensor_cores<T>(call)) {
    if constexpr (!HalfElement<T> || may_lack_tensor_cores) multiply_plainly(call, product);
  } else if constexpr (HalfElement<T>) {
    multiply_on_tensor_cores<OneTerm<T>>(call, product);
  } else if constexpr (std::same_as<T, float>) {
    if (call.gpu().options().tf32) {
      multiply_on_tensor_cores<OneTerm<float>>(call, product);
    } else {
      multiply_on_tensor_cores<ThreeTerms>(call, product);
    }
  }
}

}  // namespace rankops::detail::on_gpu
