// layer_norm on CUDA.
#pragma once

#include "rankops/cuda/detail/layers/norm_rows.cuh"

namespace rankops {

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
  const Index width = x.settings.width;
  const auto bias = input_or(args.bias, width, -0.0F);
  const auto output = optional_output<T>(args.output, width);
  const auto sum = optional_output<T>(args.sum, width);
  with_best_form<norm_lanes>(
      [&]<Form F>(F /*form*/) {
        const Squad squad(width / F::lanes);
        call.launch(normalise_rows<Stored<T>, F>,
                    {.blocks = squad.passes(x.count), .shared_bytes = Squad::shared_bytes}, squad,
                    x, bias, output, sum);
      },
      x, bias, output, sum);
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
  const auto grad_output = input_or(args.grad_output, width);
  const auto grad_input = optional_output(args.grad_input, width);
  const bool sums_columns = args.grad_weight.present() || args.grad_bias.present();
  NormPieces<SumType<T>> pieces{.width = width};
  with_best_form<norm_lanes>(
      [&]<Form F>(F /*form*/) {
        const Squad squad(width / F::lanes);
        const Index passes = squad.passes(x.count);
        // Without packs, a block needs half as many registers.
        const Index most = call.tuning().norm_pieces * (F::is_plain ? 1 : 2);
        pieces.passes = detail::greater(detail::ceil_div(passes, most), 1);
        pieces.count = detail::ceil_div(passes, pieces.passes);
        pieces.sums = call.scratch<ColumnSums<SumType<T>>>(sums_columns ? pieces.count : 0, width);
        call.launch(
            differentiate_rows<S, F>,
            {.blocks = pieces.count, .shared_bytes = HeldColumnSums<SumType<T>, F>::shared_bytes},
            squad, x, grad_output, grad_input, pieces);
      },
      x, grad_output, grad_input);
  if (!sums_columns) return;
  const Team team(lanes_for_partial_sums);
  call.launch(add_norm_pieces<S>, team.grid_for(width), team, pieces,
              optional_output(args.grad_weight, width), optional_output(args.grad_bias, width));
}

}  // namespace rankops
