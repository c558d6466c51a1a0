// Both passes of a norm, on a band of rows.
#pragma once

#include "rankops/cpu/detail/kernels/products/squares.hpp"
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

/// A pass that sums takes rows in groups, so that no addition waits for the one before.
inline constexpr int normalised_together = 4;

/// The most rows of a job. All go through one pass before the next, which hides the wait for each
/// row's sums and its root.
inline constexpr Index most_normalised_rows = 32;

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

/// Calls body.operator()<Rows>(first) for groups that cover so many rows.
template <class Body>
[[gnu::always_inline]] inline void in_groups(Index rows, const Body& body) {
  Index first = 0;
  for (; first + normalised_together <= rows; first += normalised_together) {
    body.template operator()<normalised_together>(first);
  }
  for (; first < rows; ++first) body.template operator()<1>(first);
}

/// Prefetches a group's share of some rows, for one vector's step across it. It takes them for
/// adjacent, as they usually are.
template <int Rows, class T>
[[gnu::always_inline]] inline void prefetch_share(const T* first_row, Index column) {
  RANKOPS_UNROLL
  for (Index at = 0; at < Rows * Lanes<T>::width * bytes_of<T>; at += cache_line) {
    prefetch_past(first_row, column * Rows * bytes_of<T> + at);
  }
}

/// A band's last pass fetches the rows that follow it, which the next band is likely to have. That
/// gains a quarter on tensors that the cache does not hold.
template <int Rows, class T>
[[gnu::always_inline]] inline void prefetch_next_band(const NormInput<T>& x, Index first,
                                                      Index column) {
  const auto prefetch = [&](const Matrix<const T>& rows) __attribute__((always_inline)) {
    const auto later = to_size((first + x.rows) * rows.row_stride * bytes_of<T>);  // maybe too far
    prefetch_share<Rows>(
        reinterpret_cast<const T*>(reinterpret_cast<std::uintptr_t>(rows.data) + later), column);
  };
  prefetch(x.input);
  prefetch(x.residual);
}

/// to[row] = the sum of the lanes of vectors[row], in an order that does not depend on `Rows`.
template <int Rows, class T>
[[gnu::always_inline]] inline void store_totals(const typename Lanes<T>::Vector (&vectors)[Rows],
                                                T* to) {
  constexpr int side = Squares<T>::side;
  RANKOPS_UNROLL
  for (int first = 0; first < Rows; first += side) {
    typename Lanes<T>::Vector some[side];
    RANKOPS_UNROLL
    for (int at = 0; at < side; ++at) some[at] = vectors[(first + at) % Rows];
    const auto totals = Squares<T>::totals(some);
    __builtin_memcpy(to + first, &totals, lesser(side, Rows) * sizeof(T));
  }
}

/// The first two passes over a band, which measure its rows. Each row has its own sums, so its bits
/// are those that it would have alone.
template <class T>
class MeasuredRows {
  using L = Lanes<T>;
  using V = typename L::Vector;

 public:
  /// The second pass needs no new memory. So it fetches the rows of `wanted`, for the third.
  MeasuredRows(const NormInput<T>& x, const Matrix<const T>& wanted) {
    in_groups(x.rows, [&]<int Rows>(Index first) { add<Rows>(x, first); });
    in_groups(x.rows, [&]<int Rows>(Index first) { spread<Rows>(x, wanted, first); });
    in_vectors<L>(x.rows, [&](auto lanes, Index row) {
      const auto norm = RowNorm<L>::of(x.settings, L::splat(0), lanes.load(distances_ + row),
                                       lanes.load(squares_ + row));
      L::store(scales_ + row, norm.scale);
      L::store(shifts_ + row, norm.shift);
    });
  }

  [[gnu::always_inline]] RowNorm<L> operator[](Index row) const {
    return {L::splat(centres_[row]), L::splat(scales_[row]), L::splat(shifts_[row])};
  }

 private:
  template <int Rows>
  [[gnu::always_inline]] void add(const NormInput<T>& x, Index first) {
    const Matrix<const T> input = x.input.from(first, 0);
    const Matrix<const T> residual = x.residual.from(first, 0);
    const Matrix<T> sum = x.sum.from(first, 0);
    V totals[Rows];
    RANKOPS_UNROLL
    for (int row = 0; row < Rows; ++row) totals[row] = L::splat(0);
    in_vectors<L>(x.settings.width, [&](auto lanes, Index at) __attribute__((always_inline)) {
      RANKOPS_UNROLL
      for (int row = 0; row < Rows; ++row) {
        const V value = lanes.load(input.at(row) + at) + lanes.load(residual.at(row) + at);
        lanes.store(sum.at(row) + at, value);
        totals[row] += value;
      }
    });
    RANKOPS_UNROLL
    for (int row = 0; row < Rows; ++row) totals[row] *= L::splat(x.settings.share_of_mean);
    store_totals(totals, centres_ + first);
  }

  template <int Rows>
  [[gnu::always_inline]] void spread(const NormInput<T>& x, const Matrix<const T>& wanted,
                                     Index first) {
    const Matrix<T> sum = x.sum.from(first, 0);
    const T* const soon = wanted.at(first);
    V distances[Rows];
    V squares[Rows];
    RANKOPS_UNROLL
    for (int row = 0; row < Rows; ++row) distances[row] = squares[row] = L::splat(0);
    in_vectors<L>(x.settings.width, [&](auto lanes, Index at) __attribute__((always_inline)) {
      prefetch_share<Rows>(soon, at);
      RANKOPS_UNROLL
      for (int row = 0; row < Rows; ++row) {
        const V distance =
            within_row(lanes, lanes.load(sum.at(row) + at) - L::splat(centres_[first + row]));
        distances[row] += distance;
        squares[row] = L::multiply_add(distance, distance, squares[row]);
      }
    });
    store_totals(distances, distances_ + first);
    store_totals(squares, squares_ + first);
  }

  T centres_[most_normalised_rows];
  T distances_[most_normalised_rows];
  T squares_[most_normalised_rows];
  T scales_[most_normalised_rows];
  T shifts_[most_normalised_rows];
};

template <class T>
void execute(const NormaliseRows<T>& shared_job) {
  using L = Lanes<T>;
  const MeasuredRows<T> norms(shared_job.x, {shared_job.output.data, shared_job.output.row_stride});
  const NormaliseRows<T> job = shared_job;
  in_groups(job.x.rows, [&]<int Rows>(Index first) __attribute__((always_inline)) {
    const Matrix<T> sum = job.x.sum.from(first, 0);
    const Matrix<T> output = job.output.from(first, 0);
    RowNorm<L> own[Rows];
    RANKOPS_UNROLL
    for (int row = 0; row < Rows; ++row) own[row] = norms[first + row];
    in_vectors<L>(job.x.settings.width, [&](auto lanes, Index at) __attribute__((always_inline)) {
      prefetch_next_band<Rows>(job.x, first, at);
      const auto weight = lanes.load(job.weight + at);
      const auto bias = lanes.load(job.bias + at);
      RANKOPS_UNROLL
      for (int row = 0; row < Rows; ++row) {
        lanes.store(output.at(row) + at,
                    L::multiply_add(own[row](lanes.load(sum.at(row) + at)), weight, bias));
      }
    });
  });
}

/// The third pass over a group. It normalises `x.sum` in place, adds to the gradients of weight and
/// bias, and leaves each row's sums of g and of g · n.
template <int Rows, class T>
void sum_gradients(const NormGradients<T>& shared_job, const MeasuredRows<T>& norms, Index first,
                   T* sums_of_g, T* sums_of_gn) {
  using L = Lanes<T>;
  using V = typename L::Vector;
  const NormGradients<T> job = shared_job;
  const Matrix<T> sum = job.x.sum.from(first, 0);
  const Matrix<const T> grad_output = job.grad_output.from(first, 0);
  V of_g[Rows];
  V of_gn[Rows];
  RANKOPS_UNROLL
  for (int row = 0; row < Rows; ++row) of_g[row] = of_gn[row] = L::splat(0);
  in_vectors<L>(job.x.settings.width, [&](auto lanes, Index at) __attribute__((always_inline)) {
    prefetch_share<Rows>(job.grad_input.at(first), at);
    const V weight = lanes.load(job.weight + at);
    V grad_weight = lanes.load(job.grad_weight + at);
    V grad_bias = lanes.load(job.grad_bias + at);
    RANKOPS_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const V normal = within_row(lanes, norms[first + row](lanes.load(sum.at(row) + at)));
      const V grad = lanes.load(grad_output.at(row) + at);
      lanes.store(sum.at(row) + at, normal);
      of_g[row] = L::multiply_add(grad, weight, of_g[row]);
      of_gn[row] = L::multiply_add(grad * weight, normal, of_gn[row]);
      grad_weight = L::multiply_add(grad, normal, grad_weight);
      grad_bias += grad;
    }
    lanes.store(job.grad_weight + at, grad_weight);
    lanes.store(job.grad_bias + at, grad_bias);
  });
  store_totals(of_g, sums_of_g + first);
  store_totals(of_gn, sums_of_gn + first);
}

template <class T>
void execute(const NormGradients<T>& shared_job) {
  using L = Lanes<T>;
  const MeasuredRows<T> norms(shared_job.x, shared_job.grad_output);
  T sums_of_g[most_normalised_rows];
  T sums_of_gn[most_normalised_rows];
  in_groups(shared_job.x.rows, [&]<int Rows>(Index first) {
    sum_gradients<Rows>(shared_job, norms, first, sums_of_g, sums_of_gn);
  });
  const NormGradients<T> job = shared_job;
  for (Index row = 0; row < job.x.rows; ++row) {
    const auto gradient =
        RowNormGradient<L>::of(job.x.settings, norms[row].scale, sums_of_g[row], sums_of_gn[row]);
    const T* const normal = job.x.sum.at(row);
    const T* const grad_output = job.grad_output.at(row);
    T* const grad_input = job.grad_input.at(row);
    in_vectors<L>(job.x.settings.width, [&](auto lanes, Index at) __attribute__((always_inline)) {
      prefetch_next_band<1>(job.x, row, at);
      lanes.store(grad_input + at, gradient(lanes.load(grad_output + at),
                                            lanes.load(job.weight + at), lanes.load(normal + at)));
    });
  }
}

}  // namespace
}  // namespace rankops::detail
