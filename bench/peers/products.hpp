// The peers that only multiply, and what they share.
#pragma once

#include <omp.h>

#include "peers/peers.hpp"

namespace rankops::bench {

/// How each slot's weights are stored: [I, O], or [O, I] as by `torch.nn.Linear`.
enum class Weights : std::uint8_t { plain, transposed };

Contender libxsmm_fc(FcProblem<float>& problem, Pass pass, Weights weights = Weights::plain);
Contender onednn_fc(FcProblem<float>& problem, Pass pass);
Contender openblas_fc(FcProblem<float>& problem, Pass pass);

/// What `torch.nn.functional.linear` runs for each slot, and `baddbmm` on all at once.
Contender pytorch_linear(FcProblem<float>& problem, Weights weights);
Contender pytorch_baddbmm(FcProblem<float>& problem, Weights weights);

/// The kernels that each peer picked for this processor, in its own words.
std::string libxsmm_kernels();
std::string mkl_kernels();
std::string onednn_kernels();
std::string openblas_kernels();
std::string pytorch_kernels();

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

inline void add_rows(const float* __restrict from, Index rows, Index columns,
                     float* __restrict sum) {
  for (Index row = 0; row < rows; ++row) {
    for (Index column = 0; column < columns; ++column) sum[column] += from[row * columns + column];
  }
}

}  // namespace rankops::bench
