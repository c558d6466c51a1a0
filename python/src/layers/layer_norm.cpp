// torch.ops.rankops.layer_norm
#include "../layer.hpp"

namespace rankops_torch::layer_norm_layer {

Tensor forward(const Tensor& input, const OptionalTensor& residual, const OptionalTensor& weight,
               const OptionalTensor& bias, Index axes, double epsilon, bool rms) {
  Tensor output;
  run<OwnBackEnd>("layer_norm", input, [&]<class T>(OwnBackEnd& on, const OwnTensors<T>& call) {
    rankops::layer_norm_forward<T>(on.context(), {.input = call.read("input", input),
                                                  .residual = call.read("residual", residual),
                                                  .weight = call.read("weight", weight),
                                                  .bias = call.read("bias", bias),
                                                  .output = call.make(output, shape_of(input)),
                                                  .axes = axes,
                                                  .epsilon = epsilon,
                                                  .rms = rms});
  });
  return output;
}

std::tuple<Tensor, Tensor, Tensor> backward(const Tensor& grad_output, const Tensor& input,
                                            const OptionalTensor& residual,
                                            const OptionalTensor& weight,
                                            const OptionalTensor& /*bias*/, Index axes,
                                            double epsilon, bool rms, bool for_input,
                                            bool for_weight, bool for_bias) {
  const auto shapes = rankops::layer_norm_grad_shape(shape_of(input), shape_of(grad_output), axes);
  Tensor grad_input, grad_weight, grad_bias;
  run<OwnBackEnd>("layer_norm", input, [&]<class T>(OwnBackEnd& on, const OwnTensors<T>& call) {
    rankops::layer_norm_backward<T>(
        on.context(), {.input = call.read("input", input),
                       .residual = call.read("residual", residual),
                       .weight = call.read("weight", weight),
                       .grad_output = call.read("grad_output", grad_output),
                       .grad_input = call.make(grad_input, shapes.grad_input, for_input),
                       .grad_weight = call.make(grad_weight, shapes.grad_weight, for_weight),
                       .grad_bias = call.make(grad_bias, shapes.grad_bias, for_bias),
                       .axes = axes,
                       .epsilon = epsilon,
                       .rms = rms});
  });
  return {grad_input, grad_weight, grad_bias};
}

Extents shape(const Extents& input) { return extents_of(rankops::layer_norm_shape(input).output); }

[[maybe_unused]] const bool added = add_layer({
    .name = "layer_norm",
    .forward = {"(Tensor input, Tensor? residual=None, Tensor? weight=None, Tensor? bias=None, "
                "int axes=1, float epsilon=1e-05, bool rms=False) -> (Tensor output)",
                TORCH_BOX(&forward)},
    .backward = {"(Tensor grad_output, Tensor input, Tensor? residual, Tensor? weight, "
                 "Tensor? bias, int axes, float epsilon, bool rms, bool for_input, "
                 "bool for_weight, bool for_bias) "
                 "-> (Tensor grad_input, Tensor grad_weight, Tensor grad_bias)",
                 TORCH_BOX(&backward)},
    .shapes = {{"(int[] input) -> int[]", TORCH_BOX(&shape)}},
    .autocast = "widest",
    .shared_gradients = "residual=grad_input",
});

}  // namespace rankops_torch::layer_norm_layer
