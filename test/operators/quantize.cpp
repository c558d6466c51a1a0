// Quantising, dequantising, and what the quantised lookup promises on the CPU alone. It stands
// among the shared tests because those run on every instruction set.
#if !defined(RANKOPS_TEST_BACKEND)

#include <limits>

#include "support/quantized.hpp"

namespace rankops::test::quantize_tests {
namespace {

static_assert(quantized_row_bytes(9, 8) == 17 && quantized_row_bytes(16, 4) == 12);

Values bytes_of_row(const Values& row, int bits) {
  Cpu cpu;
  const Tensor<float> table({1, row.count()}, row);
  const Tensor<std::uint8_t> output({1, quantized_row_bytes(row.count(), bits)});
  quantize_rows(cpu, {table.view(), output.view(), bits});
  return output.values();
}

// From PyTorch 2.14's embedding_bag_byte_prepack and embedding_bag_4bit_prepack.
TEST_CASE("quantize_rows gives PyTorch's bytes", "[quantized]") {
  const auto gives = [](const Values& row, const Values& eight, const Values& four) {
    CHECK(bytes_of_row(row, 8) == eight);
    CHECK(bytes_of_row(row, 4) == four);
  };
  gives({3, 3}, {0, 0, 0, 0, 0, 0, 0, 0, 64, 64}, {0, 0, 60, 0, 66});
  gives({1.0006, 1.0007}, {0, 255, 147, 146, 210, 52, 169, 19, 128, 63}, {255, 53, 129, 1, 60});
  gives({0, 1e-9}, {0, 23, 89, 250, 137, 44, 0, 0, 0, 0}, {0, 0, 60, 0, 0});
  gives({-60000, 60000}, {0, 255, 75, 75, 235, 67, 0, 96, 106, 199}, {240, 208, 111, 83, 251});
  gives({0, 0.5, 1.5, 2.5, 3.5, 15}, {0, 8, 26, 42, 60, 255, 241, 240, 112, 61, 0, 0, 0, 0},
        {0, 34, 244, 0, 60, 0, 0});
  gives({0, 0.5, 1.5, 2.5, 254.5, 255}, {0, 0, 2, 2, 254, 255, 0, 0, 128, 63, 0, 0, 0, 0},
        {0, 0, 255, 64, 76, 0, 0});
  gives({0.1, -0.7, 2.5, 0.001, -1.25, 0.33, 7, -3, 0.5, 1.5, 2.25, -0.01, 4, 5.5, 6.1, -2.9, 0.77,
         3.3},
        {79,  59,  140, 77, 45,  85,  255, 0,  89, 115, 134, 76, 178,
         217, 232, 3,   96, 161, 161, 160, 32, 61, 0,   0,   64, 192},
        {53, 88, 83, 15, 117, 72, 219, 14, 150, 85, 57, 0, 194});
}

TEST_CASE("quantising moves an element no further than the manual says", "[quantized]") {
  const auto expect_bound = [](const Values& row) {
    const auto [least, most] = std::ranges::minmax(row);
    const double size = std::max(-least, most);
    for (const int bits : {8, 4}) {
      Cpu cpu;
      const Tensor<std::uint8_t> bytes({1, quantized_row_bytes(row.count(), bits)},
                                       bytes_of_row(row, bits));
      const Tensor<float> back({1, row.count()});
      dequantize_rows(cpu, {bytes.view(), back.view(), bits});
      const double bound = bits == 8 ? (most - least) / 510 + size * 1e-6 + 1e-8
                                     : (most - least) / 30 + size * 1e-3 + 5e-7;
      for (Index at = 0; const double value : back.values()) {
        expect(std::abs(value - row[at++]) <= bound, "the bound holds");
      }
    }
  };
  CHECK_NOTHROW(expect_bound({0, 1e-8}));
  CHECK_NOTHROW(expect_bound({0, 1.3e-6}));
  for_seeds(300, [&](Random& random) {
    const double range = std::ldexp(1.0, static_cast<int>(random.between(-32, 8)));
    const double centre = std::ldexp(random.reals(1)[0], static_cast<int>(random.between(-32, 8)));
    Values row = random.reals(16);
    for (double& value : row) value = centre + range * value;
    expect_bound(row);
  });
}

void add_quantized(PlainQuantized& table, const std::vector<float>& row) {
  const auto to_half = [](float value) { return static_cast<float>(static_cast<Fp16>(value)); };
  const bool eight = table.bits == 8;
  const float least = row.empty() ? 0 : std::ranges::min(row);
  const float bias = eight ? least : to_half(least);
  const float range = (row.empty() ? 0 : std::ranges::max(row)) - bias;
  float scale = eight ? range / 255 : to_half(range / 15);
  if (!eight && scale == 0) scale = 1;
  const float factor = eight ? 255 / (range + 1e-8F) : 1 / scale;
  Integers codes;
  for (const float value : row) {
    codes.push_back(std::clamp<Index>(std::lrint((value - bias) * factor), 0, eight ? 255 : 15));
  }
  table.add_row(codes, scale, bias);
}

TEMPLATE_TEST_CASE("quantize_rows and dequantize_rows equal plain loops", "[quantized]", float,
                   double, Fp16, Bf16) {
  using T = TestType;
  Cpu cpu;
  for_seeds(120, [&](Random& random) {
    const int bits = random.coin() ? 8 : 4;
    const Index width = width_for(bits, any_width(random));
    const auto rows = random.pick<Index>({0, 1, 7, width < 4 ? 1100 : 30});
    const auto spread = random.pick<double>({1e-3, 1, 300});
    const auto centre = random.pick<double>({0, 0, 1, -70});
    Values values = random.reals(rows * width);
    for (double& value : values) value = centre + spread * value;
    const Tensor<T> table({rows, width}, values, input_order(random));
    values = table.values();
    PlainQuantized expected(width, bits);
    for (auto row = values.begin(); expected.rows < rows; row += width) {
      add_quantized(expected, {row, row + width});
    }
    const auto bytes = Tensor<std::uint8_t>::output(random, expected.shape());
    quantize_rows<T>(cpu, {table.view(), bytes.view(), bits});
    expect_values(bytes, expected.bytes);

    const auto exact = PlainQuantized::random_rows(random, rows, width, bits);
    const auto decoded = Tensor<T>::output(random, {rows, width});
    dequantize_rows<T>(cpu, {exact.tensor(output_order(random)).view(), decoded.view(), bits});
    expect_values(decoded, exact.elements);
  });
}

TEST_CASE("a row that does not fit is refused by its number, and nothing is written",
          "[quantized][threads]") {
  constexpr double infinity = std::numeric_limits<double>::infinity();
  Cpu cpu({.threads = 3});
  const auto refuses = [&]<class T = float>(Index rows, Index width, int bits, const Values& bad) {
    const Tensor<T> table({rows, width}, Values::zeros(rows * width));
    const Tensor<std::uint8_t> output({rows, quantized_row_bytes(width, bits)});
    for (const Index row : {rows - 1, rows / 2}) {
      for (Index at = 0; at < bad.count(); ++at) table.set((row + 1) * width - 1 - at, bad[at]);
    }
    expect_error<ValueError>([&] { quantize_rows<T>(cpu, {table.view(), output.view(), bits}); },
                             {"quantize_rows", "row " + std::to_string(rows / 2) + " of table"});
    CHECK(output.untouched());
  };
  for (const Index width : {2, 22}) {
    for (const int bits : {8, 4}) {
      for (const double bad : {infinity, -infinity, std::nan(""), -std::nan("")}) {
        refuses(6, width, bits, {bad});
      }
      refuses(6, width, bits, {3e38, -3e38});
      refuses.operator()<double>(6, width, bits, {1e39});
    }
    refuses(6, width, 4, {-65520});
    refuses(6, width, 4, {1e6});
  }
  refuses(4000, 22, 8, {infinity});
}

TEST_CASE("quantize_rows and dequantize_rows name a broken shape rule", "[quantized]") {
  Cpu cpu;
  const Tensor<float> table({2, 3});
  const Tensor<std::uint8_t> bytes({3, 11});
  expect_error<ShapeError>([&] { quantize_rows(cpu, {table.view(), bytes.view()}); },
                           {"output must have shape [2, 11]"});
  expect_error<ShapeError>([&] { quantize_rows(cpu, {table.view(), bytes.view(), 4}); },
                           {"quantize_rows", "even width"});
  expect_error<ShapeError>([&] { dequantize_rows(cpu, {bytes.view(), table.view()}); },
                           {"output must have shape [3, 3]"});
  expect_error<ShapeError>([&] { dequantize_rows(cpu, {bytes.view(), table.view(), 16}); },
                           {"bits must be 8 or 4"});
  expect_error<ShapeError>([] { quantized_row_bytes(-2, 8); }, {"width -2"});
  CHECK(bytes.untouched());
  CHECK(table.untouched());
}

TEST_CASE("quantised lookups give the dequantised rows, and bags nearly their sums",
          "[quantized]") {
  Cpu cpu;
  for_seeds(40, [&](Random& random) {
    const int bits = random.coin() ? 8 : 4;
    const Index width = width_for(bits, any_width(random));
    const Tensor<float> table({50, width}, random.reals(50 * width));
    const auto bytes = Tensor<std::uint8_t>::output(random, {50, quantized_row_bytes(width, bits)});
    quantize_rows(cpu, {table.view(), bytes.view(), bits});
    dequantize_rows(cpu, {bytes.view(), table.view(), bits});
    const Indices ids(random.integers(200, 0, 49));
    const Tensor<float> expected({200, width});
    const Tensor<float> output({200, width});
    c_embedding_forward(cpu, {table.view(), ids.view(), expected.view()});
    quantized_bag_forward(cpu, {bytes.view(), ids.view(), {}, {}, output.view(), bits});
    expect_values(output, expected.values());

    const Tensor<float> weights({200}, random.reals(200));
    const Indices offsets(Integers{0, 1, 40, 200});
    embedding_bag_forward(cpu, {table.view(), ids.view(), offsets.view(), weights.view(),
                                expected.view().sliced(0, 0, 3)});
    quantized_bag_forward(cpu, {bytes.view(), ids.view(), offsets.view(), weights.view(),
                                output.view().sliced(0, 0, 3), bits});
    expect_values(output, expected.values(), tolerance_of<float>());
  });
}

}  // namespace
}  // namespace rankops::test::quantize_tests

#endif
