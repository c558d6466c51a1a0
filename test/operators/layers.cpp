// activation and layer_norm, against plain loops and finite differences.
#include <limits>

#include "support/activations.hpp"
#include "support/draw.hpp"
#include "support/plain_norm.hpp"

namespace rankops::test::layers_tests {

template <class T>
void run(Backend& backend, const ActivationForwardArgs<T, Space>& args) {
  backend.run([&](auto& context) { activation_forward(context, args); });
}

template <class T>
void run(Backend& backend, const ActivationBackwardArgs<T, Space>& args) {
  backend.run([&](auto& context) { activation_backward(context, args); });
}

template <class T>
void run(Backend& backend, const LayerNormForwardArgs<T, Space>& args) {
  backend.run([&](auto& context) { layer_norm_forward(context, args); });
}

template <class T>
void run(Backend& backend, const LayerNormBackwardArgs<T, Space>& args) {
  backend.run([&](auto& context) { layer_norm_backward(context, args); });
}

template <class T>
using Gate = ActivationForwardArgs<T, Space>;
template <class T>
using GateBack = ActivationBackwardArgs<T, Space>;
template <class T>
using Norm = LayerNormForwardArgs<T, Space>;
template <class T>
using NormBack = LayerNormBackwardArgs<T, Space>;

template <class T>
Tensor<T> any_reals(Random& random, const Shape& shape) {
  Values values = random.reals(size_of(shape));
  for (double& value : values) value *= 3;
  return {shape, values, input_order(random)};
}

template <class T>
Values values_or(bool present, const Tensor<T>& tensor, double absent) {
  return present ? tensor.values() : Values(detail::to_size(tensor.size()), absent);
}

/// Three axes. Some are long enough to fill several bands, across rows or within one.
inline Shape any_shape(Draw& draw) {
  Random& random = draw.random;
  const Index form = on_host ? random.between(0, 7) : 0;
  return {draw.extent(random.between(1, form == 7 ? 90 : 4)), draw.extent(random.between(1, 6)),
          draw.extent(form == 6 ? random.between(2040, 2060) : any_width(random))};
}

TEMPLATE_TEST_CASE("activation equals a plain loop in both passes", "[layers]", float, double, Fp16,
                   Bf16) {
  using T = TestType;
  Backend backend;
  for_draws(on_host ? 40 : 12, {3, 2}, [&](Draw& draw) {
    Random& random = draw.random;
    const Shape shape = any_shape(draw);
    const bool gated = draw.option();
    const bool adds = draw.option();
    const Activation activation = all_activations[random.between(0, 4)];
    const auto input = any_reals<T>(random, shape);
    const auto gate = any_reals<T>(random, shape);
    const auto residual = any_reals<T>(random, shape);
    const auto grad_output = any_reals<T>(random, shape);
    const auto output = Tensor<T>::output(random, shape);
    const GradTarget<T> grad_input(random, shape);
    const GradTarget<T> grad_gate(random, shape);
    run(backend, Gate<T>{input.view(), given(gated, gate.view()), given(adds, residual.view()),
                         output.view(), activation});
    run(backend, GateBack<T>{input.view(), given(gated, gate.view()), grad_output.view(),
                             grad_input.grad(), given(gated, grad_gate.grad()), activation});

    const Values x = input.values();
    const Values g = values_or(gated, gate, 1);
    Values y = values_or(adds, residual, 0);
    Values dx = grad_output.values();
    Values dg = dx;
    for (Index at = 0; at < x.count(); ++at) {
      y[at] += plain_activation(activation, x[at]) * g[at];
      dx[at] *= plain_derivative(activation, x[at]) * g[at];
      dg[at] *= plain_activation(activation, x[at]);
    }
    expect_values(output, y, tolerance_of<T>());
    grad_input.expect_gradient(dx, tolerance_of<T>());
    if (gated) grad_gate.expect_gradient(dg, tolerance_of<T>());
  });
}

inline Values plus(Values a, const Values& b) {
  for (Index at = 0; at < a.count(); ++at) a[at] += b[at];
  return a;
}

TEMPLATE_TEST_CASE("layer_norm equals a plain loop in both passes", "[layers]", float, double, Fp16,
                   Bf16) {
  using T = TestType;
  Backend backend;
  for_draws(on_host ? 40 : 12, {3, 3}, [&](Draw& draw) {
    Random& random = draw.random;
    const Shape shape = any_shape(draw);
    const bool adds = draw.option();
    const bool scales = draw.option();
    const bool shifts = draw.option();
    const bool keeps_sum = random.coin();
    const bool rms = random.coin();
    const Index axes = random.between(1, 3);
    const Shape row = Integers(shape.end() - axes, shape.end());
    const auto input = any_reals<T>(random, shape);
    const auto residual = any_reals<T>(random, shape);
    const auto weight = any_reals<T>(random, row);
    const auto bias = any_reals<T>(random, row);
    const auto grad_output = any_reals<T>(random, shape);
    const auto output = Tensor<T>::output(random, shape);
    const auto sum = Tensor<T>::output(random, shape);
    const GradTarget<T> grad_input(random, shape);
    const GradTarget<T> grad_weight(random, row);
    const GradTarget<T> grad_bias(random, row);
    run(backend, Norm<T>{input.view(), given(adds, residual.view()), given(scales, weight.view()),
                         given(shifts, bias.view()), output.view(), given(keeps_sum, sum.view()),
                         axes, 0.25, rms});
    run(backend, NormBack<T>{input.view(), given(adds, residual.view()),
                             given(scales, weight.view()), grad_output.view(), grad_input.grad(),
                             grad_weight.grad(), grad_bias.grad(), axes, 0.25, rms});

    const Values x = plus(input.values(), values_or(adds, residual, 0));
    const PlainNorm plain(x, values_or(scales, weight, 1), values_or(shifts, bias, 0),
                          grad_output.values(), 0.25, rms);
    expect_values(output, plain.output, tolerance_of<T>());
    if (keeps_sum) expect_values(sum, x, tolerance_of<T>());
    grad_input.expect_gradient(plain.grad_input, tolerance_of<T>());
    grad_weight.expect_gradient(plain.grad_weight, tolerance_of<T>());
    grad_bias.expect_gradient(plain.grad_bias, tolerance_of<T>());
  });
}

TEMPLATE_TEST_CASE("token mixing takes the input's transpose as its residual", "[layers]", float,
                   Bf16) {
  using T = TestType;
  Backend backend;
  for (const Index part : {1, 2, 3, 4, 8, 16, 20}) {
    CAPTURE(part);
    Random random(part);
    constexpr Index tokens = 5;
    const Index batch = on_host ? 47 : 2;
    const Shape shape{tokens, batch, tokens, part};
    const Tensor<T> input(shape, random.reals(size_of(shape)));
    const Tensor<T> output(shape);
    const Tensor<T> mixed(shape);
    const auto transpose = input.view().transposed(0, 2);
    run(backend,
        Norm<T>{.input = input.view(), .residual = transpose, .output = output.view(), .axes = 2});
    run(backend, Gate<T>{.input = input.view(), .residual = transpose, .output = mixed.view()});

    const Values own = input.values();
    Values x = own;
    for (Index at = 0; at < x.count(); ++at) {
      const Index head = at / part % tokens;
      const Index item = at / part / tokens % batch;
      const Index token = at / part / tokens / batch;
      x[at] += own[((head * batch + item) * tokens + token) * part + at % part];
    }
    const Values zeros = Values::zeros(tokens * part);
    const PlainNorm plain(x, Values(zeros.size(), 1), zeros, x, 1e-5, false);
    CHECK_NOTHROW(expect_values(mixed, x, tolerance_of<T>()));
    CHECK_NOTHROW(expect_values(output, plain.output, tolerance_of<T>()));
  }
}

TEST_CASE("the layers' gradients equal finite differences", "[layers]") {
  Backend backend;
  Random random(1);
  const Shape shape{2, 2, 3};
  const auto input = real_tensor(random, shape);
  const auto other = real_tensor(random, shape);
  const auto weight = real_tensor(random, {2, 3});
  const auto bias = real_tensor(random, {2, 3});
  const auto grad_output = real_tensor(random, shape);
  const Tensor<double> output(shape), grad_input(shape), grad_gate(shape);
  const Tensor<double> grad_weight(weight.shape()), grad_bias(weight.shape());
  std::function<void()> forward;
  const auto matches = [&](const Tensor<double>& gradient, const Tensor<double>& parameter) {
    CHECK_NOTHROW(
        expect_values(gradient, finite_differences(parameter, output, grad_output, forward), 1e-7));
  };
  for (const Activation activation : all_activations) {
    forward = [&] {
      run(backend, Gate<double>{input.view(), other.view(), {}, output.view(), activation});
    };
    run(backend, GateBack<double>{input.view(), other.view(), grad_output.view(), grad_input.view(),
                                  grad_gate.view(), activation});
    matches(grad_input, input);
    matches(grad_gate, other);
  }
  for (const bool rms : {false, true}) {
    forward = [&] {
      run(backend, Norm<double>{input.view(),
                                other.view(),
                                weight.view(),
                                bias.view(),
                                output.view(),
                                {},
                                2,
                                1e-5,
                                rms});
    };
    run(backend,
        NormBack<double>{input.view(), other.view(), weight.view(), grad_output.view(),
                         grad_input.view(), grad_weight.view(), grad_bias.view(), 2, 1e-5, rms});
    matches(grad_input, input);
    matches(grad_input, other);
    matches(grad_weight, weight);
    matches(grad_bias, bias);
  }
}

TEST_CASE("activations have their known values, and are finite at their far ends", "[layers]") {
  Backend backend;
  const Tensor<float> x({3}, {1, 3e38, -3e38});
  const Tensor<float> ones({3}, {1, 1, 1});
  const Tensor<float> result(Shape{3});
  const auto gives = [&](Activation activation, const Values& values, const Values& slopes) {
    run(backend, Gate<float>{x.view(), {}, {}, result.view(), activation});
    CHECK_NOTHROW(expect_values(result, values, 1e-6));
    run(backend, GateBack<float>{x.view(), {}, ones.view(), result.view(), {}, activation});
    CHECK_NOTHROW(expect_values(result, slopes, 1e-6));
  };
  gives(Activation::gelu, {0.841345, 3e38, 0}, {1.083315, 1, 0});
  gives(Activation::silu, {0.731059, 3e38, 0}, {0.927671, 1, 0});
  gives(Activation::sigmoid, {0.731059, 1, 0}, {0.196612, 0, 0});
}

TEST_CASE("a large mean does not cost a norm its digits", "[layers]") {
  Backend backend;
  const auto is_right = [&](const Values& x, const Values& expected) {
    const Tensor<float> output(Shape{x.count()});
    run(backend, Norm<float>{.input = Tensor<float>(output.shape(), x).view(),
                             .output = output.view(),
                             .epsilon = 0});
    CHECK_NOTHROW(expect_values(output, expected, 1e-6));
  };
  is_right({10'001, 10'002, 10'003}, {-1.224745, 0, 1.224745});
  Values x = Random(1).whole(203);
  for (double& value : x) value += 1e6;
  const Values zeros = Values::zeros(203);
  is_right(x, PlainNorm(x, Values(203, 1), zeros, zeros, 0, false).output);
}

TEST_CASE("a layer's row has the same bits alone as beside an outlier", "[layers]") {
  Backend backend;
  Values values = Random(1).reals(7 * 37);
  for (Index at = 0; at < 37; ++at) values[at] *= 1e6;
  const Tensor<float> input({7, 37}, values);
  const Tensor<float> together(input.shape()), alone(input.shape());
  const auto both_layers = [&](const Tensor<float>& output, Index begin, Index end) {
    const auto rows = output.view().sliced(0, begin, end);
    run(backend, Norm<float>{.input = input.view().sliced(0, begin, end), .output = rows});
    run(backend, Gate<float>{.input = rows, .output = rows, .activation = Activation::silu});
  };
  both_layers(together, 0, 7);
  for (Index row = 0; row < 7; ++row) both_layers(alone, row, row + 1);
  CHECK(alone.values() == together.values());
}

TEMPLATE_TEST_CASE("a layer's outputs may take the place of its input and its residual", "[layers]",
                   float, Bf16) {
  using T = TestType;
  Backend backend;
  for_seeds(8, [&](Random& random) {
    const Shape shape{random.between(1, on_host ? 70 : 6), 37};
    const Tensor<T> a(shape, random.whole(size_of(shape)), output_order(random));
    const Tensor<T> b(shape, random.whole(size_of(shape)), output_order(random));
    const Tensor<T> apart(shape);
    const Tensor<T>& first = random.coin() ? a : b;
    const Tensor<T>& second = &first == &a ? b : a;
    const Values x = plus(a.values(), b.values());
    run(backend, Norm<T>{a.view(), b.view(), {}, {}, apart.view()});
    run(backend, Norm<T>{a.view(), b.view(), {}, {}, first.view(), second.view()});
    expect_values(first, apart.values());
    expect_values(second, x);
    run(backend, Gate<T>{a.view(), {}, b.view(), apart.view(), Activation::gelu});
    run(backend, Gate<T>{a.view(), {}, b.view(), first.view(), Activation::gelu});
    expect_values(first, apart.values());
  });
}

TEST_CASE("the layers name a broken rule, and write nothing", "[layers]") {
  Backend backend;
  const Tensor<float> input({2, 2}, {1, 2, 3, 4});
  const Tensor<float> short_row({1}, {1});
  const Tensor<float> output(input.shape());
  const auto x = input.view();
  const auto y = output.view();
  const auto odd = short_row.view();
  const auto refuses = [&](const auto& args, std::string_view words) {
    CHECK_NOTHROW(expect_error<ShapeError>([&] { run(backend, args); }, {words}));
  };
  refuses(Gate<float>{.output = y}, "activation_forward: input is required");
  refuses(Gate<float>{x}, "output is required");
  refuses(Gate<float>{x, odd, {}, y}, "gate must have shape [2, 2]");
  refuses(Gate<float>{x, {}, odd, y}, "residual must have shape [2, 2]");
  refuses(Gate<float>{x, {}, {}, y, static_cast<Activation>(9)}, "enumerators");
  refuses(Gate<float>{x, y, {}, y}, "must not overlap gate");
  refuses(Gate<float>{y.transposed(), {}, {}, y}, "must not overlap input");
  refuses(GateBack<float>{x, {}, x, {}, y}, "grad_gate needs gate");
  refuses(GateBack<float>{x, {}, odd, y}, "grad_output must have shape [2, 2]");
  refuses(GateBack<float>{x, {}, y, y}, "must not overlap grad_output");
  refuses(Norm<float>{x, {}, odd, {}, y}, "weight must have shape [2]");
  refuses(Norm<float>{x, {}, {}, odd, y}, "bias must have shape [2]");
  refuses(Norm<float>{x, {}, {}, {}, y, odd}, "sum must have shape [2, 2]");
  refuses(Norm<float>{y, {}, {}, {}, y, y}, "must not overlap sum");
  refuses(Norm<float>{y, y.transposed(), {}, {}, y}, "must not overlap residual");
  for (const Index axes : {0, 3}) refuses(Norm<float>{x, {}, {}, {}, y, {}, axes}, "axes must");
  for (const double epsilon : Values{-1, NAN, 1e39}) {
    refuses(Norm<float>{x, {}, {}, {}, y, {}, 1, epsilon}, "epsilon must be at least 0");
  }
  refuses(NormBack<float>{x, {}, {}, odd, y}, "grad_output must have the output's shape");
  refuses(NormBack<float>{x, {}, {}, x, y, odd}, "grad_weight must have shape [2]");
  CHECK(output.untouched());
}

#if !defined(__CUDACC__)
static_assert(activation_shape({dynamic, 3}, {2, dynamic}, {2, 3}) == Shape{2, 3});
static_assert(activation_grad_shape({dynamic, 3}, {2, 3}) == Shape{2, 3});
static_assert(layer_norm_shape({dynamic, 4, 8}, 2) == LayerNormShapes{{dynamic, 4, 8}, {4, 8}});
static_assert(layer_norm_grad_shape({5, dynamic}, {dynamic, 8}) ==
              LayerNormGradShapes{{5, 8}, {8}, {8}});
#endif

}  // namespace rankops::test::layers_tests
