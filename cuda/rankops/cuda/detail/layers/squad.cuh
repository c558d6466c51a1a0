// The threads that share a row and hold it in their registers.
#pragma once

#include "rankops/cuda/detail/runtime/grid.cuh"
#include "rankops/cuda/detail/runtime/instructions.cuh"
#include "rankops/cuda/detail/tensors/elements.cuh"

namespace rankops::detail::on_gpu {

/// From one thread to a whole block. Each holds `held_packs` of the row, and together they hold one
/// strip. Only a row that is too wide for a block has several strips. In one pass, each squad of a
/// block takes one row.
class Squad {
 public:
  /// What `sum` needs.
  static constexpr Index shared_bytes = block_threads / warp_threads * bytes_of<Pack<double, 2>>;

  explicit Squad(Index packs) : packs_(packs), team_(ceil_div(packs, held_packs)) {
    while (size_ < block_threads && strip_packs() < packs) size_ *= 2;
  }

  __host__ __device__ Index packs() const { return packs_; }
  __host__ __device__ int strip_packs() const { return size_ * held_packs; }
  __host__ __device__ int in_a_block() const { return block_threads / size_; }
  __host__ __device__ Index passes(Index rows) const { return ceil_div(rows, in_a_block()); }
  __device__ bool has_strips() const { return packs_ > strip_packs(); }

  /// Which of the block's squads this is.
  __device__ int number() const { return static_cast<int>(threadIdx.x) / size_; }
  __device__ Index row_in(Index pass) const { return pass * in_a_block() + number(); }

  /// Where in a strip this thread's k-th pack lies.
  __device__ int place(int k) const {
    return k * size_ + (static_cast<int>(threadIdx.x) & (size_ - 1));
  }

  /// All threads of the block must call it.
  template <class Real, int N>
  __device__ Pack<Real, N> sum(Pack<Real, N> values) const {
    for (int at = 0; at < N; ++at) values[at] = team_.sum(values[at]);
    if (size_ <= warp_threads) return values;
    auto* const of_warps = shared_memory<Pack<Real, N>>();
    __syncthreads();  // the old contents have been read
    if (team_.leads()) of_warps[threadIdx.x / warp_threads] = values;
    __syncthreads();  // each warp has left its sum
    const int warps = size_ / warp_threads;
    values = {};
    for (int warp = 0; warp < warps; ++warp) values += of_warps[number() * warps + warp];
    return values;
  }

 private:
  Index packs_;
  Team team_;
  int size_ = 1;
};

}  // namespace rankops::detail::on_gpu
