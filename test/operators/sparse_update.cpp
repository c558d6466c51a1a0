#include "support/checks.hpp"

namespace rankops::test::sparse_update_tests {

enum class Form : std::uint8_t { sgd, adagrad, rowwise_adagrad };

inline void update(Backend& backend, Form form, const AdagradUpdateArgs<float, Space>& args) {
  backend.run([&](auto& context) {
    if (form == Form::sgd) {
      sgd_update(context, {args.table, args.rows, args.grad_rows, args.learning_rate});
    } else if (form == Form::adagrad) {
      adagrad_update(context, args);
    } else {
      rowwise_adagrad_update(context, {args.table, args.accumulator, args.rows, args.grad_rows,
                                       args.learning_rate, args.epsilon});
    }
  });
}

TEST_CASE("the short updates sum a repeated row's gradients, and skip padding", "[sparse_update]") {
  Backend backend;
  const Indices rows(Integers{1, -1, 1});
  const Tensor<float> grad_rows({3, 2}, {3, 0, std::nan(""), std::nan(""), 4, 1});
  const auto table_after = [&](Form form, const Tensor<float>& accumulator) {
    const Tensor<float> table({2, 2}, {1, 1, 1, 1});
    update(backend, form, {table.view(), accumulator.view(), rows.view(), grad_rows.view(), 2, 3});
    return table.values();
  };
  const Tensor<float> squares({2, 2}, {0, 0, 0, 0});
  const Tensor<float> means({2}, {0, 0});
  CHECK(table_after(Form::sgd, means) == Values{1, 1, -13, -1});
  expect_values(table_after(Form::adagrad, squares), {1, 1, -0.4, 0.5}, tolerance_of<float>());
  CHECK(squares.values() == Values{0, 0, 49, 1});
  CHECK(table_after(Form::rowwise_adagrad, means) == Values{1, 1, -0.75, 0.75});
  CHECK(means.values() == Values{0, 25});
}

TEST_CASE("a 16-bit table's accumulator is float", "[sparse_update]") {
  Backend backend;
  const Tensor<Fp16> table({1, 1}, {1});
  const Tensor<float> accumulator({1, 1}, {0});
  const Indices rows(Integers{0});
  const Tensor<Fp16> grad_rows({1, 1}, {1024});
  backend.run([&](auto& context) {
    adagrad_update<Fp16>(context,
                         {table.view(), accumulator.view(), rows.view(), grad_rows.view(), 0.5});
  });
  CHECK(accumulator.values() == Values{1024 * 1024});
  CHECK(table.values() == Values{0.5});
}

TEST_CASE("the short updates refuse bad input in their own words", "[sparse_update]") {
  Backend backend;
  const Tensor<float> table({2, 1});
  const Tensor<float> grad_rows({2, 1}, {1, 1});
  const std::pair<Form, const char*> forms[] = {{Form::sgd, "sgd_update"},
                                                {Form::adagrad, "adagrad_update"},
                                                {Form::rowwise_adagrad, "rowwise_adagrad_update"}};
  for (const auto& named : forms) {
    const Form form = named.first;
    const Tensor<float> accumulator(form == Form::adagrad ? Shape{2, 1} : Shape{2});
    const auto call = [&](const Integers& rows, double learning_rate) {
      update(backend, form,
             {table.view(), accumulator.view(), Indices(rows).view(), grad_rows.view(),
              learning_rate});
    };
    expect_error<IndexError>([&] { call({0, 2}, 1); }, {named.second, "holds 2 at position 1"});
    expect_error<IndexError>([&] { call({-2, 0}, 1); }, {"holds -2 at position 0"});
    expect_error<ShapeError>([&] { call({0}, 1); }, {"grad_rows must have shape [1, 1]"});
    expect_error<ShapeError>([&] { call({0, 1}, SgdUpdateArgs<>().learning_rate); },
                             {"learning_rate is required"});
    expect_error<ShapeError>([&] { call({0, 1}, 1e39); }, {"finite as a float"});
    CHECK(table.untouched());
    CHECK(accumulator.untouched());
  }
  expect_error<ShapeError>(
      [&] {
        update(backend, Form::adagrad,
               {table.view(), {}, Indices(Integers{0, 1}).view(), grad_rows.view(), 1});
      },
      {"accumulator is required"});
}

}  // namespace rankops::test::sparse_update_tests
