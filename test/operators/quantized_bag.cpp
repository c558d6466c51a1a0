#include "support/bags.hpp"
#include "support/quantized.hpp"

namespace rankops::test::quantized_bag_tests {

template <class T>
void forward(Backend& backend, const QuantizedBagForwardArgs<T, Space>& args) {
  backend.run([&](auto& context) { quantized_bag_forward(context, args); });
}

TEMPLATE_TEST_CASE("quantized_bag_forward equals plain loops", "[quantized]", float, double, Fp16,
                   Bf16) {
  using T = TestType;
  Backends backends;
  for_draws(on_host ? 80 : 25, {4, 3}, [&](Draw& draw) {
    Random& random = draw.random;
    const RandomBags bags(draw);
    Backend& backend = backends(bags.is_loose());
    const BagTensors tensors(random, bags);
    const int bits = draw.option() ? 8 : 4;
    const bool weighted = draw.option();
    const Index width = width_for(bits, draw.extent(any_width(random)));
    const auto plain = PlainQuantized::random_rows(random, bags.shard.rows, width, bits);
    const auto table = plain.tensor(output_order(random));
    const auto weights = Tensor<T>::input(random, {tensors.ids.size()});
    const auto output = Tensor<T>::output(random, bags.output_shape(random, width));
    forward(backend,
            tensors.in(QuantizedBagForwardArgs<T, Space>{.table = table.view(),
                                                         .weights = given(weighted, weights.view()),
                                                         .output = output.view(),
                                                         .bits = bits}));

    const Values factors = weighted ? weights.values() : Values(bags.given_ids.size(), 1);
    Values expected = Values::zeros(output.size());
    bags.for_members([&](Index bag, Index at, Index row, double divisor) {
      for (Index d = 0; d < width; ++d) {
        expected[bag * width + d] += factors[at] * plain.elements[row * width + d] / divisor;
      }
    });
    expect_values(output, expected, bags.pooling == Pooling::mean ? tolerance_of<T>() : 0);
  });
}

TEST_CASE("without offsets, each id is a bag", "[quantized]") {
  Backend backend;
  for_seeds(on_host ? 40 : 12, [&](Random& random) {
    const int bits = random.coin() ? 8 : 4;
    const bool wide = random.between(0, 5) == 0;
    const Index width = wide ? 1100 : width_for(bits, any_width(random));
    const Index count = 2 * (wide ? 3 : random.pick<Index>({0, 1, 20, 600}));
    const auto plain = PlainQuantized::random_rows(random, 7, width, bits);
    const auto table = plain.tensor(output_order(random));
    const Integers id_values = random.integers(count, -1, 2);
    const auto ids = Indices::any(random, {count}, id_values, /*has_sign=*/true);
    const Indices features({2, 2}, {0, 3, 4, 3});
    const bool with_features = random.coin();
    const auto output = Tensor<float>::output(random, {2, count / 2, width});
    forward<float>(backend, {.table = table.view(),
                             .ids = ids.view(),
                             .output = output.view(),
                             .bits = bits,
                             .pooling = random.coin() ? Pooling::sum : Pooling::mean,
                             .features = given(with_features, features.view()),
                             .padding_id = -1});
    Values expected;
    for (Index at = 0; at < count; ++at) {
      const Index row = id_values[at] + (with_features && at >= count / 2 ? 4 : 0);
      for (Index d = 0; d < width; ++d) {
        expected.push_back(id_values[at] < 0 ? 0 : plain.elements[row * width + d]);
      }
    }
    expect_values(output, expected);
  });
}

TEST_CASE("quantized_bag_forward reads rows that PyTorch packed", "[quantized]") {
  Backend backend;
  const Indices ids(Integers{0});
  const auto decoded = [&](const Values& bytes, Index width, int bits) {
    const Tensor<std::uint8_t> table({1, bytes.count()}, bytes);
    const Tensor<float> output({1, width});
    forward<float>(
        backend, {.table = table.view(), .ids = ids.view(), .output = output.view(), .bits = bits});
    return output.values();
  };
  CHECK(decoded({0, 0, 0, 0, 0, 0, 0, 0, 64, 64}, 2, 8) == Values{3, 3});
  CHECK(decoded({0, 0, 60, 0, 66}, 2, 4) == Values{3, 3});
  CHECK(decoded({0, 0, 2, 2, 254, 255, 0, 0, 128, 63, 0, 0, 0, 0}, 6, 8) ==
        Values{0, 0, 2, 2, 254, 255});
  CHECK(decoded({0, 34, 244, 0, 60, 0, 0}, 6, 4) == Values{0, 0, 2, 2, 4, 15});
  // [1.0006, 1.0007], whose scale is negative and subnormal.
  const double both = 1 + 0x1p-10 - 15 * 309 * 0x1p-24;
  CHECK_NOTHROW(expect_values(decoded({255, 53, 129, 1, 60}, 2, 4), {both, both}, 1e-7));
}

TEST_CASE("quantized_bag_forward refuses bad ids, offsets and shapes", "[quantized]") {
  Backend backend;
  Random random(0);
  const auto table = PlainQuantized::random_rows(random, 3, 4, 8).tensor();
  const Tensor<float> output({2, 4});
  const auto call = [&](const Integers& id_values, const Integers& bounds, int bits = 8,
                        Index width = 4) {
    const Indices ids(id_values);
    const Indices offsets(bounds);
    forward<float>(backend, {.table = table.view(),
                             .ids = ids.view(),
                             .offsets = given(!bounds.empty(), offsets.view()),
                             .output = output.view().sliced(1, 0, width),
                             .bits = bits});
  };
  expect_error<ShapeError>([&] { call({0, 1}, {}, 2); }, {"bits must be 8 or 4", "bits 2"});
  expect_error<ShapeError>([&] { call({0, 1}, {}, 4); },
                           {"quantized_row_bytes(D, bits)", "[3, 12]", "bytes 6"});
  expect_error<ShapeError>([&] { call({0, 1}, {}, 4, 3); }, {"even width", "width 3"});
  expect_error<ShapeError>([&] { call({0, 1, 2}, {}); }, {"one row for each id"});
  expect_error<ShapeError>([&] { call({0, 1}, {0, 2}); }, {"offsets need B + 1 entries"});
  CHECK(output.untouched());
  expect_error<IndexError>([&] { call({0, 3}, {}); },
                           {"quantized_bag_forward", "id 3 at position 1"});
  expect_error<IndexError>([&] { call({0, 1}, {0, 3, 2}); }, {"offsets[1] is 3"});
  expect_untouched(output);
}

}  // namespace rankops::test::quantized_bag_tests
