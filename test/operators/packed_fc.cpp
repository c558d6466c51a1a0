// packed_fc runs on the CPU alone. It stands among the shared tests because those run on every
// instruction set.
#if !defined(RANKOPS_TEST_BACKEND)

#include <catch2/generators/catch_generators.hpp>

#include "support/activations.hpp"
#include "support/edges.hpp"

namespace rankops::test::packed_fc_tests {

inline Precision any_precision() {
  return GENERATE(Precision::float32, Precision::float16, Precision::bfloat16, Precision::int8);
}

template <class T>
Values rounded_to(Values values) {
  for (double& value : values) value = to_double(from_double<T>(value));
  return values;
}

/// Whole numbers that are their own codes, times a power of two for each line. A line has `length`
/// values, `step` apart.
inline Values coded_lines(Random& random, Index count, Index length, Index step) {
  Values values = Values::zeros(count);
  for (Index line = 0; length > 0 && line < count / length; ++line) {
    const Index first = line / step * step * length + line % step;
    const Index largest = random.between(0, length - 1);
    const double scale = std::ldexp(1.0, static_cast<int>(random.between(-9, -6)));
    for (Index at = 0; at < length; ++at) {
      const Index code =
          at == largest ? random.pick<Index>({-127, 127}) : random.between(-127, 127);
      // Less than half a level away, so that the code is the nearest.
      const double off = std::abs(code) < 127 ? random.pick<double>({-0.4375, 0, 0.4375}) : 0;
      values[first + at * step] = (static_cast<double>(code) + off) * scale;
    }
  }
  return values;
}

/// Each line as the nearest of 255 levels.
inline Values quantized(Values values, Index length, Index step) {
  for (Index line = 0; length > 0 && line < values.count() / length; ++line) {
    double* const first = &values[line / step * step * length + line % step];
    double scale = 0;
    for (Index at = 0; at < length; ++at) scale = std::max(scale, std::abs(first[at * step]) / 127);
    for (Index at = 0; at < length; ++at)
      first[at * step] = std::round(first[at * step] / scale) * scale;
  }
  return values;
}

inline void compare_with_loops(Random& random, Precision precision, const Shape& size,
                               Given given) {
  CAPTURE(size);
  const Index slots = size[0], rows = size[1], inputs = size[2], outputs = size[3];
  const Shape shape{slots, rows, outputs};
  const auto reals = [&](const Shape& its) {
    return Tensor<float>(its, random.reals(size_of(its)), output_order(random));
  };
  const auto factor = [&](const Shape& its, Index step) {
    if (precision != Precision::int8) return reals(its);
    return Tensor<float>(its, coded_lines(random, size_of(its), inputs, step),
                         random.coin() ? Order::turned : output_order(random));
  };
  const auto input = factor({slots, rows, inputs}, 1);
  const auto weight = factor({slots, inputs, outputs}, outputs);
  const auto bias = reals({slots, outputs});
  const auto gate = reals(shape);
  const auto residual = reals(shape);
  const auto output = Tensor<float>::output(random, shape);
  const Activation activation = all_activations[random.between(0, 4)];
  Cpu cpu({.threads = static_cast<int>(random.between(1, 3))});
  const PackedWeights packed(cpu, weight.view(), precision);
  expect(packed.shape() == weight.shape() && packed.precision() == precision, "it keeps its facts");
  packed_fc_forward(cpu, {.input = input.view(),
                          .weight = packed,
                          .bias = given[0] ? bias.view() : View<float>(),
                          .output = output.view(),
                          .activation = activation,
                          .gate = given[1] ? gate.view() : View<float>(),
                          .residual = given[2] ? residual.view() : View<float>()});

  Values x = input.values();
  Values w = weight.values();
  if (precision == Precision::float16) w = rounded_to<Fp16>(w);
  if (precision == Precision::bfloat16) x = rounded_to<Bf16>(x), w = rounded_to<Bf16>(w);
  if (precision == Precision::int8) x = quantized(x, inputs, 1), w = quantized(w, inputs, outputs);
  const Values b = bias.values(), g = gate.values(), r = residual.values();
  Values y = Values::zeros(size_of(shape));
  for (Index at = 0; at < y.count(); ++at) {
    const Index row = at / outputs, column = at % outputs, slot = row / rows;
    double sum = given[0] ? b[slot * outputs + column] : 0;
    for (Index i = 0; i < inputs; ++i) {
      sum += x[row * inputs + i] * w[(slot * inputs + i) * outputs + column];
    }
    y[at] = plain_activation(activation, sum) * (given[1] ? g[at] : 1) + (given[2] ? r[at] : 0);
  }
  expect_values(output, y, tolerance_of<float>());
}

TEST_CASE("packed_fc equals plain loops on any shape and layout", "[packed_fc]") {
  const Precision precision = any_precision();
  CAPTURE(precision);
  for_seeds(40, [&](Random& random) {
    const Shape size{random.between(1, 3), random.between(1, 27), any_width(random),
                     any_width(random)};
    compare_with_loops(random, precision, size, {random.between(0, 7)});
  });
  for_edges({2, 3, 65, 17}, 0, [&](Random& random, const Shape& size, Given) {
    compare_with_loops(random, precision, size, {random.between(0, 7)});
  });
  for (const Shape& size : {Shape{1, 1, 530, 301}, Shape{2, 5, 1030, 1}, Shape{1, 210, 40, 270},
                            Shape{1, 7, 601, 290}, Shape{30, 2, 9, 16}, Shape{1, 110, 1300, 3}}) {
    for_seeds(2, [&](Random& random) {
      compare_with_loops(random, precision, size, {random.between(0, 7)});
    });
  }
}

inline Values multiplied(Cpu& cpu, const View<const float>& input, const PackedWeights& packed,
                         Activation activation = Activation::none) {
  const Tensor<float> output(packed_fc_shape(input.shape(), packed.shape()));
  packed_fc_forward(
      cpu, {.input = input, .weight = packed, .output = output.view(), .activation = activation});
  return output.values();
}

TEST_CASE("a row of packed_fc has the same bits beside an outlier, alone and on any threads",
          "[packed_fc]") {
  const Precision precision = any_precision();
  Random random(3);
  Cpu cpu;
  Cpu shared({.threads = 3});
  for (const Shape& size : {Shape{1, 600, 210}, Shape{1, 70, 1}, Shape{1, 33, 7}}) {
    CAPTURE(precision, size);
    constexpr Index rows = 61;
    const PackedWeights packed(shared, Tensor<float>(size, random.reals(size_of(size))).view(),
                               precision);
    Values x = random.reals(rows * size[1]);
    for (Index at = 0; at < size[1]; ++at) x[at] *= 1e6;
    const Tensor<float> input({1, rows, size[1]}, x);
    const Values all = multiplied(cpu, input.view(), packed, Activation::gelu);
    for (const Index count : {Index{1}, Index{2}, Index{17}, rows}) {
      const auto last = input.view().sliced(1, rows - count, rows);
      CHECK(multiplied(shared, last, packed, Activation::gelu) ==
            Values(all.end() - count * size[2], all.end()));
    }
  }
}

TEST_CASE("packed floats give the bits of batch_fc", "[packed_fc]") {
  Random random(4);
  Cpu cpu;
  for (const Index outputs : {1, 50}) {
    const Tensor<float> input({2, 9, 1100}, random.reals(Index{2} * 9 * 1100));
    const Tensor<float> weight({2, 1100, outputs}, random.reals(2200 * outputs));
    const Tensor<float> output({2, 9, outputs});
    batch_fc_forward(cpu, {input.view(), weight.view(), {}, output.view()});
    CHECK(multiplied(cpu, input.view(), {cpu, weight.view()}) == output.values());
  }
}

TEST_CASE("int8 sums are exact at their limits, and for any length", "[packed_fc]") {
  Cpu cpu;
  const auto filled = [](const float& value, const Shape& shape) {
    return View<const float>(&value, shape, {0, 0, 0});
  };
  for (const Index inputs : {64, 150'000}) {
    for (const float sign : {1.F, -1.F}) {
      const PackedWeights packed(cpu, filled(sign, {1, inputs, 9}), Precision::int8);
      CHECK_NOTHROW(expect_values(multiplied(cpu, filled(sign, {1, 2, inputs}), packed),
                                  Values(18, static_cast<double>(inputs)), 3e-7));
    }
  }
  // The two halves cancel but for one term, which a float would not keep beside either.
  constexpr Index half = 70'001;
  Values x(2 * half + 1, 127);
  std::fill_n(x.begin() + half, half, -127);
  x.back() = 1;
  const PackedWeights packed(cpu, filled(127, {1, x.count(), 1}), Precision::int8);
  CHECK(multiplied(cpu, Tensor<float>({1, 1, x.count()}, x).view(), packed) == Values{127});
}

TEST_CASE("int8 scales rows of any size, and gives NaN for one that is not finite", "[packed_fc]") {
  Cpu cpu;
  const PackedWeights packed(cpu, Tensor<float>({1, 2, 2}, {0.5, 0, 0.5, 0}).view(),
                             Precision::int8);
  const Tensor<float> input({1, 5, 2}, {0, 0, 3e38, 3e38, 1e-37, 1e-37, 1, INFINITY, NAN, 1});
  const Values y = multiplied(cpu, input.view(), packed, Activation::relu);
  CHECK_NOTHROW(
      expect_values({y[0], y[1], y[2] / 3e38, y[3], y[4] / 1e-37}, {0, 0, 1, 0, 1}, 1e-3));
  for (Index at = 6; at < 10; ++at) CHECK(std::isnan(y[at]));
}

TEST_CASE("packed weights take about the size of their elements", "[packed_fc]") {
  Cpu cpu;
  const float one = 1;
  for (const Shape& size : {Shape{2, 300, 257}, Shape{1, 5000, 1}, Shape{9, 100, 17}}) {
    const auto bytes = [&](Precision precision) {
      const PackedWeights packed(cpu, {&one, size, {0, 0, 0}}, precision);
      return static_cast<double>(packed.bytes()) / static_cast<double>(size_of(size));
    };
    CHECK_NOTHROW(expect_values({bytes(Precision::float32) / 4, bytes(Precision::float16) / 2,
                                 bytes(Precision::bfloat16) / 2, bytes(Precision::int8)},
                                {1, 1, 1, 1}, 0.1));
  }
}

TEST_CASE("packed_fc names what is wrong with its arguments", "[packed_fc]") {
  Cpu cpu;
  const auto pack = [&](double value, Precision precision) {
    return PackedWeights(cpu, Tensor<float>({1, 2, 2}, {1, 2, value, 4}).view(), precision);
  };
  expect_error<ValueError>([&] { pack(NAN, Precision::int8); }, {"weight[0, 1, 0]", "nan"});
  expect_error<ValueError>([&] { pack(-INFINITY, Precision::float32); }, {"finite"});
  expect_error<ValueError>([&] { pack(65'520, Precision::float16); }, {"65520", "float16"});
  expect_error<ValueError>([&] { pack(3.4e38, Precision::bfloat16); }, {"bfloat16"});
  expect_error<ShapeError>([&] { pack(1, static_cast<Precision>(7)); }, {"precision", "7"});
  expect_error<ShapeError>([&] { PackedWeights(cpu, Tensor<float>({2, 2}).view()); }, {"3 axes"});
  expect_error<ShapeError>([&] { PackedWeights(cpu, {}); }, {"weight", "absent"});

  const PackedWeights w = pack(65'519, Precision::float16);
  const Tensor<float> square({1, 2, 2}, {1, 2, 3, 4});
  const Tensor<float> wide({1, 2, 3});
  const Tensor<float> output({1, 2, 2});
  const View<float> x = square.view(), y = output.view();
  const auto refuses = [&](const PackedFcForwardArgs& args, const char* words) {
    expect_error<ShapeError>([&] { packed_fc_forward(cpu, args); }, {"packed_fc", words});
  };
  refuses({.input = x, .output = y}, "weight is required");
  refuses({x, PackedWeights(), {}, y}, "weight is required");
  refuses({wide.view(), w, {}, y}, "one row for each column");
  refuses({x, w, x, y}, "bias must have shape [1, 2]");
  refuses({x, w, {}, wide.view()}, "output must have shape [1, 2, 2]");
  refuses({x, w, {}, y, Activation::none, wide.view()}, "gate must have shape");
  refuses({x, w, {}, y, Activation::none, {}, y}, "overlap residual");
  CHECK(output.untouched());
}

}  // namespace rankops::test::packed_fc_tests

#endif
