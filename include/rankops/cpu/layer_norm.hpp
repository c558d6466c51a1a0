// layer_norm on the CPU.
#pragma once

#include <algorithm>

#include "rankops/cpu/detail/tensors/bands.hpp"
#include "rankops/cpu/detail/tensors/staging.hpp"
#include "rankops/ops/layer_norm.hpp"

namespace rankops {
namespace detail {

/// A weight or a bias as one row of Real, which holds `absent` if the tensor is left out.
template <class Real, class T>
const Real* parameter_row(Workspace& work, const View<const T>& view, Index width, Real absent) {
  if (view.present()) return staged_input<Real>(work, view, Need::row_major).data();
  Real* const row = work.take<Real>(width);
  std::fill_n(row, width, absent);
  return row;
}

/// The gradients of weight and bias, which are summed in pieces of consecutive bands. The pieces do
/// not depend on the threads, and are added in order.
template <class Real>
class ParameterSums {
 public:
  ParameterSums(Workspace& work, Index rows, Index bands, Index width)
      : width_(width),
        stride_(round_up(2 * width, cache_line)),
        bands_(bands),
        length_(ceil_div(bands, pieces_for(rows))),
        sums_(work.take<Real>(pieces() * stride_)) {}

  Index pieces() const { return ceil_div(bands_, length_); }
  Range bands_of(Index piece) const { return nth_range(piece, length_, bands_); }

  /// Zeros for a piece's gradient of the weight, and after them for that of the bias.
  Real* start(Index piece) const {
    std::fill_n(sums_ + piece * stride_, 2 * width_, Real{0});
    return sums_ + piece * stride_;
  }

  template <class T>
  void finish(Workspace& work, const Grad<T>& grad_weight, const Grad<T>& grad_bias) const {
    for (Index piece = 1; piece < pieces(); ++piece) {
      run_kernel(Convert<Real, Real>{1, 2 * width_, {sums_ + piece * stride_}, {sums_}, true});
    }
    const auto write = [&](const Real* total, const Grad<T>& grad) {
      if (!grad.present()) return;
      copy_view<Real>(work, {total, grad.view().shape()}, grad.view(), grad.accumulates());
    };
    write(sums_, grad_weight);
    write(sums_ + width_, grad_bias);
  }

 private:
  /// Enough for the threads, and for no sum to lose its digits; but each piece costs about two
  /// rows.
  static Index pieces_for(Index rows) {
    return greater(lesser(ceil_div(rows, 32), 64), rows / 4096);
  }

  Index width_;
  Index stride_;
  Index bands_;
  Index length_;  // of a piece, in bands
  Real* sums_;
};

}  // namespace detail

/// Normalises x = input + residual over its last `axes` axes, multiplies by `weight` and adds
/// `bias`. `sum`, if it is given, gets x. `output` and `sum` may each be exactly `input` or
/// `residual`, and must not overlap other tensors.
///
/// Throws a `ShapeError` for a missing tensor, a wrong shape or a bad setting, and has then written
/// nothing.
template <RealElement T = float>
void layer_norm_forward(Cpu& cpu, const LayerNormForwardArgs<T, Host>& args) {
  using namespace detail;
  using Real = SumType<T>;
  check(args);
  if (args.input.size() == 0) return;
  Workspace work(cpu);
  const auto settings = NormSettings<Real>::of(args);
  const Bands bands = Bands::of_rows(args.input.shape(), args.axes,
                                     {&layout_of(args.input), &layout_of(args.residual),
                                      &layout_of(args.output), &layout_of(args.sum)});
  const int workers = work.workers_for(cycles_to_move(2, args.input.size() * bytes_of<Real>));
  const Real* const weight = parameter_row(work, args.weight, settings.width, Real{1});
  const Real* const bias = parameter_row(work, args.bias, settings.width, -Real{0});
  const BandReader<Stored<T>> input(work, bands, workers, args.input);
  const BandReader<Stored<T>> residual(work, bands, workers, args.residual, -Real{0});
  const BandWriter<Stored<T>> output(work, bands, workers, Grad<T>(args.output));
  const BandWriter<Stored<T>> sum(work, bands, workers, Grad<T>(args.sum));
  work.for_each(bands.count(), workers, [&](Index at, int worker) {
    const Band band = bands[at];
    run_kernel(NormaliseRows<Real>{.x = {band.rows.size(), settings, input.read(band, worker),
                                         residual.read(band, worker), sum.target(band, worker)},
                                   .weight = weight,
                                   .bias = bias,
                                   .output = output.target(band, worker)});
    sum.commit(band, worker);
    output.commit(band, worker);
  });
}

/// The gradients of `layer_norm_forward`, of which `grad_input` is the residual's too. It measures
/// the rows again, so the forward pass keeps nothing. Gradients must not overlap other tensors.
///
/// Throws a `ShapeError` for a missing tensor, a wrong shape or a bad setting, and has then written
/// nothing.
template <RealElement T = float>
void layer_norm_backward(Cpu& cpu, const LayerNormBackwardArgs<T, Host>& args) {
  using namespace detail;
  using Real = SumType<T>;
  check(args);
  Workspace work(cpu);
  const auto settings = NormSettings<Real>::of(args);
  if (args.input.size() == 0) {
    for (const Grad<T>* grad : {&args.grad_weight, &args.grad_bias}) {
      if (!grad->accumulates()) zero_view(work, grad->view());
    }
    return;
  }
  const Bands bands =
      Bands::of_rows(args.input.shape(), args.axes,
                     {&layout_of(args.input), &layout_of(args.residual),
                      &layout_of(args.grad_output), &layout_of(args.grad_input.view())});
  const int workers = work.workers_for(cycles_to_move(3, args.input.size() * bytes_of<Real>));
  const Real* const weight = parameter_row(work, args.weight, settings.width, Real{1});
  const BandReader<Stored<T>> input(work, bands, workers, args.input);
  const BandReader<Stored<T>> residual(work, bands, workers, args.residual);
  const BandReader<Stored<T>> grad_output(work, bands, workers, args.grad_output);
  const BandWriter<Stored<T>> grad_input(work, bands, workers, args.grad_input);
  const BandBuffers<Real> normals(work, bands, workers);
  const ParameterSums<Real> sums(work, args.input.size() / settings.width, bands.count(),
                                 settings.width);
  work.for_each(sums.pieces(), workers, [&](Index piece, int worker) {
    Real* const own_sums = sums.start(piece);
    const Range own = sums.bands_of(piece);
    for (Index at = own.begin; at < own.end; ++at) {
      const Band band = bands[at];
      run_kernel(NormGradients<Real>{.x = {band.rows.size(), settings, input.read(band, worker),
                                           residual.read(band, worker), normals(band, worker)},
                                     .weight = weight,
                                     .grad_output = grad_output.read(band, worker),
                                     .grad_input = grad_input.target(band, worker),
                                     .grad_weight = own_sums,
                                     .grad_bias = own_sums + settings.width});
      grad_input.commit(band, worker);
    }
  });
  sums.finish(work, args.grad_weight, args.grad_bias);
}

}  // namespace rankops
