// layer_norm on CUDA. A team of lanes takes each row.
#pragma once

#include <cmath>

#include "rankops/cuda/detail/runtime/call.cuh"
#include "rankops/cuda/detail/tensors/optional.cuh"
#include "rankops/ops/layer_norm.hpp"

namespace rankops {
namespace detail::on_gpu {

template <class T>
using NormOf = RowNorm<OneLane<SumType<T>>>;

/// The rows x = input + residual, and their weight.
template <class T>
struct NormedRows {
  using Real = SumType<T>;

  Index count;
  NormSettings<Real> settings;
  InputOr<T> input;
  InputOr<T> residual;
  InputOr<T> weight;

  __device__ Real operator[](Index at) const { return input[at] + residual[at]; }

  /// All of the team's lanes must call it.
  __device__ NormOf<T> measure(Team team, Index row) const {
    const Index first = row * settings.width;
    Real sum = 0;
    for (const Index column : team.columns(settings.width)) sum += (*this)[first + column];
    const Real centre = team.sum(sum) * settings.share_of_mean;
    Real distances = 0;
    Real squares = 0;
    for (const Index column : team.columns(settings.width)) {
      const Real distance = (*this)[first + column] - centre;
      distances += distance;
      squares += distance * distance;
    }
    distances = team.sum(distances);
    return NormOf<T>::of(settings, centre, distances, team.sum(squares));
  }
};

template <class T, class Args>
NormedRows<T> normed_rows(const Args& args) {
  const auto settings = NormSettings<SumType<T>>::of(args);
  return {args.input.size() / greater(settings.width, 1), settings, input_or(args.input),
          input_or(args.residual, -0.0F), input_or(args.weight, 1)};
}

template <class T>
__global__ void normalise_rows(Team team, NormedRows<T> x, InputOr<T> bias,
                               OptionalOutput<T> output, OptionalOutput<T> sum) {
  for (const Index row : team.rows(x.count)) {
    const NormOf<T> norm = x.measure(team, row);
    for (const Index column : team.columns(x.settings.width)) {
      const Index at = row * x.settings.width + column;
      const SumType<T> value = x[at];
      sum.write(at, value);
      output.write(at, norm(value) * x.weight[column] + bias[column]);
    }
  }
}

/// It leaves each row's measures in `norms`, for the gradient of the weight.
template <class T>
__global__ void differentiate_rows(Team team, NormedRows<T> x, InputOr<T> grad_output,
                                   OptionalOutput<T> grad_input, NormOf<T>* norms) {
  using Real = SumType<T>;
  for (const Index row : team.rows(x.count)) {
    const NormOf<T> norm = x.measure(team, row);
    if (team.leads()) norms[row] = norm;
    const Index first = row * x.settings.width;
    Real sum_of_g = 0;
    Real sum_of_gn = 0;
    for (const Index column : team.columns(x.settings.width)) {
      const Real g = grad_output[first + column] * x.weight[column];
      sum_of_g += g;
      sum_of_gn += g * norm(x[first + column]);
    }
    sum_of_g = team.sum(sum_of_g);
    const auto gradient =
        RowNormGradient<OneLane<Real>>::of(x.settings, norm.scale, sum_of_g, team.sum(sum_of_gn));
    for (const Index column : team.columns(x.settings.width)) {
      const Index at = first + column;
      grad_input.write(at, gradient(grad_output[at], x.weight[column], norm(x[at])));
    }
  }
}

/// The gradients of one column's weight and bias.
template <class Real>
struct ColumnSums {
  Real weight = 0;
  Real bias = 0;
};

/// Sums each column over pieces of `length` rows.
template <class T>
__global__ void sum_norm_pieces(NormedRows<T> x, InputOr<T> grad_output, const NormOf<T>* norms,
                                Index length, ColumnSums<SumType<T>>* pieces) {
  const Index width = x.settings.width;
  for (const Cell cell : ThreadCells(ceil_div(x.count, length), width)) {
    ColumnSums<SumType<T>> sums;
    for (Index row = cell.row * length; row < lesser((cell.row + 1) * length, x.count); ++row) {
      const Index at = row * width + cell.column;
      sums.weight += grad_output[at] * norms[row](x[at]);
      sums.bias += grad_output[at];
    }
    pieces[cell.row * width + cell.column] = sums;
  }
}

template <class T>
__global__ void add_norm_pieces(const ColumnSums<SumType<T>>* pieces, Extents extents,
                                OptionalOutput<T> grad_weight, OptionalOutput<T> grad_bias) {
  for (const Index column : thread_items(extents.width)) {
    ColumnSums<SumType<T>> sums;
    for (Index piece = 0; piece < extents.rows; ++piece) {
      sums.weight += pieces[piece * extents.width + column].weight;
      sums.bias += pieces[piece * extents.width + column].bias;
    }
    grad_weight.write(column, sums.weight);
    grad_bias.write(column, sums.bias);
  }
}

}  // namespace detail::on_gpu

/// Queues the norm of x = input + residual over its last `axes` axes, times `weight` and plus
/// `bias`. `sum`, if it is given, gets x. `output` and `sum` may each be exactly `input` or
/// `residual`, and must not overlap other tensors.
///
/// All tensors must lie on the context's device until the work has run. A missing tensor, a wrong
/// shape or a bad setting is a `ShapeError`, and nothing is queued.
template <RealElement T = float>
void layer_norm_forward(Cuda& gpu, const LayerNormForwardArgs<T, Device>& args) {
  using namespace detail::on_gpu;
  detail::check(args);
  Call call(gpu, "layer_norm_forward");
  const auto x = normed_rows<Stored<T>>(args);
  const Team team(x.settings.width);
  call.launch(normalise_rows<Stored<T>>, team.grid_for(x.count), team, x,
              input_or(args.bias, -0.0F), optional_output<T>(args.output),
              optional_output<T>(args.sum));
}

/// Queues the gradients of `layer_norm_forward`, of which `grad_input` is the residual's too.
/// Gradients must not overlap other tensors.
///
/// All tensors must lie on the context's device until the work has run. A missing tensor, a wrong
/// shape or a bad setting is a `ShapeError`, and nothing is queued.
template <RealElement T = float>
void layer_norm_backward(Cuda& gpu, const LayerNormBackwardArgs<T, Device>& args) {
  using namespace detail::on_gpu;
  using S = Stored<T>;
  detail::check(args);
  Call call(gpu, "layer_norm_backward");
  const auto x = normed_rows<S>(args);
  const Index width = x.settings.width;
  const bool sums_columns = args.grad_weight.present() || args.grad_bias.present();
  // Two stages of √N terms each keep the longest chain of additions short.
  const Index length = 1 + static_cast<Index>(std::sqrt(static_cast<double>(x.count)));
  const Extents extents{sums_columns ? detail::ceil_div(x.count, length) : 0, width};
  auto* const norms = call.scratch<NormOf<S>>(x.count);
  auto* const pieces = call.scratch<ColumnSums<SumType<T>>>(extents.rows, width);
  const Team team(width);
  call.launch(differentiate_rows<S>, team.grid_for(x.count), team, x, input_or(args.grad_output),
              optional_output(args.grad_input), norms);
  if (!sums_columns) return;
  call.launch(sum_norm_pieces<S>, threads_for(extents.rows * width), x, input_or(args.grad_output),
              norms, length, pieces);
  call.launch(add_norm_pieces<S>, threads_for(width), pieces, extents,
              optional_output(args.grad_weight), optional_output(args.grad_bias));
}

}  // namespace rankops
