#include "support/edges.hpp"

namespace rankops::test::rank_attention_tests {

template <class T>
void forward(Backend& backend, const RankAttentionForwardArgs<T, Space>& args) {
  backend.run([&](auto& context) { rank_attention_forward(context, args); });
}

template <class T>
void backward(Backend& backend, const RankAttentionBackwardArgs<T, Space>& args) {
  backend.run([&](auto& context) { rank_attention_backward(context, args); });
}

/// Peers in any order, with repeats, and nonsense wherever nobody may look.
Integers any_rank_offset(Random& random, Index rows, Index max_rank, Index columns) {
  Integers offsets = random.integers(rows * columns, 1000, 2000);
  for (Index row = 0; row < rows; ++row) {
    const Index own = offsets[row * columns] = random.between(max_rank > 1 ? -1 : 0, max_rank);
    for (Index k = 0; own >= 1 && k < max_rank; ++k) {
      const Index position = offsets[row * columns + 2 * k + 1] = random.between(0, max_rank);
      if (position >= 1) offsets[row * columns + 2 * k + 2] = random.between(0, rows - 1);
    }
  }
  return offsets;
}

template <class T>
void compare_attention_with_loops(Backend& backend, Random& random, Index rows, Index inputs,
                                  Index outputs, Index max_rank, Given given) {
  const Index columns = 2 * max_rank + 1 + random.between(0, 1);
  const Index padded_rows = rows + random.between(0, 2);
  const Integers offsets = any_rank_offset(random, rows, max_rank, columns);
  const auto rank_offset = Indices::any(random, {rows, columns}, offsets);
  const auto input = Tensor<T>::input(random, {rows, inputs});
  const auto param = Tensor<T>::input(random, {max_rank * max_rank * inputs, outputs});
  const auto grad_output = Tensor<T>::input(random, {rows, outputs});
  const auto output = Tensor<T>::output(random, {rows, outputs});
  const auto input_help = Tensor<T>::output(random, {padded_rows, max_rank * inputs});
  const auto ins_rank = Tensor<T>::output(random, {padded_rows, 1});
  const ChosenGrad<T> grad_input(random, input.shape(), given[0]);
  const ChosenGrad<T> grad_param(random, param.shape(), given[1]);
  const View<T, Space> absent;
  const ChosenActivation chosen(random);
  forward<T>(backend, {input.view(), rank_offset.view(), param.view(), output.view(),
                       given[0] ? input_help.view() : absent, given[1] ? ins_rank.view() : absent,
                       max_rank, chosen.activation});
  backward<T>(backend,
              {input.view(), rank_offset.view(), param.view(), grad_output.view(),
               grad_input.grad(), grad_param.grad(), dynamic, chosen.activation, output.view()});

  const Values x = input.values();
  const Values w = param.values();
  const Values dy = chosen.gradient_of_sums(grad_output.values(), output.values());
  Values y = Values::zeros(dy.count());
  Values dx = Values::zeros(x.count());
  Values dw = Values::zeros(w.count());
  Values help = Values::zeros(input_help.size());
  Values ranks(static_cast<std::size_t>(padded_rows), -1);
  for (Index i = 0; i < rows; ++i) {
    const Index r = offsets[i * columns];
    ranks[i] = static_cast<double>(r);
    for (Index k = 0; k < max_rank; ++k) {
      const Index f = offsets[i * columns + 2 * k + 1];
      const Index j = offsets[i * columns + 2 * k + 2];
      for (Index d = 0; r >= 1 && f >= 1 && d < inputs; ++d) {
        help[(i * max_rank + k) * inputs + d] = x[j * inputs + d];
        for (Index o = 0; o < outputs; ++o) {
          const Index link = (((r - 1) * max_rank + f - 1) * inputs + d) * outputs + o;
          y[i * outputs + o] += x[j * inputs + d] * w[link];
          dx[j * inputs + d] += dy[i * outputs + o] * w[link];
          dw[link] += x[j * inputs + d] * dy[i * outputs + o];
        }
      }
    }
  }
  expect_values(output, chosen.applied_to(y));
  if (given[0]) expect_values(input_help, help);
  if (given[1]) expect_values(ins_rank, ranks);
  grad_input.expect_gradient(dx);
  grad_param.expect_gradient(dw);
}

TEMPLATE_TEST_CASE("rank_attention equals plain loops on any shape and layout", "[rank_attention]",
                   float, double, Fp16, Bf16) {
  Backend backend;
  for_seeds(30, [&](Random& random) {
    const Index rows = random.between(0, 40);
    const Index inputs = any_width(random);
    const Index outputs = any_width(random);
    const Index max_rank = random.between(0, 4);
    compare_attention_with_loops<TestType>(backend, random, rows, inputs, outputs, max_rank,
                                           mostly_given(random, 2));
  });
}

TEMPLATE_TEST_CASE("rank_attention equals plain loops with any extent at 0 or 1",
                   "[rank_attention]", float, Bf16) {
  Backend backend;
  for_edges({5, 18, 17, 2}, 2, [&](Random& random, const Shape& size, Given given) {
    compare_attention_with_loops<TestType>(backend, random, size[0], size[1], size[2], size[3],
                                           given);
  });
}

TEMPLATE_TEST_CASE("rank_attention equals plain loops across its blocks", "[rank_attention]", float,
                   Bf16) {
  Backend backend;
  for (const Shape& size : {Shape{5000, 3, 5, 1}, Shape{1500, 9, 4, 2}, Shape{30, 290, 6, 2},
                            Shape{30, 6, 290, 2}, Shape{200, 4, 3, 11}}) {
    CAPTURE(size);
    for_seeds(2, [&](Random& random) {
      compare_attention_with_loops<TestType>(backend, random, size[0], size[1], size[2], size[3],
                                             mostly_given(random, 2));
    });
  }
}

TEST_CASE("rank_attention's gradients equal finite differences", "[rank_attention]") {
  Backend backend;
  for_seeds(1, [&](Random& random) {
    const Indices rank_offset({9, 5}, any_rank_offset(random, 9, 2, 5));
    const auto input = real_tensor(random, {9, 3});
    const auto param = real_tensor(random, {12, 2});
    const auto grad_output = real_tensor(random, {9, 2});
    const Tensor<double> output({9, 2});
    const Tensor<double> grad_input(input.shape());
    const Tensor<double> grad_param(param.shape());
    backward<double>(backend, {input.view(), rank_offset.view(), param.view(), grad_output.view(),
                               grad_input.view(), grad_param.view()});
    const auto differences = [&](const Tensor<double>& parameter) {
      return finite_differences(parameter, output, grad_output, [&] {
        forward<double>(backend, {input.view(), rank_offset.view(), param.view(), output.view()});
      });
    };
    expect(grad_param.values() != Values::zeros(24), "some peer counts");
    expect_values(grad_input, differences(input), difference_tolerance);
    expect_values(grad_param, differences(param), difference_tolerance);
  });
}

/// Two items, the first of which lists its peers against the order of their positions.
struct TwoItems {
  void run_forward(const Indices& rank_offset, Index max_rank = dynamic) {
    forward<float>(
        backend, {input.view(), rank_offset.view(), param.view(), output.view(), {}, {}, max_rank});
  }

  void run_backward(const Indices& rank_offset) {
    backward<float>(backend, {input.view(), rank_offset.view(), param.view(), grad_output.view(),
                              grad_input.view(), grad_param.view()});
  }

  Backend backend;
  Integers offsets{1, 2, 1, 1, 0, 2, 1, 0, 2, 1};
  Tensor<float> input{{2, 1}, {2, 3}};
  Tensor<float> param{{4, 1}, {1, 10, 100, 1000}};
  Tensor<float> grad_output{{2, 1}, {1, 10}};
  Tensor<float> output{Shape{2, 1}};
  Tensor<float> grad_input{Shape{2, 1}};
  Tensor<float> grad_param{Shape{4, 1}};
};

TEST_CASE_METHOD(TwoItems, "rank_attention picks a block by position, not by column",
                 "[rank_attention]") {
  run_forward({{2, 5}, offsets});
  run_backward({{2, 5}, offsets});
  CHECK(output.values() == Values{32, 3200});
  CHECK(grad_param.values() == Values{2, 3, 20, 30});
  CHECK(grad_input.values() == Values{1001, 10010});
}

TEST_CASE_METHOD(TwoItems, "rank_attention refuses a bad peer or position", "[rank_attention]") {
  const auto refuses = [&](Index at, Index value, Indices::Type type, std::string_view words) {
    Integers broken = offsets;
    broken[at] = value;
    const Indices rank_offset({2, 5}, broken, type);
    expect_error<IndexError>([&] { run_forward(rank_offset); }, {"rank_attention_forward", words});
    expect_error<IndexError>([&] { run_backward(rank_offset); },
                             {"rank_attention_backward", words});
  };
  using Type = Indices::Type;
  CHECK_NOTHROW(
      refuses(7, 2, Type::int32, "rank_offset[1, 2] is the peer row 2, but must lie in [0, 2)"));
  CHECK_NOTHROW(refuses(4, -1, Type::int64, "rank_offset[0, 4] is the peer row -1"));
  CHECK_NOTHROW(refuses(5, 3, Type::int32, "rank_offset[1, 0] is the position 3"));
  CHECK_NOTHROW(refuses(3, 3, Type::uint32, "rank_offset[0, 3] is the position 3"));
  CHECK_NOTHROW(refuses(1, -1, Type::uint64, "is the position 18446744073709551615"));
  expect_untouched(output);
  expect_untouched(grad_input);
  expect_untouched(grad_param);
}

TEST_CASE_METHOD(TwoItems, "rank_attention without peers still refuses a position",
                 "[rank_attention]") {
  param = Tensor<float>({0, 1});
  expect_error<IndexError>([&] { run_forward({{2, 1}, {0, 1}}); },
                           {"rank_offset[1, 0] is the position 1"});
  expect_untouched(output);
}

TEST_CASE_METHOD(TwoItems, "rank_attention names a broken shape rule", "[rank_attention]") {
  expect_error<ShapeError>([&] { run_forward({{2, 5}, offsets}, 3); }, {"max_rank 3", "[2, 5]"});
  expect_error<ShapeError>([&] { run_forward({{2, 3}, offsets}); },
                           {"rank_param must have R*R*D rows"});
  expect_error<ShapeError>([&] { run_backward({{1, 5}, offsets}); }, {"one row for each"});
  const Indices rank_offset({2, 5}, offsets);
  const Tensor<float> too_short({1, 2});
  const auto differentiate_behind = [&](const View<const float, Space>& activated) {
    backward<float>(backend, {input.view(),
                              rank_offset.view(),
                              param.view(),
                              grad_output.view(),
                              grad_input.view(),
                              {},
                              dynamic,
                              Activation::relu,
                              activated});
  };
  expect_error<ShapeError>([&] { differentiate_behind({}); }, {"output is required"});
  expect_error<ShapeError>([&] { differentiate_behind(too_short.view()); },
                           {"output must have shape [2, 1]"});
  expect_error<ShapeError>(
      [&] {
        forward<float>(backend, {input.view(), rank_offset.view(), param.view(), output.view(),
                                 too_short.view()});
      },
      {"input_help must have shape [2, 2], or more rows"});
  CHECK(output.untouched());
}

}  // namespace rankops::test::rank_attention_tests
