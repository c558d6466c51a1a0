// No update lets a gradient through that would ruin its row, and none minds what it does not read.
#include <limits>

#include "support/bags.hpp"

namespace rankops::test::gradient_check_tests {

inline const double not_a_number = std::nan("");
inline constexpr double infinity = std::numeric_limits<double>::infinity();

/// Each of the four updates on a table of two rows, of which `grad` [2, D] steps both.
template <class T>
void expect_updates(Backend& backend, const Tensor<T>& grad, std::string_view refusal) {
  const Tensor<T> table(grad.shape(), Values(detail::to_size(grad.size()), 1));
  const Indices ids(Integers{1, 0});
  const Indices offsets(Integers{0, 1, 2});
  const Sgd sgd{0x1p-60};
  const auto expect_call = [&](std::string_view name, const auto& call) {
    if (refusal.empty()) return backend.run(call);
    expect_error<ValueError>([&] { backend.run(call); }, {name, refusal});
    expect_values(table, Values(detail::to_size(grad.size()), 1));
  };
  expect_call("update_rows: grad_rows holds", [&](auto& context) {
    update_rows<T>(context, {table.view(), {}, ids.view(), grad.view()}, sgd);
  });
  expect_call("update_dense: grad holds", [&](auto& context) {
    update_dense<T>(context, {table.view(), {}, grad.view()}, sgd);
  });
  expect_call("c_embedding_update: grad_output holds", [&](auto& context) {
    c_embedding_update<T>(context, {table.view(), {}, ids.view(), grad.view()}, sgd);
  });
  expect_call("embedding_bag_update: grad_output holds", [&](auto& context) {
    embedding_bag_update<T>(context,
                            {table.view(), {}, ids.view(), offsets.view(), {}, grad.view()}, sgd);
  });
}

template <class T>
void try_limits(double largest_safe, const Values& unsafe) {
  Backend backend;
  for_seeds(on_host ? 60 : 6, [&](Random& random) {
    const Index width = 1 + any_width(random);
    const Index position = random.between(0, 2 * width - 1);
    const double sign = random.coin() ? 1 : -1;
    Values values = random.whole(2 * width);
    values[position] = sign * largest_safe;
    expect_updates(backend, Tensor<T>({2, width}, values, output_order(random)), "");
    values[position] = sign * unsafe[random.between(0, unsafe.count() - 1)];
    expect_updates(backend, Tensor<T>({2, width}, values, output_order(random)),
                   "at position " + std::to_string(position) + ",");
  });
}

TEST_CASE("every update refuses a gradient that is NaN or too large, by its position", "[update]") {
  try_limits<float>(0x1p40, {not_a_number, infinity, 3e19, 1e19, 0x1.000002p40});
  if constexpr (on_host) {
    try_limits<double>(0x1p400, {not_a_number, infinity, 0x1.0000000000001p400});
    try_limits<Bf16>(0x1p40, {not_a_number, infinity, 0x1.02p40});
    try_limits<Fp16>(65504, {not_a_number, infinity});
  }
}

TEST_CASE("a gradient is also checked times its weight", "[update]") {
  Backend backend;
  const Tensor<float> table({2, 1}, {1, 1});
  const auto update = [&](double gradient, double weight) {
    const Indices ids(Integers{0, 1});
    const Indices offsets(Integers{0, 2});
    const Tensor<float> weights({2}, {1, weight});
    const Tensor<float> grad({1, 1}, {gradient});
    backend.run([&](auto& context) {
      embedding_bag_update<float>(context,
                                  {table.view(),
                                   {},
                                   ids.view(),
                                   offsets.view(),
                                   weights.view(),
                                   grad.view(),
                                   Pooling::mean},
                                  Sgd{0x1p-39});
    });
  };
  const std::pair<double, double> unsafe[] = {{0x1p30, 0x1p11}, {1, not_a_number}, {0, infinity}};
  for (const auto& pair : unsafe) {
    expect_error<ValueError>([&] { update(pair.first, pair.second); },
                             {"at position 0 and weights holds", "at position 1"});
  }
  expect_error<ValueError>([&] { update(0x1p41, 0); }, {"within +-2^40"});
  CHECK(table.values() == Values{1, 1});
  update(0x1p30, 0x1p10);
  CHECK(table.values() == Values{1 - 0x1p-10, 0});
}

TEST_CASE("what an update does not read may hold anything", "[update]") {
  Backend backend;
  const Tensor<float> table({2, 1}, {0, 0});
  const Tensor<float> grad({3, 1}, {not_a_number, 1, infinity});
  const Indices skipped(Integers{-1, 1, -1});
  const Indices other_shards(Integers{0, 5, 9});
  const Indices offsets(Integers{0, 0, 2, 3});  // an empty bag, and one of padding alone
  const Tensor<float> weights({3}, {not_a_number, 1, not_a_number});
  backend.run([&](auto& context) {
    update_rows<float>(context, {table.view(), {}, skipped.view(), grad.view()}, Sgd{1});
    c_embedding_update<float>(context, {table.view(), {}, other_shards.view(), grad.view(), 4, 10},
                              Sgd{1});
    embedding_bag_update<float>(context,
                                {.table = table.view(),
                                 .ids = skipped.view(),
                                 .offsets = offsets.view(),
                                 .weights = weights.view(),
                                 .grad_output = grad.view(),
                                 .padding_id = -1},
                                Sgd{1});
  });
  CHECK(table.values() == Values{0, -3});
}

TEST_CASE("without strict, an update takes any gradient", "[update]") {
  Backend lenient = Backend::lenient();
  CHECK_NOTHROW(expect_updates(lenient, Tensor<float>({2, 1}, {3e19, not_a_number}), ""));
}

}  // namespace rankops::test::gradient_check_tests
