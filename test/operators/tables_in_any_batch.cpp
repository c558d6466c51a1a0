// The CPU's contract that a row's bits do not depend on its batch, for lookups, bags and unzip. It
// stands among the shared tests because those run on every instruction set.
#if !defined(RANKOPS_TEST_BACKEND)

#include "support/quantized.hpp"

namespace rankops::test::tables_in_any_batch_tests {

constexpr Index table_rows = 50;

/// Runs forward(cpu, first, output), which computes the rows from `first` on, for all rows and for
/// some. Each call has its own number of threads and its own layout of the output.
template <class T, std::invocable<Cpu&, Index, View<T>> Forward>
void compare_batches(Random& random, Index rows, Index width, const Forward& forward) {
  const auto compute = [&](Index first, Index count) {
    Cpu cpu({.threads = static_cast<int>(random.between(1, 3))});
    const auto output = Tensor<T>::output(random, {count, width});
    forward(cpu, first, output.view());
    return output.values();
  };
  const Values all = compute(0, rows);
  for (const Index count : {Index{1}, Index{1}, random.between(2, 8), random.between(2, rows)}) {
    const Index first = random.between(0, rows - count);
    const auto begin = all.begin() + first * width;
    expect_values(compute(first, count), Values(begin, begin + count * width));
  }
}

inline Indices part_of(Random& random, const Integers& all, Index first, Index count) {
  return Indices::any(random, {count}, Integers(all.begin() + first, all.begin() + first + count),
                      /*has_sign=*/true);
}

/// Few ids have no row, so that some batches have one and some have none, which take other loops.
inline Integers mostly_held_ids(Random& random, Index count) {
  Integers ids = random.integers(count, 0, table_rows - 1);
  for (Index stray = random.between(0, 3); stray > 0; --stray) {
    ids[random.between(0, count - 1)] = random.coin() ? -1 : table_rows;
  }
  return ids;
}

/// Each call also gets its own layouts of the table, the ids and the weights.
/// `pool(cpu, table, args)` takes the other arguments from `args`.
template <class U, class Stored, class Pool>
void compare_bags(Random& random, Index width, const Shape& shape, const Values& table,
                  const Pool& pool) {
  constexpr Index bags = 24;
  const Index count = random.pick<Index>({30, 300, 4000});
  const Integers ids = mostly_held_ids(random, count);
  const Values weights = random.reals(count);
  Integers bounds = random.integers(bags + 1, 0, count);
  std::ranges::sort(bounds);
  const bool weighted = random.coin();
  EmbeddingBagForwardArgs<U, Host> args{.pooling = random.coin() ? Pooling::sum : Pooling::mean};
  if (random.coin()) args.padding_id = -1;
  compare_batches<U>(random, bags, width, [&](Cpu& cpu, Index first, const View<U>& output) {
    const Index own_bags = output.shape()[0];
    const Index begin = bounds[first];
    const Index end = bounds[first + own_bags];
    Integers own_bounds;
    for (Index bag = 0; bag <= own_bags; ++bag) own_bounds.push_back(bounds[first + bag] - begin);
    const auto offsets = Indices::any(random, {own_bags + 1}, own_bounds);
    const Indices own_ids = part_of(random, ids, begin, end - begin);
    const Tensor<U> all_weights({count}, weights, output_order(random));
    args.ids = own_ids.view();
    args.offsets = offsets.view();
    if (weighted) args.weights = all_weights.view().sliced(0, begin, end);
    args.output = output;
    pool(cpu, Tensor<Stored>(shape, table, output_order(random)).view(), args);
  });
}

template <class T, class U>
void compare_float_tables(Random& random) {
  const Index width = any_width(random);
  const Shape shape{table_rows, width};
  const Values values = random.reals(size_of(shape));
  compare_bags<U, T>(random, width, shape, values, [](Cpu& cpu, const auto& table, const auto& a) {
    embedding_bag_forward<T, U>(cpu, {.table = table,
                                      .ids = a.ids,
                                      .offsets = a.offsets,
                                      .weights = a.weights,
                                      .output = a.output,
                                      .pooling = a.pooling,
                                      .bad_ids = BadIds::zero,
                                      .padding_id = a.padding_id});
  });

  const Index count = width < 10 ? 1100 : 70;
  const Integers ids = mostly_held_ids(random, count);
  compare_batches<U>(random, count, width, [&](Cpu& cpu, Index first, const View<U>& output) {
    const Tensor<T> table(shape, values, output_order(random));
    c_embedding_forward<T, U>(
        cpu, {table.view(), part_of(random, ids, first, output.shape()[0]).view(), output, 0,
              dynamic, BadIds::zero});
  });
}

TEST_CASE("a lookup and a bag have the same bits in any batch", "[embedding_bag]") {
  for_seeds(24, compare_float_tables<float, float>);
  for_seeds(10, compare_float_tables<double, double>);
  for_seeds(10, compare_float_tables<Fp16, Fp16>);
  for_seeds(10, compare_float_tables<Bf16, float>);
}

TEMPLATE_TEST_CASE("a quantised bag has the same bits in any batch", "[quantized]", float, Bf16) {
  for_seeds(24, [](Random& random) {
    const int bits = random.coin() ? 8 : 4;
    PlainQuantized rows(width_for(bits, any_width(random)), bits);
    while (rows.rows < table_rows) {
      const Values trailer = random.reals(2);
      rows.add_row(random.integers(rows.width, 0, (1 << bits) - 1), static_cast<float>(trailer[0]),
                   static_cast<float>(trailer[1]));
    }
    const auto pool = [bits](Cpu& cpu, const auto& table, const auto& a) {
      quantized_bag_forward<TestType>(cpu, {.table = table,
                                            .ids = a.ids,
                                            .offsets = a.offsets,
                                            .weights = a.weights,
                                            .output = a.output,
                                            .bits = bits,
                                            .pooling = a.pooling,
                                            .bad_ids = BadIds::zero,
                                            .padding_id = a.padding_id});
    };
    compare_bags<TestType, std::uint8_t>(random, rows.width, rows.shape(), rows.bytes, pool);
  });
}

TEST_CASE("a row of unzip has the same bits in any batch", "[unzip]") {
  for_seeds(16, [](Random& random) {
    const bool padded = random.coin();
    const Index width = 1 + any_width(random);
    const Index rows = width < 10 ? 1100 : 70;
    Integers bounds{0};
    while (bounds.count() <= rows) {
      const Index length = padded ? random.between(0, width) : random.between(0, 1) * width;
      bounds.push_back(bounds.back() + length);
    }
    const Shape shape = padded ? Shape{bounds.back()} : Shape{bounds.back() / width, width};
    const Tensor<float> input(shape, random.reals(bounds.back()), output_order(random));
    compare_batches<float>(random, rows, width, [&](Cpu& cpu, Index first, const auto& output) {
      const Index end = first + output.shape()[0];
      unzip_forward(cpu,
                    {padded ? input.view()
                            : input.view().sliced(0, bounds[first] / width, bounds[end] / width),
                     part_of(random, bounds, first, end + 1 - first).view(), output});
    });
  });
}

}  // namespace rankops::test::tables_in_any_batch_tests

#endif
