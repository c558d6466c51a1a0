// One optimiser step on some rows of a table.
#pragma once

#include "rankops/cpu/detail/kernels/lanes.hpp"

namespace rankops::detail {

enum class Optimizer : std::uint8_t { sgd, adagrad, rowwise_adagrad };

/// Updates table[rows[s]] for s in [begin, end). Its gradient is gradients[s], or with `starts`
/// the sum of gradients[positions[k]] for k in [starts[s], starts[s + 1]).
template <class S>
struct UpdateRows {
  Index begin = 0;
  Index end = 0;
  Index columns = 0;
  Optimizer optimizer = Optimizer::sgd;
  const Index* rows = nullptr;
  const Index* starts = nullptr;
  const Index* positions = nullptr;
  Matrix<const S> gradients{};
  Matrix<S> table{};
  Matrix<Computed<S>> accumulator{};
  Computed<S> learning_rate = 0;
  Computed<S> epsilon = 0;
};

inline namespace RANKOPS_ISA {

template <Optimizer Rule, class S>
void update_rows(const UpdateRows<S> job) {
  using T = Computed<S>;
  const bool adjacent = job.table.column_stride == 1 && job.gradients.column_stride == 1 &&
                        job.accumulator.column_stride == 1;
  const Index row_length = adjacent ? lanes_across<T>(job.columns) : 1;
  constexpr Index ahead = rows_ahead / 2;  // each row has two pages
  for (Index at = job.begin; at < job.end; ++at) {
    if (at + ahead < job.end) {
      const Index next = job.rows[at + ahead];
      prefetch(job.table.at(next), row_length * bytes_of<S>);
      if constexpr (Rule != Optimizer::sgd) {
        prefetch(job.accumulator.at(next),
                 (Rule == Optimizer::adagrad ? row_length : 1) * bytes_of<T>);
      }
    }
    const Index row = job.rows[at];
    const auto gradient = [&]<class L>(L lanes, Index column) {
      if (job.starts == nullptr) return lanes.load(element<L>(job.gradients, at, column));
      auto sum = L::splat(0);
      for (Index k = job.starts[at]; k < job.starts[at + 1]; ++k) {
        sum += lanes.load(element<L>(job.gradients, job.positions[k], column));
      }
      return sum;
    };

    T rate = job.learning_rate;
    if constexpr (Rule == Optimizer::rowwise_adagrad) {
      const T squares = sum_across_row<T>(job.columns, adjacent, [&](auto lanes, Index column) {
        const auto g = gradient(lanes, column);
        return g * g;
      });
      T& history = *job.accumulator.at(row);
      history += squares / static_cast<T>(job.columns);
      rate /= Scalar<T>::root(history) + job.epsilon;
    }
    across_row<T>(job.columns, adjacent, [&]<class L>(L lanes, Index column) {
      auto step = gradient(lanes, column);
      if constexpr (Rule == Optimizer::adagrad) {
        T* const history = element<L>(job.accumulator, row, column);
        const auto squares = L::multiply_add(step, step, lanes.load(history));
        lanes.store(history, squares);
        step /= L::root(squares) + L::splat(job.epsilon);
      }
      S* const weight = element<L>(job.table, row, column);
      lanes.store(weight, L::multiply_add(L::splat(-rate), step, lanes.load(weight)));
    });
  }
}

template <class S>
void execute(const UpdateRows<S>& job) {
  switch (job.optimizer) {
    case Optimizer::sgd:
      return update_rows<Optimizer::sgd>(job);
    case Optimizer::adagrad:
      return update_rows<Optimizer::adagrad>(job);
    case Optimizer::rowwise_adagrad:
      return update_rows<Optimizer::rowwise_adagrad>(job);
  }
}

}  // namespace RANKOPS_ISA
}  // namespace rankops::detail
