#include "support/activations.hpp"

#include "support/edges.hpp"

namespace rankops::test::activations_tests {

struct Passes {
  Values values;
  Values derivatives;
};

/// The activation of each x, through a batch_fc that multiplies by one.
template <class T>
Passes through_batch_fc(Backend& backend, Activation activation, const Values& x) {
  const Shape shape{1, x.count(), 1};
  const Tensor<T> input(shape, x);
  const Tensor<T> one({1, 1, 1}, {1});
  const Tensor<T> ones(shape, Values(x.size(), 1));
  const Tensor<T> output(shape);
  const Tensor<T> sums(shape);
  const Tensor<T> grad_input(shape);
  backend.run([&](auto& context) {
    batch_fc_forward<T>(context,
                        {input.view(), one.view(), {}, output.view(), activation, sums.view()});
    batch_fc_backward<T>(context, {input.view(),
                                   one.view(),
                                   ones.view(),
                                   grad_input.view(),
                                   {},
                                   {},
                                   activation,
                                   output.view(),
                                   sums.view()});
  });
  return {output.values(), grad_input.values()};
}

TEST_CASE("the activations have their known values at 1", "[activations]") {
  Backend backend;
  const auto at_one = [&](Activation activation, double value, double derivative) {
    const auto got = through_batch_fc<float>(backend, activation, {1});
    expect_values(got.values, {value}, 1e-6);
    expect_values(got.derivatives, {derivative}, 1e-6);
  };
  CHECK_NOTHROW(at_one(Activation::gelu, 0.841345, 1.083315));
  CHECK_NOTHROW(at_one(Activation::silu, 0.731059, 0.927671));
  CHECK_NOTHROW(at_one(Activation::sigmoid, 0.731059, 0.196612));
}

TEMPLATE_TEST_CASE("the activations are accurate and finite everywhere, and keep a NaN",
                   "[activations]", float, double) {
  using T = TestType;
  constexpr double bound = sizeof(T) == 4 ? 2e-6 : 1e-13;
  Backend backend;
  Values x{0, 3e38, -3e38, 1e-30, -1e-30};
  for (int step = -3000; step <= 3000; ++step) x.push_back(step * 0.00271);
  for (double size = 8; size < 1e6; size *= 1.05) x.insert(x.end(), {size, -size});
  for (double& value : x) value = static_cast<T>(value);
  for (const Activation activation : all_activations) {
    CAPTURE(activation);
    const auto got = through_batch_fc<T>(backend, activation, x);
    const auto is_near = [](double value, double truth) {
      return std::abs(value - truth) <= bound * std::max(1.0, std::abs(truth));
    };
    for (Index at = 0; at < x.count(); ++at) {
      if (is_near(got.values[at], plain_activation(activation, x[at])) &&
          is_near(got.derivatives[at], plain_derivative(activation, x[at]))) {
        continue;
      }
      FAIL("at " << x[at] << " they are " << got.values[at] << " and " << got.derivatives[at]);
    }
    const auto of_nan = through_batch_fc<T>(backend, activation, {NAN});
    CHECK(std::isnan(of_nan.values[0]));
    if (activation > Activation::relu) CHECK(std::isnan(of_nan.derivatives[0]));
  }
}

/// Runs forward(output, activation, pre_activation) and backward(grad_output, activation, output,
/// pre_activation), which returns its gradients. Without an activation other tests vouch for both.
template <class T, class Forward, class Backward>
void compare_with_linear(Random& random, const Shape& shape, const Forward& forward,
                         const Backward& backward) {
  using Optional = View<T, Space>;
  const Activation activation = all_activations[random.between(0, 4)];
  const bool needs_sums = activation == Activation::gelu || activation == Activation::silu;
  const bool keeps_sums = needs_sums || random.coin();
  CAPTURE(shape, activation, keeps_sums);
  const Tensor<T> linear(shape);
  forward(linear.view(), Activation::none, Optional());
  const auto output = Tensor<T>::output(random, shape);
  const auto sums = Tensor<T>::output(random, shape);
  forward(output.view(), activation, keeps_sums ? sums.view() : Optional());
  const Values x = linear.values();
  Values expected = x;
  for (double& value : expected) value = plain_activation(activation, value);
  expect_values(output, expected, tolerance_of<T>());
  if (keeps_sums) expect_values(sums, x, tolerance_of<T>());

  const Tensor<T> grad_output(shape, random.reals(size_of(shape)), output_order(random));
  Values grad_sums = grad_output.values();
  for (Index at = 0; at < x.count(); ++at) grad_sums[at] *= plain_derivative(activation, x[at]);
  expect_values(
      backward(grad_output.view(), activation, needs_sums ? Optional() : output.view(),
               keeps_sums ? sums.view() : Optional()),
      backward(Tensor<T>(shape, grad_sums).view(), Activation::none, Optional(), Optional()),
      8 * tolerance_of<T>());
}

/// Multiples of 1 / 8, whose sums are exact and lie where the activations bend.
template <class T>
Tensor<T> eighths(Random& random, const Shape& shape) {
  Values values = Values::zeros(size_of(shape));
  for (double& value : values) value = static_cast<double>(random.between(-3, 3)) / 8;
  return {shape, values, random.coin() ? Order::turned : output_order(random)};
}

inline Values joined(Values first, const Values& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

TEMPLATE_TEST_CASE("batch_fc applies every activation in both passes", "[activations]", float,
                   double, Bf16) {
  using T = TestType;
  Backend backend;
  const auto compare = [&](Random& random, const Shape& size) {
    const auto input = eighths<T>(random, {size[0], size[1], size[2]});
    const auto weight = eighths<T>(random, {size[0], size[2], size[3]});
    const auto bias = eighths<T>(random, {size[0], size[3]});
    const auto forward = [&](View<T, Space> output, Activation activation, View<T, Space> sums) {
      backend.run([&](auto& context) {
        batch_fc_forward<T>(context,
                            {input.view(), weight.view(), bias.view(), output, activation, sums});
      });
    };
    const auto backward = [&](View<T, Space> grad, Activation activation, View<T, Space> output,
                              View<T, Space> sums) {
      const Tensor<T> grad_input(input.shape());
      const Tensor<T> grad_weight(weight.shape());
      backend.run([&](auto& context) {
        batch_fc_backward<T>(context, {input.view(),
                                       weight.view(),
                                       grad,
                                       grad_input.view(),
                                       grad_weight.view(),
                                       {},
                                       activation,
                                       output,
                                       sums});
      });
      return joined(grad_input.values(), grad_weight.values());
    };
    compare_with_linear<T>(random, {size[0], size[1], size[3]}, forward, backward);
  };
  for_seeds(20, [&](Random& random) {
    compare(random,
            {random.between(1, 3), random.between(0, 30), any_width(random), any_width(random)});
  });
  for (const Shape& size : {Shape{1, 60, 270, 9}, Shape{1, 2, 30, 270}, Shape{30, 2, 9, 16},
                            Shape{2, 55, 40, 1}, Shape{2, 9, 1, 1}}) {
    for_seeds(3, [&](Random& random) { compare(random, size); });
  }
}

TEMPLATE_TEST_CASE("rank_attention applies every activation in both passes", "[activations]", float,
                   Bf16) {
  using T = TestType;
  Backend backend;
  for_seeds(16, [&](Random& random) {
    const Index rows = random.between(1, 40);
    const Index inputs = any_width(random);
    const Index outputs = any_width(random);
    Integers offsets;
    for (Index row = 0; row < rows; ++row) {
      offsets.insert(offsets.end(), {random.between(0, 2), 1, random.between(0, rows - 1),
                                     random.between(0, 2), random.between(0, rows - 1)});
    }
    const Indices rank_offset({rows, 5}, offsets);
    const auto input = eighths<T>(random, {rows, inputs});
    const auto param = eighths<T>(random, {4 * inputs, outputs});
    const auto forward = [&](View<T, Space> output, Activation activation, View<T, Space> sums) {
      backend.run([&](auto& context) {
        rank_attention_forward<T>(context, {.input = input.view(),
                                            .rank_offset = rank_offset.view(),
                                            .rank_param = param.view(),
                                            .output = output,
                                            .activation = activation,
                                            .pre_activation = sums});
      });
    };
    const auto backward = [&](View<T, Space> grad, Activation activation, View<T, Space> output,
                              View<T, Space> sums) {
      const Tensor<T> grad_input(input.shape());
      const Tensor<T> grad_param(param.shape());
      backend.run([&](auto& context) {
        rank_attention_backward<T>(
            context, {input.view(), rank_offset.view(), param.view(), grad, grad_input.view(),
                      grad_param.view(), dynamic, activation, output, sums});
      });
      return joined(grad_input.values(), grad_param.values());
    };
    compare_with_linear<T>(random, {rows, outputs}, forward, backward);
  });
}

TEST_CASE("an activation names the tensor that it lacks", "[activations]") {
  Backend backend;
  const Tensor<float> square({1, 2, 2}, {1, 2, 3, 4});
  const Tensor<float> tall({1, 3, 2});
  const Tensor<float> result({1, 2, 2});
  const View<float, Space> x = square.view();
  const View<float, Space> y = result.view();
  const auto refuses_forward = [&](const BatchFcForwardArgs<float, Space>& args,
                                   const char* words) {
    expect_error<ShapeError>(
        [&] { backend.run([&](auto& context) { batch_fc_forward(context, args); }); }, {words});
  };
  const auto refuses = [&](const BatchFcBackwardArgs<float, Space>& args, const char* words) {
    expect_error<ShapeError>(
        [&] { backend.run([&](auto& context) { batch_fc_backward(context, args); }); }, {words});
  };
  refuses_forward({x, x, {}, y, static_cast<Activation>(9)}, "activation 9");
  refuses_forward({x, x, {}, y, Activation::gelu, y}, "must not overlap");
  refuses_forward({x, x, {}, y, Activation::gelu, tall.view()}, "pre_activation must have shape");
  refuses({x, x, x, y, {}, {}, Activation::gelu, x}, "pre_activation is required");
  refuses({x, x, x, y, {}, {}, Activation::silu, x}, "pre_activation is required");
  refuses({x, x, x, y, {}, {}, Activation::sigmoid, {}, x}, "output is required");
  CHECK(result.untouched());
}

}  // namespace rankops::test::activations_tests
