#include "peers/products.hpp"
#include "rows.hpp"

namespace rankops::bench {
namespace {

/// The problem's weights are transposed, as PyTorch stores them.
PackedWeights packed(Cpu& cpu, FcProblem<float>& p, Precision precision) {
  return {cpu, view(p.weight, {p.slots, p.outputs, p.inputs}).transposed(1, 2), precision};
}

Call packed_call(Cpu& cpu, FcProblem<float>& p, Precision precision, Activation activation) {
  return [&cpu, &p, activation, weights = packed(cpu, p, precision)] {
    packed_fc_forward(cpu, {.input = view(p.input, {p.slots, p.rows, p.inputs}),
                            .weight = weights,
                            .bias = view(p.bias, {p.slots, p.outputs}),
                            .output = view(p.output, {p.slots, p.rows, p.outputs}),
                            .activation = activation});
  };
}

std::string packed_row(const std::string& group, const std::string& kind, const Shape& size) {
  return group + "/packed_fc " + kind + "/" + label({size[0], size[1], size[2], size[3]});
}

std::vector<Contender> peers_in(Precision precision, FcProblem<float>& p, int threads) {
  switch (precision) {
    case Precision::float32:
      return {onednn_packed(p, precision), openvino_fc(p, precision, threads)};
    case Precision::float16:
      return {fbgemm_fp16(p)};
    case Precision::bfloat16:
      return {onednn_packed(p, precision), openvino_fc(p, precision, threads)};
    case Precision::int8:
      return {fbgemm_int8(p), onnx_runtime_int8(p, threads), openvino_fc(p, precision, threads)};
  }
  return {};
}

/// `tolerance` allows for each contender's own rounding.
void add_packed(const std::string& group, const std::string& name, Precision precision,
                double tolerance, const Shape& size) {
  add_row(packed_row(group, name, size), [=](benchmark::State& state, int threads) {
    Cpu cpu = context(threads);
    FcProblem<float> p{size[0], size[1], size[2], size[3], Activation::relu};
    std::vector<Contender> rivals = peers_in(precision, p, threads);
    if (precision != Precision::float32) {
      rivals.push_back({.name = "rankops in float",
                        .run = packed_call(cpu, p, Precision::float32, p.activation),
                        .compared = false});
    }
    rivals.push_back(fma_limit(static_cast<double>(std::ssize(p.output) * p.inputs), 4, threads));
    Output output(p.output);
    output.tolerance = tolerance;
    race(state, packed_call(cpu, p, precision, p.activation), rivals, {std::as_const(output)});
  });
}

/// What an activation adds to a product.
void add_activation(const std::string& name, Activation activation, const Shape& size) {
  add_row(packed_row("main", name, size), [=](benchmark::State& state, int threads) {
    Cpu cpu = context(threads);
    FcProblem<float> p{size[0], size[1], size[2], size[3]};
    const Contender without{.name = "without it",
                            .run = packed_call(cpu, p, Precision::float32, Activation::none),
                            .compared = false};
    const double seconds =
        race(state, packed_call(cpu, p, Precision::float32, activation), {without}, {});
    state.counters["µs for a million values"] =
        1e12 * seconds * (1 - state.counters[without.name]) / static_cast<double>(p.output.size());
  });
}

void add_packing(const std::string& name, Precision precision, const Shape& size) {
  add_row(packed_row("sweep", "packing " + name, size), [=](benchmark::State& state, int threads) {
    Cpu cpu = context(threads);
    FcProblem<float> p{size[0], size[1], size[2], size[3]};
    race(state, [&] { packed(cpu, p, precision); },
         {memcpy_limit(4 * std::ssize(p.weight), threads)}, {});
  });
}

}  // namespace

void add_packed_fc_rows() {
  for (const auto& [name, precision, tolerance] :
       {std::tuple{"int8", Precision::int8, 0.15}, std::tuple{"bf16", Precision::bfloat16, 0.05},
        std::tuple{"fp16", Precision::float16, 0.001},
        std::tuple{"float", Precision::float32, 0.001}}) {
    for (const Shape& size :
         {Shape{1, 1, 1024, 1024}, Shape{1, 16, 1024, 1024}, Shape{1, 64, 512, 256},
          Shape{1, 256, 1024, 1024}, Shape{1, 300, 128, 512}, Shape{16, 200, 64, 256}}) {
      add_packed("main", name, precision, tolerance, size);
    }
    for (const Shape& size : {Shape{1, 5, 1000, 1000}, Shape{1, 200, 280, 72},
                              Shape{1, 200, 256, 1}, Shape{4, 3, 300, 100}}) {
      add_packed("sweep", name, precision, tolerance, size);
    }
    add_packing(name, precision, {1, 1, 1024, 1024});
  }
  add_activation("GELU", Activation::gelu, {16, 200, 64, 256});
  add_activation("GELU", Activation::gelu, {1, 300, 128, 512});
  add_activation("SiLU", Activation::silu, {16, 200, 64, 256});
}

}  // namespace rankops::bench
