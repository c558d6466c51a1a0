// How the threads of a grid share out work. Each loop strides, so any grid covers any size.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "rankops/cuda/detail/runtime/tuning.cuh"

namespace rankops::detail::on_gpu {

inline constexpr int warp_threads = 32;

/// The blocks that would give every piece of work its own. A launch may use fewer.
struct Grid {
  Index blocks = 0;
  int threads = block_threads;
  Index shared_bytes = 0;
};

constexpr Grid threads_for(Index items) { return {.blocks = ceil_div(items, block_threads)}; }

// A launch has far fewer than 2³² threads.
__device__ inline unsigned grid_thread() { return blockIdx.x * blockDim.x + threadIdx.x; }
__device__ inline unsigned grid_threads() { return gridDim.x * blockDim.x; }

struct Range {
  Index begin;
  Index end;
};

struct LoopEnd {};

/// first, first + stride, ... below `end`, for a range-based loop.
struct Strided {
  Index at;
  Index stride;
  Index limit;

  __device__ Strided begin() const { return *this; }
  __device__ static LoopEnd end() { return {}; }
  __device__ bool operator!=(LoopEnd /*end*/) const { return at < limit; }
  __device__ Index operator*() const { return at; }
  __device__ void operator++() { at += stride; }
};

/// This thread's share of [0, count).
__device__ inline Strided thread_items(Index count) {
  return {grid_thread(), grid_threads(), count};
}

/// This block's share of [0, count).
__device__ inline Strided block_items(Index count) { return {blockIdx.x, gridDim.x, count}; }

/// This warp's share of [0, count).
__device__ inline Strided warp_items(Index count) {
  return {grid_thread() / warp_threads, grid_threads() / warp_threads, count};
}

struct Extents {
  Index rows;
  Index width;
};

struct Cell {
  Index row;
  Index column;
};

/// This thread's share of a matrix that is not empty. Neighbouring threads get neighbouring cells
/// across the ends of rows too, so that no lane idles at any width.
class ThreadCells {
 public:
  __device__ ThreadCells(Index rows, Index width)
      : at_(cell_of(grid_thread(), width)),
        stride_(cell_of(grid_threads(), width)),
        rows_(rows),
        width_(width) {}

  __device__ ThreadCells begin() const { return *this; }
  __device__ static LoopEnd end() { return {}; }
  __device__ bool operator!=(LoopEnd /*end*/) const { return at_.row < rows_; }
  __device__ Cell operator*() const { return at_; }

  __device__ void operator++() {
    at_.row += stride_.row;
    at_.column += stride_.column;
    if (at_.column >= width_) {
      at_.column -= width_;
      ++at_.row;
    }
  }

 private:
  __device__ static Cell cell_of(unsigned flat, Index width) {
    const auto divisor = static_cast<unsigned>(lesser(width, UINT32_MAX));
    return {flat / divisor, flat % divisor};
  }

  Cell at_;
  Cell stride_;
  Index rows_;
  Index width_;
};

/// Lanes of one warp that work on one row together, so that they can sum across it.
class Team {
 public:
  /// The smallest power of two that reaches `lanes`, or a warp.
  explicit Team(Index lanes) {
    while (size_ < warp_threads && size_ < lanes) size_ *= 2;
  }

  __host__ __device__ Index size() const { return size_; }
  Grid grid_for(Index rows) const { return threads_for(rows * size_); }

  /// This team's share of [0, count), and this lane's share of [0, width).
  __device__ Strided rows(Index count) const {
    return {grid_thread() / size_, grid_threads() / size_, count};
  }
  __device__ Strided columns(Index width) const {
    return {threadIdx.x & (size_ - 1), size_, width};
  }

  __device__ bool leads() const { return (threadIdx.x & (size_ - 1)) == 0; }

  /// All of the team's lanes must call it, as they must `leaders`.
  template <class Sum>
  __device__ Sum sum(Sum value) const {
    for (unsigned distance = size_ / 2; distance > 0; distance /= 2) {
      value += __shfl_xor_sync(mask(), value, static_cast<int>(distance));
    }
    return value;
  }

  /// The leader's value.
  template <class T>
  __device__ T leaders(T value) const {
    return __shfl_sync(mask(), value, static_cast<int>(first_lane()));
  }

 private:
  __device__ unsigned first_lane() const { return threadIdx.x % warp_threads & ~(size_ - 1); }
  __device__ unsigned mask() const { return (~0U >> (warp_threads - size_)) << first_lane(); }

  unsigned size_ = 1;
};

/// The first index in [0, count) that fails `holds`, or `count`. Stays in range for any predicate.
template <class Predicate>
__device__ Index partition_point(Index count, const Predicate& holds) {
  Index low = 0;
  while (low < count) {
    const Index middle = low + (count - low) / 2;
    if (holds(middle)) {
      low = middle + 1;
    } else {
      count = middle;
    }
  }
  return low;
}

}  // namespace rankops::detail::on_gpu
