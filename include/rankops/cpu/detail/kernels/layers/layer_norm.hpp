// Both passes of a norm, on a band of rows.
#pragma once

#include "rankops/cpu/detail/kernels/products/ending.hpp"
#include "rankops/ops/layer_norm.hpp"

namespace rankops::detail {

/// The rows x = input + residual. `sum` gets them, and may be one of the two.
template <class T>
struct NormInput {
  Index rows = 0;
  NormSettings<T> settings{};
  Matrix<const T> input{};
  Matrix<const T> residual{};
  Matrix<T> sum{};
};

template <class T>
struct NormaliseRows {
  NormInput<T> x{};
  const T* weight = nullptr;
  const T* bias = nullptr;
  Matrix<T> output{};
};

/// It uses `x.sum` as scratch, and adds to `grad_weight` and `grad_bias`.
template <class T>
struct NormGradients {
  NormInput<T> x{};
  const T* weight = nullptr;
  Matrix<const T> grad_output{};
  Matrix<T> grad_input{};
  T* grad_weight = nullptr;
  T* grad_bias = nullptr;
};

/// Rows go through each pass in groups, so that their sums do not wait for each other.
inline constexpr int normalised_together = 4;

inline namespace RANKOPS_ISA {

/// `value`, with zeros in the lanes that lie past the end of a row.
template <class L>
[[gnu::always_inline]] inline auto within_row(L /*lanes*/, typename L::Vector value) {
  return value;
}

template <class L>
[[gnu::always_inline]] inline auto within_row(FirstLanes<L> lanes, typename L::Vector value) {
  static constexpr typename L::Real ones[16] = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};
  return L::if_zero(lanes.load(ones), L::splat(0), value);
}

/// `Rows` rows from `first` on, measured. Each has its own sums, so its bits are those that it
/// would have alone.
template <class T, int Rows>
struct NormGroup {
  using L = Lanes<T>;
  using V = typename L::Vector;

  [[gnu::always_inline]] NormGroup(const NormInput<T>& x, Index first)
      : sum(x.sum.from(first, 0)), width(x.settings.width) {
    const Matrix<const T> input = x.input.from(first, 0);
    const Matrix<const T> residual = x.residual.from(first, 0);
    V centre[Rows];
    V distances[Rows];
    V squares[Rows];
    RANKOPS_UNROLL
    for (int row = 0; row < Rows; ++row) centre[row] = distances[row] = squares[row] = L::splat(0);
    across([&](auto lanes, int row, Index at) __attribute__((always_inline)) {
      const V value = lanes.load(input.at(row) + at) + lanes.load(residual.at(row) + at);
      lanes.store(sum.at(row) + at, value);
      centre[row] += value;
    });
    RANKOPS_UNROLL
    for (int row = 0; row < Rows; ++row) {
      centre[row] = L::splat(L::total(centre[row]) * x.settings.share_of_mean);
    }
    across([&](auto lanes, int row, Index at) __attribute__((always_inline)) {
      const V distance = within_row(lanes, lanes.load(sum.at(row) + at) - centre[row]);
      distances[row] += distance;
      squares[row] = L::multiply_add(distance, distance, squares[row]);
    });
    RANKOPS_UNROLL
    for (int row = 0; row < Rows; ++row) {
      norm[row] =
          RowNorm<L>::of(x.settings, centre[row], L::total(distances[row]), L::total(squares[row]));
    }
  }

  /// Calls step(lanes, row, column) for each vector of the rows.
  template <class Step>
  [[gnu::always_inline]] void across(const Step& step) const {
    in_vectors<L>(width, [&](auto lanes, Index at) __attribute__((always_inline)) {
      RANKOPS_UNROLL
      for (int row = 0; row < Rows; ++row) step(lanes, row, at);
    });
  }

  Matrix<T> sum;
  Index width;
  RowNorm<L> norm[Rows];
};

template <int Rows, class T>
void execute_group(const NormaliseRows<T>& job, Index first) {
  using L = Lanes<T>;
  const NormGroup<T, Rows> group(job.x, first);
  const Matrix<T> output = job.output.from(first, 0);
  const T* const weights = job.weight;
  const T* const biases = job.bias;
  in_vectors<L>(group.width, [&](auto lanes, Index at) __attribute__((always_inline)) {
    const auto weight = lanes.load(weights + at);
    const auto bias = lanes.load(biases + at);
    RANKOPS_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const auto normal = group.norm[row](lanes.load(group.sum.at(row) + at));
      lanes.store(output.at(row) + at, L::multiply_add(normal, weight, bias));
    }
  });
}

template <int Rows, class T>
void execute_group(const NormGradients<T>& shared_job, Index first) {
  using L = Lanes<T>;
  using V = typename L::Vector;
  const NormGradients<T> job = shared_job;
  const NormGroup<T, Rows> group(job.x, first);
  const Matrix<const T> grad_output = job.grad_output.from(first, 0);
  const Matrix<T> grad_input = job.grad_input.from(first, 0);
  V sum_of_g[Rows];
  V sum_of_gn[Rows];
  RANKOPS_UNROLL
  for (int row = 0; row < Rows; ++row) sum_of_g[row] = sum_of_gn[row] = L::splat(0);
  in_vectors<L>(group.width, [&](auto lanes, Index at) __attribute__((always_inline)) {
    const V weight = lanes.load(job.weight + at);
    V grad_weight = lanes.load(job.grad_weight + at);
    V grad_bias = lanes.load(job.grad_bias + at);
    RANKOPS_UNROLL
    for (int row = 0; row < Rows; ++row) {
      T* const own = group.sum.at(row) + at;
      const V normal = within_row(lanes, group.norm[row](lanes.load(own)));
      const V grad = lanes.load(grad_output.at(row) + at);
      lanes.store(own, normal);
      sum_of_g[row] = L::multiply_add(grad, weight, sum_of_g[row]);
      sum_of_gn[row] = L::multiply_add(grad * weight, normal, sum_of_gn[row]);
      grad_weight = L::multiply_add(grad, normal, grad_weight);
      grad_bias += grad;
    }
    lanes.store(job.grad_weight + at, grad_weight);
    lanes.store(job.grad_bias + at, grad_bias);
  });
  RowNormGradient<L> gradient[Rows];
  RANKOPS_UNROLL
  for (int row = 0; row < Rows; ++row) {
    gradient[row] = RowNormGradient<L>::of(job.x.settings, group.norm[row].scale,
                                           L::total(sum_of_g[row]), L::total(sum_of_gn[row]));
  }
  group.across([&](auto lanes, int row, Index at) __attribute__((always_inline)) {
    lanes.store(grad_input.at(row) + at,
                gradient[row](lanes.load(grad_output.at(row) + at), lanes.load(job.weight + at),
                              lanes.load(group.sum.at(row) + at)));
  });
}

template <class Job>
void execute_in_groups(const Job& job) {
  Index row = 0;
  for (; row + normalised_together <= job.x.rows; row += normalised_together) {
    execute_group<normalised_together>(job, row);
  }
  for (; row < job.x.rows; ++row) execute_group<1>(job, row);
}

template <class T>
void execute(const NormaliseRows<T>& job) {
  execute_in_groups(job);
}

template <class T>
void execute(const NormGradients<T>& job) {
  execute_in_groups(job);
}

}  // namespace
}  // namespace rankops::detail
