// One optimiser step on rows that are found by address, from gradients that are already summed.
#pragma once

#include "rankops/cpu/detail/kernels/lanes.hpp"
#include "rankops/ops/optimizers.hpp"

namespace rankops::detail {

/// Where a row of weights and its optimiser's state start.
template <class S>
struct TrainedRow {
  S* weights;
  Computed<S>* state;
  Index id;  // seeds the row's stochastic rounding
};

/// How far apart the elements of every `TrainedRow` of a table lie.
struct TrainedStrides {
  Index weight = 1;
  Index state = 1;
  Index between_states = 0;  // from m to v, say
};

/// Steps rows[i] with gradients[i], for i < count. The rows up to `known` come next.
template <class Optimizer, class S>
struct StepRows {
  Index count = 0;
  Index known = 0;
  Index columns = 0;
  const TrainedRow<S>* rows = nullptr;
  TrainedStrides strides{};
  Rows<const Computed<S>> gradients{};
  StepRule<Optimizer, Computed<S>> rule{};
  bool stochastic = false;
  std::uint32_t step_key = 0;
};

inline namespace RANKOPS_ISA {

inline constexpr Index trained_rows_ahead = 32;

template <class Optimizer, class S>
void execute(const StepRows<Optimizer, S>& shared_job) {
  using T = Computed<S>;
  using Rule = StepRule<Optimizer, T>;
  constexpr int states = Rule::element_states;
  const StepRows<Optimizer, S> job = shared_job;
  const TrainedStrides strides = job.strides;
  const bool adjacent = strides.weight == 1 && strides.state == 1;
  const Index reach = adjacent ? lanes_across<T>(job.columns) : 1;
  for (Index at = 0; at < job.count; ++at) {
    if (at + trained_rows_ahead < job.known) {
      const TrainedRow<S>& next = job.rows[at + trained_rows_ahead];
      prefetch(next.weights, reach * bytes_of<S>);
      if constexpr (Rule::has_row_state) __builtin_prefetch(next.state);
      for (int k = 0; k < states; ++k) {
        prefetch(next.state + k * strides.between_states, reach * bytes_of<T>);
      }
    }
    const TrainedRow<S> row = job.rows[at];
    const T* const gradient = job.gradients.data + at * job.gradients.stride;
    T scale = 1;
    if constexpr (Rule::has_row_state) {
      const T squares = sum_across_row<T>(job.columns, true, [&](auto lanes, Index column) {
        const auto g = lanes.load(gradient + column);
        return g * g;
      });
      scale =
          job.rule.template row_scale<Scalar<T>>(*row.state, squares / static_cast<T>(job.columns));
    }
    [[maybe_unused]] const std::uint32_t row_key =
        HalfBits<S> && job.stochastic ? noise_key(job.step_key, to_size(row.id)) : 0;
    const Matrix<S> weights{row.weights, 0, strides.weight};
    const Matrix<T> state{row.state, strides.between_states, strides.state};
    across_row<T>(job.columns, adjacent,
                  [&]<class L>(L lanes, Index column) __attribute__((always_inline)) {
                    typename L::Vector g = lanes.load(gradient + column);
                    if constexpr (Rule::has_row_state) g *= L::splat(scale);
                    typename L::Vector kept[to_size(greater(states, 1))];
                    RANKOPS_UNROLL
                    for (int k = 0; k < states; ++k)
                      kept[k] = lanes.load(element<L>(state, k, column));
                    S* const weight = element<L>(weights, 0, column);
                    typename L::Vector w = job.rule.template step<L>(lanes.load(weight), g, kept);
                    RANKOPS_UNROLL
                    for (int k = 0; k < states; ++k)
                      lanes.store(element<L>(state, k, column), kept[k]);
                    if constexpr (HalfBits<S>) {
                      if (job.stochastic) w = L::template rounded_at_random<S>(w, row_key, column);
                    }
                    lanes.store(weight, w);
                  });
  }
}

}  // namespace RANKOPS_ISA
}  // namespace rankops::detail
