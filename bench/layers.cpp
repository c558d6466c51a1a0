// The layers against memcpy, which moves as many bytes as they read and write. layers.py races them
// against PyTorch.
#include <sstream>

#include "rows.hpp"

namespace rankops::bench {
namespace {

/// A shape of four axes is token mixing, whose second tensor is the input's transpose.
template <class T>
struct LayerProblem {
  Shape shape;
  bool mixes = shape.ndim() == 4;
  Index axes = mixes ? 2 : 1;
  Shape row = layer_norm_shape(shape, axes).weight;
  std::vector<Buffer<T>> buffers{};
  View<T> input = tensor(shape);
  View<T> other = mixes ? input.transposed(0, 2) : tensor(shape);
  View<T> output = tensor(shape);
  View<T> grad_input = tensor(shape);
  View<T> grad_gate = tensor(shape);
  View<T> weight = tensor(row);
  View<T> grad_weight = tensor(row);
  View<T> grad_bias = tensor(row);

  View<T> tensor(const Shape& extents) {
    const Index size = std::reduce(extents.begin(), extents.end(), Index{1}, std::multiplies());
    return view(buffers.emplace_back(random_values<T>(size)), extents);
  }

  void norm(Cpu& cpu, Pass pass) const {
    if (pass == Pass::forward) {
      layer_norm_forward<T>(cpu, {input, other, weight, weight, output, {}, axes});
    } else {
      layer_norm_backward<T>(
          cpu, {input, other, weight, output, grad_input, grad_weight, grad_bias, axes});
    }
  }

  void gate(Cpu& cpu, Pass pass, Activation activation) const {
    if (pass == Pass::forward) {
      activation_forward<T>(cpu, {input, other, {}, output, activation});
    } else {
      activation_backward<T>(cpu, {input, other, output, grad_input, grad_gate, activation});
    }
  }
};

/// Without an activation the row is a norm's.
template <class T>
void add_layer(const std::string& group, Pass pass, const Shape& shape,
               std::optional<Activation> activation = {}) {
  std::ostringstream name;
  name << group << (activation ? "/activation " : "/layer_norm ") << name_of(pass) << '/' << shape
       << (activation ? std::string(" ") + detail::name_of(*activation) : "")
       << (HalfElement<T> ? " bf16" : "");
  add_row(name.str(), [=](benchmark::State& state, int threads) {
    Cpu cpu = context(threads);
    const LayerProblem<T> p{shape};
    const Index tensors = (p.mixes ? 2 : 3) + (pass == Pass::forward ? 0 : activation ? 2 : 1);
    race(state, [&] { activation ? p.gate(cpu, pass, *activation) : p.norm(cpu, pass); },
         {memcpy_limit(tensors * p.input.size() * Index{sizeof(T)} / 2, threads)}, {});
  });
}

}  // namespace

void add_layer_rows() {
  for (const Pass pass : {Pass::forward, Pass::backward}) {
    for (const Shape& shape : {Shape{3200, 64}, Shape{200, 832}, Shape{100'000, 128}}) {
      add_layer<float>("main", pass, shape);
      for (const Activation activation : {Activation::none, Activation::gelu, Activation::silu}) {
        add_layer<float>("main", pass, shape, activation);
      }
    }
    for (const Index batch : {200, 1024}) add_layer<float>("main", pass, {16, batch, 16, 4});
    for (const Shape& shape :
         {Shape{8, 64}, Shape{5000, 17}, Shape{900, 100}, Shape{8, 300, 8, 12}}) {
      add_layer<float>("sweep", pass, shape);
      add_layer<float>("sweep", pass, shape, Activation::none);
    }
    add_layer<BFloat16>("sweep", pass, {3200, 64});
    add_layer<BFloat16>("sweep", pass, {3200, 64}, Activation::none);
  }
}

}  // namespace rankops::bench
