// The CPU's contract that a row's bits do not depend on its batch, for the matrix products. It
// stands among the shared tests because those run on every instruction set.
#if !defined(RANKOPS_TEST_BACKEND)

#include "support/checks.hpp"

namespace rankops::test::products_in_any_batch_tests {

/// Sums of these round at every step, so that another order gives other bits.
template <class T>
Tensor<T> reals(Random& random, const Shape& shape) {
  return {shape, random.reals(size_of(shape)), output_order(random)};
}

/// Half of them are stored as PyTorch stores those of a layer.
template <class T>
Tensor<T> weights(Random& random, const Shape& shape) {
  return {shape, random.reals(size_of(shape)),
          random.coin() ? Order::turned : output_order(random)};
}

/// Widths on both sides of each choice of a kernel.
inline Index any_extent(Random& random) {
  return random.between(1, random.pick<Index>({2, 12, 40, 150, 300}));
}

/// Rows [first, first + count) of each of `slots` matrices.
inline Values rows_of(const Values& all, Index slots, Index rows, Index first, Index count) {
  const Index width = all.count() / (slots * rows);
  Values some;
  for (Index slot = 0; slot < slots; ++slot) {
    const auto begin = all.begin() + (slot * rows + first) * width;
    some.insert(some.end(), begin, begin + count * width);
  }
  return some;
}

template <class T>
void compare_fc_batches(Random& random, Index slots, Index inputs, Index outputs) {
  CAPTURE(slots, inputs, outputs);
  const Index rows = random.between(17, 110);
  const auto input = reals<T>(random, {slots, rows, inputs});
  const auto weight = weights<T>(random, {slots, inputs, outputs});
  const auto bias = reals<T>(random, {slots, outputs});
  const auto multiply = [&](Index first, Index count) {
    Cpu cpu({.threads = static_cast<int>(random.between(1, 3))});
    const auto output = Tensor<T>::output(random, {slots, count, outputs});
    batch_fc_forward<T>(cpu, {input.view().sliced(1, first, first + count), weight.view(),
                              bias.view(), output.view()});
    return output.values();
  };
  const Values all = multiply(0, rows);
  for (const Index count : {Index{1}, random.between(2, 8), random.between(9, rows)}) {
    const Index first = random.between(0, rows - count);
    expect_values(multiply(first, count), rows_of(all, slots, rows, first, count));
  }
}

TEMPLATE_TEST_CASE("a row of batch_fc has the same bits in any batch", "[batch_fc]", float, double,
                   Bf16) {
  for_seeds(24, [](Random& random) {
    const Index slots = random.between(1, 3);
    const Index inputs = any_extent(random);
    compare_fc_batches<TestType>(random, slots, inputs, any_extent(random));
  });
  for_seeds(2, [](Random& random) {
    compare_fc_batches<TestType>(random, 1, 256, 128);
    compare_fc_batches<TestType>(random, 1, 1100, 101);
    compare_fc_batches<TestType>(random, 1, 130, 513);
  });
}

TEMPLATE_TEST_CASE("threads that share the terms of a few rows give the bits of one", "[batch_fc]",
                   float, Bf16) {
  using T = TestType;
  Random random(1);
  const Tensor<T> input({2, 3, 1030}, random.reals(Index{2} * 3 * 1030));
  const Tensor<T> weight({2, 1030, 170}, random.reals(Index{2} * 1030 * 170));
  const auto bias = reals<T>(random, {2, 170});
  const auto on = [&](int threads, Activation activation) {
    Cpu cpu({.threads = threads});
    const auto output = Tensor<T>::output(random, {2, 3, 170});
    batch_fc_forward<T>(cpu, {input.view(), weight.view(), bias.view(), output.view(), activation});
    return output.values();
  };
  CHECK(on(4, Activation::none) == on(1, Activation::none));
  CHECK(on(4, Activation::relu) == on(1, Activation::relu));
}

TEMPLATE_TEST_CASE("batch_fc's gradients have the same bits however threads share the slots",
                   "[batch_fc]", float, Bf16) {
  using T = TestType;
  Random random(2);
  for (const Shape& size :
       {Shape{1, 300, 70, 40}, Shape{1, 640, 118, 1}, Shape{2, 90, 33, 65}, Shape{41, 9, 20, 33}}) {
    CAPTURE(size);
    const auto input = reals<T>(random, {size[0], size[1], size[2]});
    const auto weight = weights<T>(random, {size[0], size[2], size[3]});
    const auto grad_output = reals<T>(random, {size[0], size[1], size[3]});
    const auto output = reals<T>(random, grad_output.shape());
    const auto on = [&](int threads) {
      Cpu cpu({.threads = threads});
      const Tensor<T> grad_input(input.shape());
      const Tensor<T> grad_weight(weight.shape());
      const Tensor<T> grad_bias({size[0], size[3]});
      batch_fc_backward<T>(cpu,
                           {input.view(), weight.view(), grad_output.view(), grad_input.view(),
                            grad_weight.view(), grad_bias.view(), Activation::relu, output.view()});
      return std::vector{grad_input.values(), grad_weight.values(), grad_bias.values()};
    };
    CHECK(on(3) == on(1));
  }
}

/// Floats that 16 bits hold exactly give the same bits from weights of either width.
TEMPLATE_TEST_CASE("batch_fc takes 16-bit weights with floats", "[batch_fc]", Fp16, Bf16) {
  const auto compare = [](Random& random, const Shape& size) {
    CAPTURE(size);
    const Shape links{size[0], size[2], size[3]};
    const Order order = random.between(0, 2) == 0 ? Order::turned : output_order(random);
    const Tensor<TestType> narrow(links, random.reals(size_of(links)), order);
    const Tensor<float> wide(links, narrow.values(), order);
    const auto input = reals<float>(random, {size[0], size[1], size[2]});
    const auto bias = reals<float>(random, {size[0], size[3]});
    const auto output = Tensor<float>::output(random, {size[0], size[1], size[3]});
    const Tensor<float> expected(output.shape());
    const Activation activation = random.coin() ? Activation::relu : Activation::none;
    Cpu cpu({.threads = static_cast<int>(random.between(1, 3))});
    batch_fc_forward<TestType, float>(
        cpu, {input.view(), narrow.view(), bias.view(), output.view(), activation});
    batch_fc_forward(cpu, {input.view(), wide.view(), bias.view(), expected.view(), activation});
    expect_values(output, expected.values());
  };
  for_seeds(30, [&](Random& random) {
    compare(random,
            {random.between(1, 4), random.between(1, 30), any_extent(random), any_extent(random)});
  });
  for_seeds(3, [&](Random& random) { compare(random, {1, random.between(1, 70), 600, 301}); });
}

/// Pages of `max_rank` rows. Each row has any position, and any peers on its page, twice too.
inline Integers paged_offsets(Random& random, Index pages, Index max_rank) {
  Integers offsets;
  for (Index row = 0; row < pages * max_rank; ++row) {
    offsets.push_back(random.between(1, max_rank));
    for (Index peer = 0; peer < max_rank; ++peer) {
      offsets.push_back(random.between(0, max_rank));
      offsets.push_back(row / max_rank * max_rank + random.between(0, max_rank - 1));
    }
  }
  return offsets;
}

template <class T>
void compare_attention_batches(Random& random, Index inputs, Index outputs) {
  CAPTURE(inputs, outputs);
  const Index max_rank = random.between(1, 3);
  const Index pages = random.between(20, 60);
  const Index rows = pages * max_rank;
  const Index columns = 2 * max_rank + 1;
  const Integers offsets = paged_offsets(random, pages, max_rank);
  const auto input = reals<T>(random, {rows, inputs});
  const auto param = weights<T>(random, {max_rank * max_rank * inputs, outputs});
  const auto attend = [&](Index first, Index count) {
    Integers own(offsets.begin() + first * columns, offsets.begin() + (first + count) * columns);
    for (Index at = 0; at < own.count(); ++at) {
      if (at % columns > 0 && at % columns % 2 == 0) own[at] -= first;
    }
    Cpu cpu({.threads = static_cast<int>(random.between(1, 3))});
    const auto output = Tensor<T>::output(random, {count, outputs});
    rank_attention_forward<T>(
        cpu, {input.view().sliced(0, first, first + count), Indices({count, columns}, own).view(),
              param.view(), output.view()});
    return output.values();
  };
  const Values all = attend(0, rows);
  for (const Index count : {max_rank, random.between(2, pages) * max_rank}) {
    const Index first = random.between(0, pages - count / max_rank) * max_rank;
    expect_values(attend(first, count), rows_of(all, 1, rows, first, count));
  }
}

TEMPLATE_TEST_CASE("a page of rank_attention has the same bits in any batch", "[rank_attention]",
                   float, double, Bf16) {
  for_seeds(12, [](Random& random) {
    const Index inputs = any_extent(random);
    compare_attention_batches<TestType>(random, inputs, random.between(1, 70));
  });
  for_seeds(2, [](Random& random) { compare_attention_batches<TestType>(random, 270, 170); });
}

TEST_CASE("rank_attention takes 16-bit weights with floats", "[rank_attention]") {
  for_seeds(12, [](Random& random) {
    const Index rows = 2 * random.between(1, 40);
    const Shape links{4 * any_extent(random), any_extent(random)};
    const Order order = random.coin() ? Order::turned : Order::row_major;
    const Tensor<Fp16> narrow(links, random.reals(size_of(links)), order);
    const Tensor<float> wide(links, narrow.values(), order);
    const Indices rank_offset({rows, 5}, paged_offsets(random, rows / 2, 2));
    const auto input = reals<float>(random, {rows, links[0] / 4});
    const auto output = Tensor<float>::output(random, {rows, links[1]});
    const Tensor<float> expected(output.shape());
    Cpu cpu;
    rank_attention_forward<Fp16, float>(
        cpu, {input.view(), rank_offset.view(), narrow.view(), output.view()});
    rank_attention_forward(cpu, {input.view(), rank_offset.view(), wide.view(), expected.view()});
    expect_values(output, expected.values());
  });
}

}  // namespace rankops::test::products_in_any_batch_tests

#endif
