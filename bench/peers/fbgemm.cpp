// FBGEMM's products with packed fp16 and int8 weights, as PyTorch ships them.
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/quantized/PackedParams.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/quantize_per_channel.h>
#include <ATen/ops/zeros.h>

#include "peers/glue.hpp"

namespace rankops::bench {

// What quantized.linear_relu_dynamic_fp16 runs, here spared its dispatch and the making of its
// output. That operator too applies the ReLU afterwards. The weights are packed beforehand.
Contender fbgemm_fp16(FcProblem<float>& p) {
  struct Layer {
    c10::intrusive_ptr<LinearPackedParamsBase> weights;
    at::Tensor input;
    at::Tensor output;
  };
  const at::Tensor x = at::from_blob(p.input.data(), {p.slots, p.rows, p.inputs});
  const at::Tensor w = at::from_blob(p.weight.data(), {p.slots, p.outputs, p.inputs});
  const at::Tensor b = at::from_blob(p.bias.data(), {p.slots, p.outputs});
  const at::Tensor y = at::from_blob(p.output.data(), {p.slots, p.rows, p.outputs});
  const auto prepack =
      c10::Dispatcher::singleton().findSchemaOrThrow("quantized::linear_prepack_fp16", "");
  const auto layers = std::make_shared<std::vector<Layer>>();
  for (Index slot = 0; slot < p.slots; ++slot) {
    torch::jit::Stack stack{w[slot].clone(), b[slot]};
    prepack.callBoxed(stack);
    layers->push_back({stack.front().toCustomClass<LinearPackedParamsBase>(), x[slot], y[slot]});
  }
  // Threads take whole slots, or else FBGEMM shares each among them.
  const auto form = [&p, layers](bool by_slots) -> Call {
    return [=, &p] {
      for_tasks(std::ssize(*layers), by_slots, [&](Index slot) {
        Layer& layer = (*layers)[slot];
        layer.weights->apply_dynamic_out(layer.input, layer.output, false);
        apply_relu(p.rows, p.outputs, p.outputs, &p.output[slot * p.rows * p.outputs]);
      });
    };
  };
  return {"FBGEMM", fastest_of({form(false), form(true)})};
}

// What quantized.linear_relu_dynamic runs, here spared its dispatch. It makes its own output.
Contender fbgemm_int8(FcProblem<float>& p) {
  struct Layer {
    c10::intrusive_ptr<LinearPackedParamsBase> weights;
    at::Tensor input;
    at::Tensor output;
  };
  at::globalContext().setQEngine(at::QEngine::FBGEMM);
  const at::Tensor x = at::from_blob(p.input.data(), {p.slots, p.rows, p.inputs});
  const at::Tensor w = at::from_blob(p.weight.data(), {p.slots, p.outputs, p.inputs});
  const at::Tensor b = at::from_blob(p.bias.data(), {p.slots, p.outputs});
  const auto prepack =
      c10::Dispatcher::singleton().findSchemaOrThrow("quantized::linear_prepack", "");
  const auto layers = std::make_shared<std::vector<Layer>>();
  for (Index slot = 0; slot < p.slots; ++slot) {
    SevenBitWeights own(p, slot);
    torch::jit::Stack stack{
        at::quantize_per_channel(w[slot], at::from_blob(own.scales.data(), {p.outputs}).clone(),
                                 at::zeros({p.outputs}, at::kLong), 0, at::kQInt8),
        b[slot]};
    prepack.callBoxed(stack);
    layers->push_back({stack.front().toCustomClass<LinearPackedParamsBase>(), x[slot], {}});
  }
  const auto form = [layers](bool by_slots) -> Call {
    return [=] {
      for_tasks(std::ssize(*layers), by_slots, [&](Index slot) {
        Layer& layer = (*layers)[slot];
        layer.output.reset();  // so that the next one can have its memory
        layer.output = layer.weights->apply_dynamic_relu(layer.input, false);
      });
    };
  };
  const auto publish = [&p, layers] {
    for (auto next = p.output.begin(); const Layer& layer : *layers) {
      next = std::copy_n(layer.output.data_ptr<float>(), layer.output.numel(), next);
    }
  };
  return {"FBGEMM", fastest_of({form(false), form(true)}), publish};
}

}  // namespace rankops::bench
