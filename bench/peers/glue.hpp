// What a user of a bare matrix product has to write around it: threads, the bias and the ReLU.
#pragma once

#include <omp.h>

#include "peers/products.hpp"

namespace rankops::bench {

/// Calls task(i) for each i < count, and spares one thread the cost of a parallel region.
template <std::invocable<Index> Task>
void for_tasks(Index count, bool threaded, const Task& task) {
  if (threaded && count > 1 && omp_get_max_threads() > 1) {
#pragma omp parallel for
    for (Index at = 0; at < count; ++at) task(at);
  } else {
    for (Index at = 0; at < count; ++at) task(at);
  }
}

/// Into how many parts to cut each slot, so that every thread gets one.
inline Index parts_per_slot(Index slots) { return detail::ceil_div(omp_get_max_threads(), slots); }

/// The bias that a peer's product is added to.
inline void fill_with_bias(const float* __restrict bias, Index rows, Index columns, Index stride,
                           float* __restrict output) {
  for (Index row = 0; row < rows; ++row) {
    for (Index column = 0; column < columns; ++column) output[row * stride + column] = bias[column];
  }
}

inline void apply_relu(Index rows, Index columns, Index stride, float* __restrict output) {
  for (Index row = 0; row < rows; ++row, output += stride) {
    for (Index column = 0; column < columns; ++column)
      output[column] = std::max(output[column], 0.F);
  }
}

/// Elements [first, first + count) of grad_output, as a ReLU lets them through.
inline void copy_gated(const FcProblem<float>& p, Index first, Index count, float* __restrict to) {
  const float* __restrict const grad = &p.output[first];
  const float* __restrict const output = &p.activated[first];
  for (Index at = 0; at < count; ++at) {
    const float value = grad[at];
    to[at] = output[at] > 0 ? value : 0;
  }
}

/// One slot's transposed weights as codes up to ±63, with a scale for each output. Without VNNI the
/// peers' sums saturate on larger codes, so their manuals advise this. It costs them no time.
struct SevenBitWeights {
  SevenBitWeights(const FcProblem<float>& p, Index slot) {
    for (Index output = 0; output < p.outputs; ++output) {
      const std::span own(&p.weight[(slot * p.outputs + output) * p.inputs], p.inputs);
      scales.push_back(std::max(std::ranges::max(own), -std::ranges::min(own)) / 63);
      for (const float weight : own) codes.push_back(std::lround(weight / scales.back()));
    }
  }

  std::vector<std::int8_t> codes;
  std::vector<float> scales;
};

template <class T>
void add_rows(const T* __restrict from, Index rows, Index columns, float* __restrict sum) {
  for (Index row = 0; row < rows; ++row) {
    for (Index column = 0; column < columns; ++column) sum[column] += from[row * columns + column];
  }
}

}  // namespace rankops::bench
