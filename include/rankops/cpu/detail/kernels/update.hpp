// One optimiser step on rows that are found by address, each as soon as its gradient is summed.
#pragma once

#include "rankops/cpu/detail/kernels/row_sum.hpp"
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

/// Group g is the sum, in order, of weights[k] · rows[members[k]] for k in
/// [starts[g], starts[g + 1]). Its bits are those of the same segment of `PoolRows`.
template <class S>
struct GroupMembers {
  Matrix<const S> rows{};
  const Index* starts = nullptr;
  const Index* members = nullptr;
  const Computed<S>* weights = nullptr;  // 1 when null
  Index last_known = 0;                  // how far `members` may be read ahead
};

/// Steps rows[g] with the sum of group g, for g < count. The rows up to `known` come next.
template <class Optimizer, class S, class U>
struct StepRows {
  Index count = 0;
  Index known = 0;
  Index columns = 0;
  const TrainedRow<S>* rows = nullptr;
  TrainedStrides strides{};
  GroupMembers<U> terms{};
  Computed<S>* sum = nullptr;  // room for one row
  StepRule<Optimizer, Computed<S>> rule{};
  bool stochastic = false;
  std::uint32_t step_key = 0;
};

inline namespace RANKOPS_ISA {

template <std::size_t Bytes>
struct FloatVector {
  using Type [[gnu::vector_size(Bytes)]] = float;
};

/// The row to prefetch while the k-th member is added.
template <class S>
[[gnu::always_inline]] inline const S* upcoming_term(const GroupMembers<S>& terms, Index k) {
  return terms.rows.at(terms.members[lesser(k + rows_ahead / 2, terms.last_known)]);
}

/// Writes the sum of one group to `total`.
template <class S, class T>
[[gnu::noinline]] void add_up_members(const GroupMembers<S> terms, Index group, Index all_columns,
                                      T* total) {
  const auto add_up = [&]<class L, int Vectors, bool Partial>(Index first, Index columns) {
    using Reader = RowReader<L, Vectors, Partial, S>;
    const Reader reader(terms.rows, all_columns, first, columns);
    RowSum<L, Vectors, Partial, S, T> sum(reader, columns, 0);
    for (Index k = terms.starts[group], end = terms.starts[group + 1]; k < end; ++k) {
      prefetch_lines<Reader::lines>(upcoming_term(terms, k) + first, reader.bytes, true);
      sum.add(reader.rows.data + terms.members[k] * reader.rows.stride,
              L::splat(terms.weights != nullptr ? terms.weights[k] : 1));
    }
    sum.store(total + first, false);
  };
  for_row_sums<T>(all_columns, terms.rows.column_stride == 1, add_up);
}

/// Prefetches the rows that come after rows[at], of which `reach` elements will be used.
template <class Optimizer, class S, class U>
[[gnu::always_inline]] inline void prefetch_trained(const StepRows<Optimizer, S, U>& job, Index at,
                                                    Index reach) {
  using Rule = StepRule<Optimizer, Computed<S>>;
  const Index state_bytes = reach * bytes_of<Computed<S>>;
  const auto ask = [&](Index next, const auto& for_part) __attribute__((always_inline)) {
    const TrainedRow<S>& row = job.rows[next];
    for_part(row.weights, reach * bytes_of<S>);
    if constexpr (Rule::has_row_state) __builtin_prefetch(row.state);
    RANKOPS_UNROLL
    for (int k = 0; k < Rule::element_states; ++k) {
      for_part(row.state + k * job.strides.between_states, state_bytes);
    }
  };
  if (job.columns * bytes_of<Computed<S>> < cache_line) {
    ask(lesser(at + trained_rows_ahead, job.known - 1),
        [](const void* part, Index bytes)
            __attribute__((always_inline)) { prefetch_lines<1>(part, bytes, true); });
    return;
  }
  if (at % burst_rows == 0) {
    for (Index next = at + burst_rows; next < lesser(at + 2 * burst_rows, job.known); ++next) {
      __builtin_prefetch(job.rows[next].weights);
      if constexpr (Rule::has_row_state || Rule::element_states > 0) {
        __builtin_prefetch(job.rows[next].state);
      }
    }
  }
  if (Rule::element_states == 0 && state_bytes <= cache_line &&
      !may_straddle(job.rows[0].weights, state_bytes)) {
    return;  // the burst brings all of such a row
  }
  ask(lesser(at + burst_rows / 2, job.known - 1),
      [](const void* part, Index bytes) __attribute__((always_inline)) { prefetch(part, bytes); });
}

/// One row's step, with the gradient factor · term.
template <class Optimizer, class S, class U, class T = Computed<S>>
[[gnu::always_inline]] inline void step_row(const StepRows<Optimizer, S, U>& job,
                                            const TrainedRow<S> row, const T* term, T factor,
                                            bool adjacent) {
  using Rule = StepRule<Optimizer, T>;
  constexpr int states = Rule::element_states;
  const auto gradient = [&]<class L>(L lanes, Index column) __attribute__((always_inline)) {
    return L::multiply_add(L::splat(factor), lanes.load(term + column), L::splat(0));
  };
  T scale = 1;
  if constexpr (Rule::has_row_state) {
    const T squares = sum_across_row<T>(job.columns, true, [&](auto lanes, Index column) {
      const auto g = gradient(lanes, column);
      return g * g;
    });
    scale =
        job.rule.template row_scale<Scalar<T>>(*row.state, squares / static_cast<T>(job.columns));
  }
  [[maybe_unused]] const std::uint32_t row_key =
      HalfBits<S> && job.stochastic ? noise_key(job.step_key, to_size(row.id)) : 0;
  const Matrix<S> weights{row.weights, 0, job.strides.weight};
  const Matrix<T> state{row.state, job.strides.between_states, job.strides.state};
  const auto step = [&]<class L>(L lanes, Index column) __attribute__((always_inline)) {
    typename L::Vector g = gradient(lanes, column);
    if constexpr (Rule::has_row_state) g *= L::splat(scale);
    typename L::Vector kept[to_size(greater(states, 1))];
    RANKOPS_UNROLL
    for (int k = 0; k < states; ++k) kept[k] = lanes.load(element<L>(state, k, column));
    S* const weight = element<L>(weights, 0, column);
    const typename L::Vector before = lanes.load(weight);
    typename L::Vector w = job.rule.template step<L>(before, g, kept);
    RANKOPS_UNROLL
    for (int k = 0; k < states; ++k) lanes.store(element<L>(state, k, column), kept[k]);
    if constexpr (HalfBits<S>) {
      using Floats = typename FloatVector<sizeof w>::Type;
      w = __builtin_bit_cast(typename L::Vector,
                             saturated<format_of<S>>(__builtin_bit_cast(Floats, w),
                                                     __builtin_bit_cast(Floats, before)));
      if (job.stochastic) w = L::template rounded_at_random<S>(w, row_key, column);
    }
    lanes.store(weight, w);
  };
  across_row<T>(job.columns, adjacent, step);
}

// Summing and stepping take turns row by row, so that additions fill the wait for the table. A
// group of one term, the most common, goes from that term straight to the step's registers.
template <class Optimizer, class S, class U>
void execute(const StepRows<Optimizer, S, U>& shared_job) {
  using T = Computed<S>;
  const StepRows<Optimizer, S, U> job = shared_job;
  const bool adjacent = job.strides.weight == 1 && job.strides.state == 1;
  const Index reach = adjacent ? lanes_across<T>(job.columns) : 1;
  for (Index at = 0; at < job.count; ++at) {
    prefetch_trained(job, at, reach);
    const T* term = nullptr;
    T factor = 1;
    if constexpr (std::same_as<U, T>) {
      const Index k = job.terms.starts[at];
      if (job.terms.starts[at + 1] == k + 1 && job.terms.rows.column_stride == 1) {
        prefetch(upcoming_term(job.terms, k), job.columns * bytes_of<U>);
        term = job.terms.rows.at(job.terms.members[k]);
        if (job.terms.weights != nullptr) factor = job.terms.weights[k];
      }
    }
    if (term == nullptr) {
      add_up_members(shared_job.terms, at, job.columns, job.sum);
      term = job.sum;
    }
    step_row(job, job.rows[at], term, factor, adjacent);
  }
}

}  // namespace
}  // namespace rankops::detail
