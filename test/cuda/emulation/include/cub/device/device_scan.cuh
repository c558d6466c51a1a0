// Stands in for CUB's scan, whose input and output are the same or lie apart. Before CUDA 12.8
// it counts in an int.
#pragma once

#include <cub/two_phase.h>

#include <numeric>

namespace cub {

struct DeviceScan {
  template <class T>
  static cudaError_t InclusiveSum(void* scratch, std::size_t& bytes, T* from, T* to, int count,
                                  cudaStream_t stream) {
    if (from != to && emulation::overlap(from, count * sizeof(T), to, count * sizeof(T))) {
      return cudaErrorInvalidValue;
    }
    return emulation::two_phase(scratch, bytes, count, stream, [&]() -> emulation::Work {
      return [=] { std::partial_sum(from, from + count, to); };
    });
  }
};

}  // namespace cub
