#include "support/bags.hpp"

namespace rankops::test::embedding_bag_tests {

template <class T, class U = T>
void forward(Backend& backend, const EmbeddingBagForwardArgs<T, Space, U>& args) {
  backend.run([&](auto& context) { embedding_bag_forward(context, args); });
}

template <class T>
void backward(Backend& backend, const EmbeddingBagBackwardArgs<T, Space>& args) {
  backend.run([&](auto& context) { embedding_bag_backward(context, args); });
}

template <class T>
void backward_sparse(Backend& backend, const EmbeddingBagBackwardSparseArgs<T, Space>& args) {
  backend.run([&](auto& context) { embedding_bag_backward_sparse(context, args); });
}

struct BagOracle {
  Values output;
  Values grad_table;
  Values grad_weights;
  std::set<Index> touched;
};

inline BagOracle bag_loops(const RandomBags& bags, Index width, const Values& table,
                           const Values& weights, const Values& dy) {
  BagOracle result{
      Values::zeros(dy.count()), Values::zeros(table.count()), Values::zeros(weights.count()), {}};
  bags.for_members([&](Index bag, Index at, Index row, double divisor) {
    result.touched.insert(row);
    for (Index d = 0; d < width; ++d) {
      result.output[bag * width + d] += weights[at] * table[row * width + d] / divisor;
      result.grad_table[row * width + d] += weights[at] * dy[bag * width + d] / divisor;
      result.grad_weights[at] += table[row * width + d] * dy[bag * width + d] / divisor;
    }
  });
  return result;
}

TEMPLATE_TEST_CASE("embedding_bag and its gradients equal plain loops", "[embedding_bag]", float,
                   double, Fp16, Bf16) {
  using T = TestType;
  Backends backends;
  for_draws(on_host ? 60 : 25, {4, 5}, [&](Draw& draw) {
    Random& random = draw.random;
    const RandomBags bags(draw);
    Backend& backend = backends(bags.is_loose());
    const BagTensors tensors(random, bags);
    const Index count = tensors.ids.size();
    const Index width = draw.extent(any_width(random));
    const bool weighted = draw.option();
    const bool with_grad_weights = draw.option();
    const bool with_table = draw.option() || with_grad_weights;
    const bool with_the_rest = draw.option();  // grad_table, and count
    const auto table = Tensor<T>::input(random, {bags.shard.rows, width});
    const auto weights = Tensor<T>::input(random, {count});
    const auto grad_output = Tensor<T>::input(random, bags.output_shape(random, width));
    const auto output = Tensor<T>::output(random, grad_output.shape());
    const GradTarget<T> grad_table(random, table.shape(), false);
    const GradTarget<T> grad_weights(random, {count}, false);
    const GradTarget<T> sparse_grad_weights(random, {count}, false);
    const SparseTarget<T> sparse(random, std::min(count, bags.shard.rows), width, with_the_rest);

    forward(backend,
            tensors.in(EmbeddingBagForwardArgs<T, Space>{.table = table.view(),
                                                         .weights = given(weighted, weights.view()),
                                                         .output = output.view()}));
    backward(backend, tensors.in(EmbeddingBagBackwardArgs<T, Space>{
                          .table = given(with_table, table.view()),
                          .weights = given(weighted, weights.view()),
                          .grad_output = grad_output.view(),
                          .grad_table = given(with_the_rest, grad_table.grad()),
                          .grad_weights = given(with_grad_weights, grad_weights.grad())}));
    backward_sparse(backend,
                    tensors.in(EmbeddingBagBackwardSparseArgs<T, Space>{
                        .table = given(with_table, table.view()),
                        .weights = given(weighted, weights.view()),
                        .grad_output = grad_output.view(),
                        .rows = sparse.rows.view(),
                        .grad_rows = sparse.grad_rows.view(),
                        .grad_weights = given(with_grad_weights, sparse_grad_weights.grad()),
                        .table_rows = bags.shard.rows,
                        .count = sparse.count_view()}));

    const Values factors = weighted ? weights.values() : Values(bags.given_ids.size(), 1);
    const BagOracle expected =
        bag_loops(bags, width, table.values(), factors, grad_output.values());
    const double tolerance = bags.pooling == Pooling::mean ? tolerance_of<T>() : 0;
    expect_values(output, expected.output, tolerance);
    if (with_the_rest) grad_table.expect_gradient(expected.grad_table, tolerance);
    if (with_grad_weights) {
      grad_weights.expect_gradient(expected.grad_weights, tolerance);
      sparse_grad_weights.expect_gradient(expected.grad_weights, tolerance);
    }
    sparse.expect_gradient(expected.touched, expected.grad_table, tolerance);

    if constexpr (HalfElement<T>) {
      const Tensor<float> wide_weights({count}, factors);
      const auto wide = Tensor<float>::output(random, output.shape());
      forward(backend, tensors.in(EmbeddingBagForwardArgs<T, Space, float>{
                           .table = table.view(),
                           .weights = given(weighted, wide_weights.view()),
                           .output = wide.view()}));
      expect_values(wide, expected.output, tolerance_of<float>());
    }
  });
}

TEST_CASE("embedding_bag's gradients equal finite differences", "[embedding_bag]") {
  Backend backend;
  for_seeds(1, [&](Random& random) {
    const Indices ids(random.integers(9, 0, 5));
    const Indices offsets(Integers{0, 4, 4, 9});
    const auto table = real_tensor(random, {4, 3});
    const auto weights = real_tensor(random, {9});
    const auto grad_output = real_tensor(random, {3, 3});
    const Tensor<double> output({3, 3});
    const Tensor<double> grad_table(table.shape());
    const Tensor<double> grad_weights(weights.shape());
    for (const Pooling pooling : {Pooling::sum, Pooling::mean}) {
      backward<double>(
          backend, {table.view(), ids.view(), offsets.view(), weights.view(), grad_output.view(),
                    grad_table.view(), grad_weights.view(), pooling, 1, 6});
      const auto differences = [&](const Tensor<double>& parameter) {
        return finite_differences(parameter, output, grad_output, [&] {
          forward<double>(backend, {table.view(), ids.view(), offsets.view(), weights.view(),
                                    output.view(), pooling, 1, 6});
        });
      };
      expect_values(grad_table, differences(table), difference_tolerance);
      expect_values(grad_weights, differences(weights), difference_tolerance);
    }
  });
}

TEST_CASE("embedding_bag's mean of an empty bag is zero", "[embedding_bag]") {
  Backend backend;
  const Tensor<float> table({3, 1}, {1, 10, 100});
  const Tensor<float> output({3, 1});
  forward<float>(backend, {table.view(),
                           Indices(Integers{0, 2, 2}).view(),
                           Indices(Integers{0, 2, 2, 3}).view(),
                           {},
                           output.view(),
                           Pooling::mean});
  CHECK(output.values() == Values{50.5, 0, 100});
}

TEST_CASE("embedding_bag lands features in some columns of batch_fc's input", "[embedding_bag]") {
  Backend backend;
  const Tensor<float> table({3, 1}, {1, 10, 100});
  const Tensor<float> slots({2, 2, 2}, Values(8, 7));
  forward<float>(backend, {table.view(),
                           Indices(Integers{0, 1, 2, 1, 1}).view(),
                           Indices(Integers{0, 2, 3, 3, 5}).view(),
                           {},
                           slots.view().sliced(2, 1, 2)});
  CHECK(slots.values() == Values{7, 11, 7, 100, 7, 0, 7, 20});
}

TEMPLATE_TEST_CASE("embedding_bag keeps 16-bit sums in float", "[embedding_bag]", Fp16, Bf16) {
  Backend backend;
  const Indices ids(Integers(4096, 0));
  const Indices offsets(Integers{0, 4096});
  const Tensor<TestType> one({1, 1}, {1});
  const Tensor<TestType> output({1, 1});
  const Tensor<TestType> grad_table({1, 1});
  forward<TestType>(backend, {one.view(), ids.view(), offsets.view(), {}, output.view()});
  backward<TestType>(backend, {{}, ids.view(), offsets.view(), {}, one.view(), grad_table.view()});
  CHECK(output.values() == Values{4096});
  CHECK(grad_table.values() == Values{4096});
}

TEST_CASE("embedding_bag refuses bad offsets and ids in both directions", "[embedding_bag]") {
  Backend backend;
  const auto refuses = [&](const Integers& id_values, const Integers& bounds,
                           std::string_view words) {
    const Indices ids(id_values);
    const Indices offsets(bounds);
    const Tensor<float> table({3, 1});
    const Tensor<float> bags({bounds.count() - 1, 1});
    expect_error<IndexError>(
        [&] {
          forward<float>(
              backend,
              {table.view(), ids.view(), offsets.view(), {}, bags.view(), Pooling::sum, 0, 3});
        },
        {"embedding_bag_forward", words});
    expect_error<IndexError>(
        [&] {
          backward<float>(backend, {{},
                                    ids.view(),
                                    offsets.view(),
                                    {},
                                    bags.view(),
                                    table.view(),
                                    {},
                                    Pooling::sum,
                                    0,
                                    3});
        },
        {"embedding_bag_backward", words});
    expect_untouched(table);
    expect_untouched(bags);
  };
  CHECK_NOTHROW(
      refuses({0, 1, 2}, {0, 2, 1}, "offsets[2] is 1 after 2, but offsets must not decrease"));
  CHECK_NOTHROW(refuses({0, 1, 2}, {0, 4}, "offsets[1] is 4, but offsets must lie in"));
  CHECK_NOTHROW(refuses({0, 1, 2}, {-1, 2}, "offsets[0] is -1"));
  CHECK_NOTHROW(refuses({0, 1, 2}, {4}, "offsets[0] is 4"));
  CHECK_NOTHROW(refuses({0, 3, 2}, {0, 3}, "id 3 at position 1"));
}

/// The sums or means of bags of the table [1, 10, 100, 1000]ᵀ, or of its first rows.
struct Pooled {
  Values operator()(Backend& backend, const Indices& ids, const Integers& bounds) {
    const Tensor<float> table({4, 1}, {1, 10, 100, 1000});
    const Indices offsets(bounds);
    const Tensor<float> output({bounds.count() - 1, 1});
    args.table = table.view().sliced(0, 0, rows);
    args.ids = ids.view();
    args.offsets = offsets.view();
    args.output = output.view();
    forward(backend, args);
    return output.values();
  }

  Index rows;
  EmbeddingBagForwardArgs<float, Space> args{};
};

TEST_CASE("with strict, offsets leave no id out and ids lie in the table", "[embedding_bag]") {
  Backend lenient = Backend::lenient();
  Backend strict;
  const Indices ids(Integers{0, 1, 2});
  Pooled pooled{3};
  CHECK(pooled(lenient, ids, {1, 2}) == Values{10});
  CHECK(pooled(strict, ids, {0, 1, 3}) == Values{1, 110});
  expect_error<IndexError>([&] { pooled(strict, ids, {1, 2}); }, {"offsets[0] is 1", "lengths"});
  expect_error<IndexError>([&] { pooled(strict, ids, {0, 1, 2}); },
                           {"offsets[2] is 2", "end at the number of ids, 3"});
  expect_error<IndexError>([&] { pooled(strict, Indices(Integers{100}), {0, 1}); },
                           {"id 100 ", "[0, 3)"});

  const Indices lengths(Integers{1, 2});
  const Tensor<float> bag({1, 1}, {1});
  const Tensor<float> grad_table({3, 1});
  expect_error<IndexError>(
      [&] {
        backward<float>(strict,
                        {{}, ids.view(), lengths.view(), {}, bag.view(), grad_table.view()});
      },
      {"embedding_bag_backward", "lengths"});
}

TEST_CASE("padding is skipped, is never bad, and does not count in a mean", "[embedding_bag]") {
  Backend backend;
  Pooled pooled{3, {.pooling = Pooling::mean, .padding_id = -1}};
  const Integers ids{0, -1, 2, -1, -1};
  CHECK(pooled(backend, Indices(ids), {0, 3, 5}) == Values{50.5, 0});

  // It is compared in 64 bits.
  CHECK(pooled(backend, Indices({5}, ids, Indices::Type::uint64), {0, 5}) == Values{50.5});
  const Indices narrow({5}, ids, Indices::Type::uint32);
  expect_error<ShapeError>([&] { pooled(backend, narrow, {0, 5}); },
                           {"padding_id is -1", "uint32"});
  pooled.args.padding_id = 4'294'967'295;
  expect_error<ShapeError>(
      [&] { pooled(backend, Indices({5}, ids, Indices::Type::int32), {0, 5}); },
      {"padding_id is 4294967295", " int32"});
  CHECK(pooled(backend, narrow, {0, 5}) == Values{50.5});
  pooled.args.padding_id = std::numeric_limits<Index>::max();
  expect_error<IndexError>(
      [&] { pooled(backend, Indices({5}, ids, Indices::Type::uint64), {0, 5}); },
      {"id 18446744073709551615 at position 1"});
}

TEST_CASE("features give each group of bags its own rows", "[embedding_bag]") {
  Backend backend;
  const auto pooled = [&](const Integers& pairs, const Integers& ids,
                          BadIds bad_ids = BadIds::error) {
    const Indices features({pairs.count() / 2, 2}, pairs);
    return Pooled{4, {.vocab_size = 4, .bad_ids = bad_ids, .features = features.view()}}(
        backend, Indices(ids), {0, 1, 3});
  };
  CHECK(pooled({0, 1, 1, 3}, {0, 0, 2}) == Values{1, 1010});
  CHECK(pooled({0, 1, 1, 3}, {1, 0, 2}, BadIds::zero) == Values{0, 1010});
  expect_error<IndexError>([&] { pooled({0, 1, 1, 3}, {1, 0, 2}); },
                           {"id 1 at position 0", "feature 0", "[0, 1)"});
  expect_error<IndexError>([&] { pooled({0, 1, 1, 3}, {0, 0, -1}); }, {"position 2", "feature 1"});
  expect_error<IndexError>([&] { pooled({0, 1, 2, 3}, {0, 0, 2}); },
                           {"in feature 1 stands for 4", "[0, 4)"});
  expect_error<IndexError>([&] { pooled({0, 1, -1, 3}, {0, 1, 2}); },
                           {"feature 1 has the first id -1"});
  expect_error<IndexError>([&] { pooled({0, 1, 1, std::numeric_limits<Index>::max()}, {0, 0, 2}); },
                           {"63 bits"});
  expect_error<ShapeError>([&] { pooled({0, 1, 0, 1, 0, 1}, {0, 0, 0}); },
                           {"one equal group", "bags 2, features 3"});
  expect_error<ShapeError>([&] { pooled({}, {0, 0, 0}); }, {"bags 2, features 0"});
  const Indices flat(Integers{0, 4});
  expect_error<ShapeError>([&] { Pooled{4, {.features = flat.view()}}(backend, flat, {0, 1}); },
                           {"features must have shape [F, 2]"});
}

TEST_CASE("embedding_bag names a broken shape rule", "[embedding_bag]") {
  Backend backend;
  const Indices ids(Integers{0, 1});
  const Indices offsets(Integers{0, 2});
  const Tensor<float> table({3, 2});
  const Tensor<float> bag({1, 2});
  const Tensor<float> three(Shape{3});
  expect_error<ShapeError>(
      [&] {
        forward<float>(backend,
                       {table.view(), ids.view(), offsets.view(), three.view(), bag.view()});
      },
      {"weights must have one entry for each id"});
  expect_error<ShapeError>(
      [&] { forward<float>(backend, {bag.view(), ids.view(), offsets.view(), {}, table.view()}); },
      {"output must have one row of width D for each bag", "[3, 2]"});
  expect_error<ShapeError>(
      [&] {
        backward<float>(backend,
                        {{}, ids.view(), offsets.view(), {}, bag.view(), {}, three.view()});
      },
      {"table is required"});
  expect_error<ShapeError>(
      [&] {
        forward<float>(
            backend, {table.view(), ids.view(), offsets.view(), {}, Tensor<float>({2, 2}).view()});
      },
      {"offsets need B + 1 entries"});
  CHECK(bag.untouched());
}

}  // namespace rankops::test::embedding_bag_tests
