// torch.ops.rankops.activation
#include "../layer.hpp"

namespace rankops_torch::activation_layer {

Tensor forward(const Tensor& input, const OptionalTensor& gate, const OptionalTensor& residual,
               const std::string& activation) {
  Tensor output;
  run<OwnBackEnd>("activation", input, [&]<class T>(OwnBackEnd& on, const OwnTensors<T>& call) {
    rankops::activation_forward<T>(on.context(), {.input = call.read("input", input),
                                                  .gate = call.read("gate", gate),
                                                  .residual = call.read("residual", residual),
                                                  .output = call.make(output, shape_of(input)),
                                                  .activation = activation_named(activation)});
  });
  return output;
}

std::tuple<Tensor, Tensor> backward(const Tensor& grad_output, const Tensor& input,
                                    const OptionalTensor& gate, const std::string& activation,
                                    bool for_input, bool for_gate) {
  Tensor grad_input, grad_gate;
  run<OwnBackEnd>("activation", input, [&]<class T>(OwnBackEnd& on, const OwnTensors<T>& call) {
    rankops::activation_backward<T>(
        on.context(), {.input = call.read("input", input),
                       .gate = call.read("gate", gate),
                       .grad_output = call.read("grad_output", grad_output),
                       .grad_input = call.make(grad_input, shape_of(input), for_input),
                       .grad_gate = call.make(grad_gate, shape_of(input), for_gate),
                       .activation = activation_named(activation)});
  });
  return {grad_input, grad_gate};
}

Extents shape(const Extents& input) { return extents_of(rankops::activation_shape(input)); }

[[maybe_unused]] const bool added = add_layer({
    .name = "activation",
    .forward = {"(Tensor input, Tensor? gate=None, Tensor? residual=None, str activation='none') "
                "-> (Tensor output)",
                TORCH_BOX(&forward)},
    .backward = {"(Tensor grad_output, Tensor input, Tensor? gate, str activation, bool for_input, "
                 "bool for_gate) -> (Tensor grad_input, Tensor grad_gate)",
                 TORCH_BOX(&backward)},
    .shapes = {{"(int[] input) -> int[]", TORCH_BOX(&shape)}},
    .autocast = "widest",
    .shared_gradients = "residual=grad_output",
});

}  // namespace rankops_torch::activation_layer
