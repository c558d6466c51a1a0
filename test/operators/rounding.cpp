#include <numeric>

#include "support/draw.hpp"

namespace rankops::test::rounding_tests {

inline double mean_of(const Values& values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

/// w −= g, stochastically.
template <class T>
void subtract(Backend& backend, const Tensor<T>& table, const Tensor<float>& grad, Index step = 1,
              std::uint64_t seed = 0) {
  const UpdateDenseArgs<T, Space, float> args{table.view(),         {},  grad.view(), step,
                                              Rounding::stochastic, seed};
  backend.run([&](auto& context) { update_dense(context, args, Sgd{.learning_rate = 1}); });
}

TEST_CASE("small steps add up with stochastic rounding, and are lost to nearest", "[rounding]") {
  Backend backend;
  const Shape shape{100, 100};
  const Index steps = on_host ? 1000 : 50;  // an emulated device is slow
  const Tensor<Bf16> dithered(shape, Values(10'000, 1));
  const Tensor<Bf16> nearest(shape, Values(10'000, 1));
  const Tensor<float> grad(shape, Values(10'000, 1e-4));
  for (Index step = 1; step <= steps; ++step) {
    subtract(backend, dithered, grad, step);
    backend.run([&](auto& context) {
      update_dense<Bf16, float>(context, {nearest.view(), {}, grad.view()}, Sgd{1});
    });
  }
  const double fall = 1e-4 * static_cast<double>(steps);
  CHECK(std::abs(mean_of(dithered.values()) - (1 - fall)) < (on_host ? 0.002 : 0.0003));
  CHECK(nearest.values() == Values(10'000, 1));
}

/// 41 copies in each of 100 rows of what lies this far from `low` to its neighbour `high`.
template <class T>
void expect_unbiased(double low, double high, double fraction) {
  CAPTURE(low, high, fraction);
  Backend backend;
  const Tensor<T> table({100, 41}, Values(4100, low));
  subtract(backend, table, Tensor<float>({100, 41}, Values(4100, (low - high) * fraction)));
  const Values values = table.values();
  const auto highs = std::count(values.begin(), values.end(), high);
  CHECK(highs + std::count(values.begin(), values.end(), low) == 4100);
  const double deviation = std::sqrt(4100 * fraction * (1 - fraction));
  CHECK(std::abs(static_cast<double>(highs) - 4100 * fraction) <= 4 * deviation);
}

TEST_CASE("stochastic rounding picks a neighbour, and keeps the mean", "[rounding]") {
  for (const double fraction : {0.0, 0.125, 0.75}) {
    expect_unbiased<Bf16>(1, 1 + 0x1p-7, fraction);
    expect_unbiased<Bf16>(-4 + 0x1p-6, -4, fraction);
    expect_unbiased<Fp16>(-1000, -1000.5, fraction);
    expect_unbiased<Fp16>(0, 0x1p-24, fraction);
    expect_unbiased<Fp16>(-0x1p-14 + 0x1p-24, -0x1p-14, fraction);
  }
}

TEMPLATE_TEST_CASE("stochastic rounding keeps infinities and NaN", "[rounding]", Fp16, Bf16) {
  Backend backend;
  const double infinity = std::numeric_limits<double>::infinity();
  for (const double value : {infinity, -infinity, std::nan("")}) {
    const Tensor<TestType> table({3, 17}, Values(51, value));
    subtract(backend, table, Tensor<float>({3, 17}, Values(51, 0.3)));
    for (const double result : table.values()) {
      CHECK((std::isnan(value) ? std::isnan(result) : result == value));
    }
  }
}

TEST_CASE("random bits follow the seed, the step, the id and the column alone", "[rounding]") {
  Backend backend;
  constexpr Index rows = 12;
  constexpr Index width = 21;
  const Values ones(rows * width, 1);
  const Tensor<float> grad({rows, width}, Values(rows * width, 0x1p-9));
  const auto whole = [&](Index step, std::uint64_t seed, Order order = Order::row_major) {
    const Tensor<Bf16> table({rows, width}, ones, order);
    subtract(backend, table, grad, step, seed);
    return table.values();
  };
  const Values expected = whole(3, 5);
  CHECK(whole(3, 5, Order::column_major) == expected);
  CHECK(whole(4, 5) != expected);
  CHECK(whole(3, 6) != expected);
  CHECK(whole(3, 5 + (std::uint64_t{1} << 40U)) != expected);
  CHECK(!std::equal(expected.begin(), expected.begin() + width, expected.begin() + width));

  // Three shards, each through another call.
  const Tensor<Bf16> table({rows, width}, ones);
  const Indices ids(Integers{11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0});
  const Indices listed(Integers{2, 0, 1});
  const Indices offsets(Integers{0, rows});
  const auto stochastic = [](auto args, Index start_index) {
    args.start_index = start_index;
    if constexpr (requires { args.vocab_size; }) args.vocab_size = rows;
    args.step = 3;
    args.rounding = Rounding::stochastic;
    args.seed = 5;
    return args;
  };
  const auto lookup = stochastic(
      CEmbeddingUpdateArgs<Bf16, Space, float>{
          table.view().sliced(0, 0, 4), {}, ids.view(), grad.view()},
      0);
  const auto bags = stochastic(
      EmbeddingBagUpdateArgs<Bf16, Space, float>{.table = table.view().sliced(0, 4, 9),
                                                 .ids = ids.view(),
                                                 .offsets = offsets.view(),
                                                 .grad_output = grad.view().sliced(0, 0, 1)},
      4);
  const auto sparse = stochastic(
      UpdateRowsArgs<Bf16, Space, float>{
          table.view().sliced(0, 9, 12), {}, listed.view(), grad.view().sliced(0, 0, 3)},
      9);
  backend.run([&](auto& context) {
    c_embedding_update(context, lookup, Sgd{1});
    embedding_bag_update(context, bags, Sgd{1});
    update_rows(context, sparse, Sgd{1});
  });
  CHECK(table.values() == expected);
}

TEST_CASE("stochastic rounding needs a step", "[rounding]") {
  Backend backend;
  const Tensor<Bf16> table({1, 1}, {1});
  expect_error<ShapeError>([&] { subtract(backend, table, Tensor<float>({1, 1}, {1}), 0); },
                           {"step is required by stochastic rounding"});
  CHECK(table.values() == Values{1});
}

}  // namespace rankops::test::rounding_tests
