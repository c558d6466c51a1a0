// OpenVINO's fully connected layers, one for each slot, which it runs faster than a batched
// product.
#include <openvino/op/add.hpp>
#include <openvino/op/constant.hpp>
#include <openvino/op/convert.hpp>
#include <openvino/op/fake_quantize.hpp>
#include <openvino/op/matmul.hpp>
#include <openvino/op/multiply.hpp>
#include <openvino/op/relu.hpp>
#include <openvino/openvino.hpp>

#include "peers/glue.hpp"

namespace rankops::bench {
namespace {

using Value = ov::Output<ov::Node>;
namespace op = ov::op::v0;

ov::Core& core() {
  static ov::Core& own = *new ov::Core;  // its threads must outlast every model
  return own;
}

ov::Shape shape(Index rows, Index columns) {
  return {detail::to_size(rows), detail::to_size(columns)};
}

template <class T>
Value constant(ov::element::Type type, Index rows, Index columns, const T* values) {
  return op::Constant::create(type, shape(rows, columns),
                              std::vector<T>(values, values + rows * columns));
}

/// The graph that its own quantiser writes, with the input's range calibrated beforehand.
Value quantized_product(const FcProblem<float>& p, Index slot, const Value& input) {
  const SevenBitWeights weights(p, slot);
  const float range[] = {-1, 1};
  const Value low = constant(ov::element::f32, 1, 1, range);
  const Value high = constant(ov::element::f32, 1, 1, range + 1);
  const Value codes = constant(ov::element::i8, p.outputs, p.inputs, weights.codes.data());
  return std::make_shared<op::MatMul>(
      std::make_shared<op::FakeQuantize>(input, low, high, low, high, 256),
      std::make_shared<ov::op::v1::Multiply>(
          std::make_shared<op::Convert>(codes, ov::element::f32),
          constant(ov::element::f32, p.outputs, 1, weights.scales.data())),
      false, true);
}

Value product(const FcProblem<float>& p, Index slot, const Value& input, ov::element::Type stored) {
  if (stored == ov::element::i8) return quantized_product(p, slot, input);
  Value weights = constant(stored, p.outputs, p.inputs, &p.weight[slot * p.inputs * p.outputs]);
  if (stored != ov::element::f32) {
    weights = std::make_shared<op::Convert>(weights, ov::element::f32);
    weights.get_node()->get_rt_info()["decompression_0"] = "";
  }
  return std::make_shared<op::MatMul>(input, weights, false, true);
}

Call compiled(FcProblem<float>& p, ov::element::Type stored, ov::element::Type computed,
              int threads) {
  ov::ParameterVector inputs;
  ov::OutputVector outputs;
  for (Index slot = 0; slot < p.slots; ++slot) {
    inputs.push_back(std::make_shared<op::Parameter>(ov::element::f32, shape(p.rows, p.inputs)));
    outputs.push_back(std::make_shared<op::Relu>(std::make_shared<ov::op::v1::Add>(
        product(p, slot, inputs.back(), stored),
        constant(ov::element::f32, 1, p.outputs, &p.bias[slot * p.outputs]))));
  }
  ov::InferRequest request =
      core()
          .compile_model(std::make_shared<ov::Model>(outputs, inputs), "CPU",
                         ov::hint::performance_mode(ov::hint::PerformanceMode::LATENCY),
                         ov::hint::inference_precision(computed),
                         ov::hint::enable_cpu_pinning(false), ov::inference_num_threads(threads))
          .create_infer_request();
  for (std::size_t slot = 0; slot < inputs.size(); ++slot) {
    request.set_input_tensor(
        slot, {ov::element::f32, shape(p.rows, p.inputs), &p.input[slot * p.rows * p.inputs]});
    request.set_output_tensor(
        slot, {ov::element::f32, shape(p.rows, p.outputs), &p.output[slot * p.rows * p.outputs]});
  }
  return [request]() mutable { request.infer(); };
}

}  // namespace

// Without BF16 instructions it computes in float, from weights of either width.
Contender openvino_fc(FcProblem<float>& p, Precision precision, int threads) {
  using ov::element::bf16, ov::element::f32;
  std::vector<Call> forms;
  for (int own = 1; own <= threads; ++own) {
    forms.push_back(compiled(p, precision == Precision::int8 ? ov::element::i8 : f32, f32, own));
    if (precision != Precision::bfloat16) continue;
    const auto abilities = core().get_property("CPU", ov::device::capabilities);
    const bool has_bf16 = std::ranges::count(abilities, ov::device::capability::BF16) > 0;
    forms.push_back(compiled(p, bf16, has_bf16 ? bf16 : f32, own));
  }
  return {"OpenVINO", fastest_of(forms)};
}

}  // namespace rankops::bench
