#include "support/edges.hpp"

namespace rankops::test::batch_fc_tests {

template <class T>
void forward(Backend& backend, const BatchFcForwardArgs<T, Space>& args) {
  backend.run([&](auto& context) { batch_fc_forward(context, args); });
}

template <class T>
void backward(Backend& backend, const BatchFcBackwardArgs<T, Space>& args) {
  backend.run([&](auto& context) { batch_fc_backward(context, args); });
}

template <class T>
void compare_fc_with_loops(Backend& backend, Random& random, Index slots, Index rows, Index inputs,
                           Index outputs, Given given, bool turned = false) {
  const auto input = Tensor<T>::input(random, {slots, rows, inputs});
  const Shape links{slots, inputs, outputs};
  const auto weight = turned ? Tensor<T>(links, random.whole(size_of(links)), Order::turned)
                             : Tensor<T>::input(random, links);
  const auto bias = Tensor<T>::input(random, {slots, outputs});
  const auto grad_output = Tensor<T>::input(random, {slots, rows, outputs});
  const auto output = Tensor<T>::output(random, {slots, rows, outputs});
  const ChosenGrad<T> grad_input(random, input.shape(), given[0]);
  const ChosenGrad<T> grad_weight(random, weight.shape(), given[1]);
  const ChosenGrad<T> grad_bias(random, bias.shape(), given[2]);
  const bool biased = given[2];
  const ChosenActivation chosen(random);
  forward<T>(backend, {input.view(), weight.view(), biased ? bias.view() : View<T, Space>(),
                       output.view(), chosen.activation});
  backward<T>(backend, {input.view(), weight.view(), grad_output.view(), grad_input.grad(),
                        grad_weight.grad(), grad_bias.grad(), chosen.activation, output.view()});

  const Values x = input.values();
  const Values w = weight.values();
  const Values b = bias.values();
  const Values dy = chosen.gradient_of_sums(grad_output.values(), output.values());
  Values y = Values::zeros(dy.count());
  Values dx = Values::zeros(x.count());
  Values dw = Values::zeros(w.count());
  Values db = Values::zeros(b.count());
  for (Index row = 0; row < slots * rows; ++row) {
    const Index s = row / rows;
    for (Index o = 0; o < outputs; ++o) {
      const Index out = row * outputs + o;
      y[out] = biased ? b[s * outputs + o] : 0;
      db[s * outputs + o] += dy[out];
      for (Index i = 0; i < inputs; ++i) {
        const Index link = (s * inputs + i) * outputs + o;
        y[out] += x[row * inputs + i] * w[link];
        dx[row * inputs + i] += dy[out] * w[link];
        dw[link] += x[row * inputs + i] * dy[out];
      }
    }
  }
  expect_values(output, chosen.applied_to(y));
  grad_input.expect_gradient(dx);
  grad_weight.expect_gradient(dw);
  grad_bias.expect_gradient(db);
}

TEMPLATE_TEST_CASE("batch_fc equals plain loops on any shape and layout", "[batch_fc]", float,
                   double, Fp16, Bf16) {
  Backend backend;
  for_seeds(40, [&](Random& random) {
    const Index slots = random.between(0, 3);
    const Index rows = random.between(0, 27);
    const Index inputs = any_width(random);
    const Index outputs = any_width(random);
    compare_fc_with_loops<TestType>(backend, random, slots, rows, inputs, outputs,
                                    mostly_given(random, 3));
  });
}

TEMPLATE_TEST_CASE("batch_fc equals plain loops with any extent at 0 or 1", "[batch_fc]", float,
                   Bf16) {
  Backend backend;
  for_edges({2, 3, 64, 17}, 3, [&](Random& random, const Shape& size, Given given) {
    compare_fc_with_loops<TestType>(backend, random, size[0], size[1], size[2], size[3], given);
  });
}

TEMPLATE_TEST_CASE("batch_fc equals plain loops across its blocks", "[batch_fc]", float, Bf16) {
  Backend backend;
  for (const Shape& size :
       {Shape{2, 1300, 5, 9}, Shape{1, 7, 300, 20}, Shape{1, 3, 20, 290}, Shape{1, 110, 36, 52},
        Shape{2, 40, 270, 1}, Shape{1, 200, 110, 70}, Shape{2, 2, 35, 70}, Shape{2, 30, 1, 40},
        Shape{2, 1100, 1, 1}, Shape{40, 3, 9, 17}, Shape{1, 15, 70, 530}, Shape{90, 2, 5, 3}}) {
    CAPTURE(size);
    for_seeds(2, [&](Random& random) {
      compare_fc_with_loops<TestType>(backend, random, size[0], size[1], size[2], size[3],
                                      mostly_given(random, 3));
    });
  }
}

TEMPLATE_TEST_CASE("batch_fc reads weights that are stored as [S, O, I]", "[batch_fc]", float,
                   double, Bf16) {
  Backend backend;
  for (const Shape& size : {Shape{50, 2, 9, 16}, Shape{2, 1, 133, 7}, Shape{2, 52, 130, 22},
                            Shape{1, 4, 1050, 9}, Shape{1, 5, 128, 262}, Shape{3, 9, 20, 2}}) {
    CAPTURE(size);
    for_seeds(1, [&](Random& random) {
      compare_fc_with_loops<TestType>(backend, random, size[0], size[1], size[2], size[3],
                                      mostly_given(random, 3), true);
    });
  }
}

TEST_CASE("batch_fc's gradients equal finite differences", "[batch_fc]") {
  Backend backend;
  for_seeds(1, [&](Random& random) {
    const auto input = real_tensor(random, {2, 3, 4});
    const auto weight = real_tensor(random, {2, 4, 5});
    const auto bias = real_tensor(random, {2, 5});
    const auto grad_output = real_tensor(random, {2, 3, 5});
    const Tensor<double> output({2, 3, 5});
    const Tensor<double> grad_input(input.shape());
    const Tensor<double> grad_weight(weight.shape());
    const Tensor<double> grad_bias(bias.shape());
    backward<double>(backend, {input.view(), weight.view(), grad_output.view(), grad_input.view(),
                               grad_weight.view(), grad_bias.view()});
    const auto differences = [&](const Tensor<double>& parameter) {
      return finite_differences(parameter, output, grad_output, [&] {
        forward<double>(backend, {input.view(), weight.view(), bias.view(), output.view()});
      });
    };
    expect_values(grad_input, differences(input), difference_tolerance);
    expect_values(grad_weight, differences(weight), difference_tolerance);
    expect_values(grad_bias, differences(bias), difference_tolerance);
  });
}

TEST_CASE("batch_fc's bias gradient sums each column of each slot", "[batch_fc]") {
  Backend backend;
  const Tensor<float> input({2, 2, 1}, {0, 0, 0, 0});
  const Tensor<float> weight({2, 1, 2}, {0, 0, 0, 0});
  const Tensor<float> grad_output({2, 2, 2}, {1, 2, 3, 4, 5, 6, 7, 8});
  const Tensor<float> grad_bias({2, 2});
  backward<float>(backend,
                  {input.view(), weight.view(), grad_output.view(), {}, {}, grad_bias.view()});
  CHECK(grad_bias.values() == Values{4, 6, 12, 14});
}

TEMPLATE_TEST_CASE("batch_fc's ReLU keeps a NaN, and stops any gradient where it is not above 0",
                   "[batch_fc]", float, Bf16) {
  using T = TestType;
  Backend backend;
  for (const Index outputs : {1, 5, 40}) {
    CAPTURE(outputs);
    const Tensor<T> input({1, 4, 1}, {-1, 0, NAN, 2});
    const Tensor<T> weight({1, 1, outputs}, Values(detail::to_size(outputs), 1));
    const Tensor<T> output({1, 4, outputs});
    forward<T>(backend, {input.view(), weight.view(), {}, output.view(), Activation::relu});
    const Values y = output.values();
    Values dy = y;
    for (Index at = 0; at < outputs; ++at) {
      CHECK(y[at] == 0);
      CHECK(std::isnan(y[2 * outputs + at]));
      CHECK(y[3 * outputs + at] == 2);
      dy[at] = INFINITY;
      dy[outputs + at] = NAN;
      dy[2 * outputs + at] = dy[3 * outputs + at] = 1;
    }
    const Tensor<T> grad_output(output.shape(), dy);
    const Tensor<T> grad_input(input.shape());
    backward<T>(backend, {input.view(),
                          weight.view(),
                          grad_output.view(),
                          grad_input.view(),
                          {},
                          {},
                          Activation::relu,
                          output.view()});
    CHECK(grad_input.values() == Values{0, 0, 0, static_cast<double>(outputs)});
    CHECK(std::isinf(grad_output.values()[0]));
  }
}

TEST_CASE("batch_fc with no inputs gives the bias", "[batch_fc]") {
  Backend backend;
  const Tensor<float> bias({2, 1}, {5, 6});
  const Tensor<float> output({2, 1, 1});
  forward<float>(backend, {Tensor<float>({2, 1, 0}).view(), Tensor<float>({2, 0, 1}).view(),
                           bias.view(), output.view()});
  CHECK(output.values() == Values{5, 6});
}

TEST_CASE("batch_fc with no outputs gives the input a gradient of zero", "[batch_fc]") {
  Backend backend;
  const Tensor<float> input({1, 1, 64}, Values(64, 1));
  const Tensor<float> grad_input({1, 1, 64});
  backward<float>(backend,
                  {input.view(), Tensor<float>({1, 64, 0}).view(), Tensor<float>({1, 1, 0}).view(),
                   grad_input.view(), Tensor<float>({1, 64, 0}).view()});
  CHECK(grad_input.values() == Values(64, 0));
}

TEST_CASE("batch_fc writes only its own elements of a strided output", "[batch_fc]") {
  Backend backend;
  const Tensor<float> input({1, 1, 2}, {1, 2});
  const Tensor<float> identity({1, 2, 2}, {1, 0, 0, 1});
  const Tensor<float> buffer({1, 1, 4}, {9, 9, 9, 9});
  forward<float>(backend, {input.view(), identity.view(), {}, buffer.view().sliced(2, 0, 4, 2)});
  CHECK(buffer.values() == Values{1, 9, 2, 9});
}

TEMPLATE_TEST_CASE("batch_fc keeps 16-bit sums in float", "[batch_fc]", Fp16, Bf16) {
  Backend backend;
  const Tensor<TestType> ones({1, 4096, 1}, Values(4096, 1));
  const Tensor<TestType> one({1, 1, 1}, {1});
  const Tensor<TestType> output({1, 1, 1});
  const Tensor<TestType> grad_weight({1, 1, 1});
  const Tensor<TestType> grad_bias({1, 1});
  forward<TestType>(backend, {ones.view().transposed(1, 2), ones.view(), {}, output.view()});
  backward<TestType>(
      backend, {ones.view(), one.view(), ones.view(), {}, grad_weight.view(), grad_bias.view()});
  CHECK(output.values() == Values{4096});
  CHECK(grad_weight.values() == Values{4096});
  CHECK(grad_bias.values() == Values{4096});
}

TEST_CASE("batch_fc names what is wrong with its arguments", "[batch_fc]") {
  Backend backend;
  const Tensor<float> square({1, 2, 2}, {1, 2, 3, 4});
  const Tensor<float> tall({1, 3, 2});
  const Tensor<float> output({1, 2, 2});
  const auto refuses = [&](const BatchFcForwardArgs<float, Space>& args,
                           std::initializer_list<std::string_view> words) {
    expect_error<ShapeError>([&] { forward(backend, args); }, words);
  };
  const View<float, Space> x = square.view();
  const View<float, Space> y = output.view();
  refuses({x, {}, {}, y}, {"batch_fc", "weight", "absent"});
  refuses({x, tall.view(), {}, y},
          {"batch_fc", "one row for each column", "[1, 2, 2]", "[1, 3, 2]"});
  refuses({x, x, x, y}, {"bias must have shape"});
  refuses({x, x, {}, tall.view()}, {"output must have shape [1, 2, 2]", "[1, 3, 2]"});
  refuses({x, x, {}, {y.data(), {1, 2, 2}, {0, 0, 1}}}, {"output", "repeat"});
  refuses({y, x, {}, y}, {"output", "overlap input"});
  refuses({x, {nullptr, {1, 2, 2}}, {}, y}, {"weight", "null"});
  expect_error<ShapeError>([&] { backward<float>(backend, {x, x, x, y, tall.view()}); },
                           {"batch_fc_backward", "grad_weight must have shape"});
  expect_error<ShapeError>(
      [&] { backward<float>(backend, {x, x, x, y, {}, {}, Activation::relu}); },
      {"batch_fc_backward", "output is required"});
  expect_error<ShapeError>(
      [&] { backward<float>(backend, {x, x, x, y, {}, {}, Activation::relu, tall.view()}); },
      {"batch_fc_backward", "output must have shape [1, 2, 2]"});
  CHECK(output.untouched());
  CHECK(tall.untouched());
}

}  // namespace rankops::test::batch_fc_tests
