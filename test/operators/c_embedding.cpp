#include "support/table_gradient.hpp"

namespace rankops::test::c_embedding_tests {

template <class T, class U = T>
void forward(Backend& backend, const CEmbeddingForwardArgs<T, Space, U>& args) {
  backend.run([&](auto& context) { c_embedding_forward(context, args); });
}

template <class T>
void backward(Backend& backend, const CEmbeddingBackwardArgs<T, Space>& args) {
  backend.run([&](auto& context) { c_embedding_backward(context, args); });
}

template <class T>
void backward_sparse(Backend& backend, const CEmbeddingBackwardSparseArgs<T, Space>& args) {
  backend.run([&](auto& context) { c_embedding_backward_sparse(context, args); });
}

template <class T, class U>
void try_forward() {
  Backends backends;
  for_draws(25, {3, 0}, [&](Draw& draw) {
    Random& random = draw.random;
    const Shape shape = any_ids_shape(draw);
    const ShardedIds shard(draw, size_of(shape));
    Backend& backend = backends(shard.is_loose());
    const Index width = draw.extent(any_width(random));
    const auto ids = Indices::any(random, shape, shard.ids);
    const auto table = Tensor<T>::input(random, {shard.rows, width});
    const auto output = Tensor<U>::output(random, c_embedding_shape(table.shape(), shape));
    forward<T, U>(backend, {table.view(), ids.view(), output.view(), shard.start, shard.vocab_size,
                            shard.bad_ids});
    const Values rows = table.values();
    Values expected;
    for (Index at = 0; at < ids.size(); ++at) {
      const Index row = shard.row(at);
      for (Index d = 0; d < width; ++d) expected.push_back(row < 0 ? 0 : rows[row * width + d]);
    }
    expect_values(output, expected);
  });
}

TEMPLATE_TEST_CASE("c_embedding equals a plain loop", "[c_embedding]", float, double, std::int32_t,
                   std::int64_t, bool, Fp16, Bf16) {
  try_forward<TestType, TestType>();
  if constexpr (HalfElement<TestType>) try_forward<TestType, float>();
}

TEST_CASE("c_embedding widens a 16-bit row exactly, in a batch of any length", "[c_embedding]") {
  Backend backend;
  const Tensor<Fp16> table({2, 2}, {-0.0, 0x1p-24, 65'504, -1});
  Integers values(1100, 1);
  values.back() = 0;
  const Tensor<float> output({1100, 2});
  forward<Fp16, float>(backend, {table.view(), Indices(values).view(), output.view()});
  const Values rows = output.values();
  CHECK(std::count(rows.begin(), rows.end(), 65'504) == 1099);
  CHECK((rows[2198] == 0 && std::signbit(rows[2198]) && rows[2199] == 0x1p-24));
}

TEMPLATE_TEST_CASE("c_embedding's dense and sparse gradients equal a plain loop", "[c_embedding]",
                   float, double, Fp16, Bf16) {
  Backends backends;
  for_draws(25, {3, 1}, [&](Draw& draw) {
    Random& random = draw.random;
    const bool many = random.between(0, 5) == 0;
    const Shape shape = many ? Shape{draw.extent(2300)} : any_ids_shape(draw);
    const ShardedIds shard(draw, size_of(shape));
    Backend& backend = backends(shard.is_loose());
    const Index width = draw.extent(many ? random.between(1, 9) : any_width(random));
    const auto ids = Indices::any(random, shape, shard.ids);
    const auto grad_output =
        Tensor<TestType>::input(random, c_embedding_shape({shard.rows, width}, shape));
    const GradTarget<TestType> dense(random, {shard.rows, width}, false);
    const SparseTarget<TestType> sparse(random, std::min(ids.size(), shard.rows), width,
                                        draw.option());
    backward<TestType>(backend, {ids.view(), grad_output.view(), dense.grad(), shard.start,
                                 shard.vocab_size, shard.bad_ids});
    backward_sparse<TestType>(
        backend, {ids.view(), grad_output.view(), sparse.rows.view(), sparse.grad_rows.view(),
                  shard.rows, shard.start, shard.vocab_size, shard.bad_ids, sparse.count_view()});
    const Values dy = grad_output.values();
    Values expected = Values::zeros(shard.rows * width);
    std::set<Index> touched;
    for (Index at = 0; at < ids.size(); ++at) {
      if (shard.row(at) < 0) continue;
      touched.insert(shard.row(at));
      for (Index d = 0; d < width; ++d) expected[shard.row(at) * width + d] += dy[at * width + d];
    }
    dense.expect_gradient(expected);
    sparse.expect_gradient(touched, expected);
  });
}

TEST_CASE("c_embedding's gradient equals finite differences", "[c_embedding]") {
  Backend backend;
  for_seeds(1, [&](Random& random) {
    const Indices ids({2, 4}, random.integers(8, 0, 5));
    const auto table = real_tensor(random, {4, 3});
    const auto grad_output = real_tensor(random, {2, 4, 3});
    const Tensor<double> output(grad_output.shape());
    const Tensor<double> grad_table(table.shape());
    backward<double>(backend, {ids.view(), grad_output.view(), grad_table.view(), 1, 6});
    const Values differences = finite_differences(table, output, grad_output, [&] {
      forward<double>(backend, {table.view(), ids.view(), output.view(), 1, 6});
    });
    expect_values(grad_table, differences, difference_tolerance);
  });
}

TEST_CASE("c_embedding gives zeros just outside the shard, and for padding", "[c_embedding]") {
  Backend backend;
  const Tensor<float> shard({4, 1}, {1, 2, 3, 4});
  const Tensor<float> edges({4, 1});
  forward<float>(backend, {shard.view(), Indices(Integers{3, 4, 7, 8}).view(), edges.view(), 4, 9});
  CHECK(edges.values() == Values{0, 1, 4, 0});

  const Tensor<float> table({3, 1}, {1, 10, 100});
  const Tensor<float> padded({2, 1});
  forward<float>(
      backend, {table.view(), Indices(Integers{-1, 1}).view(), padded.view(), 0, 3, BadIds::zero});
  CHECK(padded.values() == Values{0, 10});
}

TEST_CASE("c_embedding's sparse gradient sums repeated ids, in a table of any size",
          "[c_embedding]") {
  Backend backend;
  const Tensor<float> grad_output({4, 1}, {1, 2, 3, 4});
  const Tensor<Index> rows(Shape{4});
  const Tensor<float> grad_rows({4, 1});
  const Tensor<Index> count(Shape{1});
  const auto run = [&](const Integers& ids, Index table_rows, Index start_index) {
    backward_sparse<float>(backend,
                           {Indices(ids).view(), grad_output.view(), rows.view(), grad_rows.view(),
                            table_rows, start_index, dynamic, BadIds::zero, count.view()});
    return Values{count.values()[0], grad_rows.values()[0], grad_rows.values()[1]};
  };
  CHECK(run({5, 4, 5, 9}, 4, 4) == Values{2, 2, 4});
  CHECK(rows.values() == Values{0, 1, -1, -1});

  constexpr Index far = Index{1} << 50;
  CHECK(run({far + 1, 3, far + 1, far}, Index{1} << 62, 0) == Values{3, 2, 4});
  CHECK(rows.values() == Values{3, far, far + 1, -1});
}

TEMPLATE_TEST_CASE("c_embedding keeps 16-bit sums in float", "[c_embedding]", Fp16, Bf16) {
  Backend backend;
  const Indices ids(Integers(4096, 0));
  const Tensor<TestType> ones({4096, 1}, Values(4096, 1));
  const Tensor<TestType> grad_table({1, 1});
  const Tensor<Index> rows(Shape{1});
  const Tensor<TestType> grad_rows({1, 1});
  backward<TestType>(backend, {ids.view(), ones.view(), grad_table.view()});
  backward_sparse<TestType>(backend, {ids.view(), ones.view(), rows.view(), grad_rows.view(), 1});
  CHECK(grad_table.values() == Values{4096});
  CHECK(grad_rows.values() == Values{4096});
}

TEST_CASE("c_embedding refuses the first bad id in every direction", "[c_embedding]") {
  Backend backend;
  const Tensor<float> table({4, 1}, {0, 1, 2, 3});
  const auto refuses = [&](Index bad, Indices::Type type, std::string_view words) {
    Integers values(200, 1);
    values[130] = bad;
    values[170] = 5;
    const Indices ids({200}, values, type);
    const Tensor<float> output({200, 1});
    const Tensor<float> grad_table({4, 1});
    const Tensor<Index> rows(Shape{4});
    expect_error<IndexError>(
        [&] { forward<float>(backend, {table.view(), ids.view(), output.view(), 0, 4}); },
        {"c_embedding_forward", words, "position 130", "[0, 4)"});
    expect_untouched(output);
    expect_error<IndexError>(
        [&] { backward<float>(backend, {ids.view(), output.view(), grad_table.view(), 0, 4}); },
        {"c_embedding_backward", words});
    expect_error<IndexError>(
        [&] {
          backward_sparse<float>(
              backend, {ids.view(), output.view(), rows.view(), grad_table.view(), 4, 0, 4});
        },
        {"c_embedding_backward_sparse", words});
    expect_untouched(grad_table);
    expect_untouched(rows);
  };
  CHECK_NOTHROW(refuses(4, Indices::Type::int32, "id 4 "));
  CHECK_NOTHROW(refuses(-1, Indices::Type::int32, "id -1 "));
  CHECK_NOTHROW(refuses(-1, Indices::Type::uint32, "id 4294967295 "));
  CHECK_NOTHROW(refuses(-1, Indices::Type::uint64, "id 18446744073709551615 "));
  CHECK_NOTHROW(refuses(100'000'000'000'000'000, Indices::Type::int64, "id 100000000000000000 "));
}

TEST_CASE("an output must not overlap another tensor, wherever it starts", "[c_embedding]") {
  Backend backend;
  const Tensor<float> memory({8}, {1, 2, 3, 4, 5, 6, 7, 8});
  const Indices ids(Integers{1, 0});
  const auto matrix = [&](Index start) {
    return memory.view().sliced(0, start, start + 4).reshaped({2, 2});
  };
  const auto look_up = [&](View<float, Space> table, View<float, Space> output) {
    forward<float>(backend, {table, ids.view(), output});
  };
  for (const Index start : {1, 3}) {
    for (const auto& shifted :
         {matrix(start), matrix(start).transposed(), matrix(start).sliced(0, 1, -1, -1)}) {
      expect_error<ShapeError>([&] { look_up(matrix(0), shifted); }, {"output", "overlap table"});
      expect_error<ShapeError>([&] { look_up(shifted, matrix(0)); }, {"output", "overlap table"});
    }
  }
  look_up(matrix(0), matrix(4));
  CHECK(memory.values() == Values{1, 2, 3, 4, 3, 4, 1, 2});
  // Tensors with gaps may take turns in one piece of memory.
  const View<float, Space> wide = memory.view().reshaped({2, 4});
  look_up(wide.sliced(1, 0, 4, 2), wide.sliced(1, 1, 4, 2));
  CHECK(memory.values() == Values{1, 3, 3, 1, 3, 1, 1, 3});
}

TEST_CASE("with strict, a table without vocab_size is the whole vocabulary", "[c_embedding]") {
  Backend lenient = Backend::lenient();
  Backend strict;
  const Tensor<float> table({3, 1}, {1, 10, 100});
  const Indices ids(Integers{100});
  const Tensor<float> row({1, 1});
  const Tensor<Index> rows(Shape{1});
  forward<float>(lenient, {table.view(), ids.view(), row.view()});
  CHECK(row.values() == Values{0});
  const std::function<void()> calls[] = {
      [&] { forward<float>(strict, {table.view(), ids.view(), row.view()}); },
      [&] { backward<float>(strict, {ids.view(), row.view(), add_to(table.view())}); },
      [&] {
        backward_sparse<float>(
            strict, {ids.view(), row.view(), rows.view(), Tensor<float>({1, 1}).view(), 3});
      }};
  for (const auto& call : calls)
    expect_error<IndexError>(call, {"id 100 ", "[0, 3)", "vocab_size", "BadIds::zero"});
  expect_error<ShapeError>(
      [&] { forward<float>(strict, {table.view(), ids.view(), row.view(), 99}); },
      {"vocab_size", "BadIds::zero", "start_index 99"});

  forward<float>(strict, {table.view(), ids.view(), row.view(), 99, 200});
  CHECK(row.values() == Values{10});
  forward<float>(strict, {table.view(), ids.view(), row.view(), 98, dynamic, BadIds::zero});
  CHECK(row.values() == Values{100});
  forward<float>(strict, {table.view(), ids.view(), row.view(), 0, dynamic, BadIds::zero});
  CHECK(row.values() == Values{0});
}

TEST_CASE("c_embedding names a broken shape rule", "[c_embedding]") {
  Backend backend;
  const Indices ids(Integers{0, 1});
  const Tensor<float> table({3, 2});
  const Tensor<float> output({2, 2});
  const Tensor<Index> rows(Shape{1});
  const Tensor<float> grad_rows({1, 2});
  const auto sparse = [&](Index table_rows) {
    backward_sparse<float>(backend,
                           {ids.view(), output.view(), rows.view(), grad_rows.view(), table_rows});
  };
  expect_error<ShapeError>(
      [&] { forward<float>(backend, {output.view(), ids.view(), table.view()}); },
      {"output must have shape [2, 2]", "[3, 2]"});
  expect_error<ShapeError>(
      [&] { forward<float>(backend, {table.view(), ids.view(), output.view(), -1}); },
      {"start_index -1"});
  expect_error<ShapeError>([&] { backward<float>(backend, {ids.view(), output.view()}); },
                           {"grad_table", "absent"});
  expect_error<ShapeError>([&] { sparse(dynamic); }, {"table_rows is required"});
  expect_error<ShapeError>([&] { sparse(3); }, {"C at least min(number of ids, table_rows)"});
  CHECK(output.untouched());
}

}  // namespace rankops::test::c_embedding_tests
