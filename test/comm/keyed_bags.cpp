// pull_bags and push_bags: against known values, and against the calls that they join.
#include "support/keyed.hpp"
#include "support/ranks.hpp"

namespace rankops::test::keyed_bags_tests {
namespace {

TEST_CASE("bags of keys are pooled and stepped", "[keyed]") {
  Cpu cpu;
  KeyedTable<Sgd> table({.width = 1, .init_scale = 0});
  Pulled<> pulled;
  const std::array<int, 5> keys{7, 8, -1, 7, 9};
  const std::array<int, 3> offsets{0, 3, 5};
  const std::array<float, 5> weights{1, 2, 100, 3, 4};
  const std::array<float, 2> rows{10, 20}, grad_output{2, 4};
  std::array<float, 2> output{};
  assign_rows(cpu, table, {.keys = {keys.data(), {2}}, .rows = {rows, {2, 1}}});
  pull_bags(cpu, table, pulled, {keys, offsets, weights, {output, {2, 1}}, Pooling::mean, ~Key{0}});
  CHECK(output == std::array<float, 2>{25, 15});
  CHECK_FALSE((pulled.rows().present() || pulled.grad_rows().present()));
  push_bags(cpu, table, pulled, {offsets, weights, {grad_output, {2, 1}}, Pooling::mean}, Sgd{1});
  CHECK(contents_of(table) == Contents{{7, {3}}, {8, {18}}, {9, {-8}}});
}

TEST_CASE("refused bags make no row, take no step and write no output", "[keyed]") {
  Cpu cpu;
  KeyedTable<Sgd> table({.width = 1, .init_scale = 0});
  Pulled<> pulled;
  const std::array<int, 3> keys{7, 8, 7}, offsets{0, 1, 3}, lengths{0, 1, 2};
  std::array<float, 2> values{5, NAN};
  const View<float> two(values, {2, 1}), one(values.data(), {1, 1});
  expect_error<IndexError>([&] { pull_bags(cpu, table, pulled, {keys, lengths, {}, two}); },
                           {"pull_bags: offsets[2]"});
  expect_error<ShapeError>([&] { pull_bags(cpu, table, pulled, {keys, offsets, {}, one}); },
                           {"output", "[2, 1]"});
  CHECK((table.size() == 0 && values[0] == 5));

  const auto push = [&](const PushBagsArgs<>& args) {
    return [&, args] { push_bags(cpu, table, pulled, args, Sgd{1}); };
  };
  pull_rows(cpu, table, pulled, {keys});
  expect_error<ShapeError>(push({offsets, {}, two}), {"without bags"});
  pull_bags(cpu, table, pulled, {keys, offsets, {}, two});
  expect_error<ShapeError>([&] { push_rows(cpu, table, pulled, Sgd{1}); }, {"no grad_rows()"});
  values = {1, NAN};
  expect_error<ValueError>(push({offsets, {}, two}), {"push_bags: grad_output", "position 1"});
  values = {1, 2};
  expect_error<IndexError>(push({lengths, {}, two}), {"offsets[2]"});
  expect_error<ShapeError>(push({offsets, {}, one}), {"grad_output"});
  CHECK(table.steps() == 0);
  push({offsets, {}, two})();
  CHECK(contents_of(table) == Contents{{7, {-3}}, {8, {-2}}});
  expect_error<ShapeError>(push({offsets, {}, two}), {"pushed already"});
}

/// Takes the same steps on two tables, with bags and with rows. The ranks share `options`.
template <class T, class C>
void compare_with_rows(C& comm, Random& random, const KeyedTableOptions& options, Index count) {
  Cpu cpu({.threads = static_cast<int>(random.between(1, 2))}), single;
  KeyedTable<RowwiseAdagrad, T> table(options), other(options);
  Pulled<T> pulled, rows;
  for (int step = 0; step < 3; ++step) {
    const Integers keys = random.integers(count, 0, 3 * count);
    Integers offsets = random.integers(count / 3 + 2, 0, count);
    std::ranges::sort(offsets);
    offsets.front() = 0;
    offsets.back() = count;
    const Shape shape{offsets.count() - 1, options.width};
    const Pooling pooling = random.coin() ? Pooling::sum : Pooling::mean;
    const auto padding = random.coin() ? std::optional<Key>(1) : std::nullopt;
    const Tensor<float> any_weights({count}, random.reals(count));
    const View<const float> weights = random.coin() ? any_weights.view() : View<float>();
    const Tensor<float> gradient(shape, random.reals(size_of(shape)), output_order(random));
    const Tensor<float> output(shape, output_order(random)), expected(shape);
    const bool create = step != 1, keep_rows = random.coin();

    pull_bags(
        cpu, comm, table, pulled,
        PullBagsArgs<>{keys, offsets, weights, output.view(), pooling, padding, create, keep_rows});
    pull_rows(single, comm, other, rows, {keys, create, padding});
    embedding_bag_forward<T, float>(single, {.table = rows.rows(),
                                             .ids = rows.ids(),
                                             .offsets = offsets,
                                             .weights = weights,
                                             .output = expected.view(),
                                             .pooling = pooling,
                                             .padding_id = -1});
    expect_values(output.values(), expected.values());
    expect(
        std::ranges::equal(std::span(pulled.found().data(), detail::to_size(pulled.found().size())),
                           std::span(rows.found().data(), detail::to_size(rows.found().size()))),
        "found() agrees");
    if (keep_rows) expect_values(values_of(pulled.rows()), values_of(rows.rows()));

    push_bags(cpu, comm, table, pulled, PushBagsArgs<>{offsets, weights, gradient.view(), pooling},
              RowwiseAdagrad{0.5});
    embedding_bag_backward(single, {.ids = rows.ids(),
                                    .offsets = offsets,
                                    .weights = weights,
                                    .grad_output = gradient.view(),
                                    .grad_table = add_to(rows.grad_rows()),
                                    .pooling = pooling,
                                    .padding_id = -1});
    push_rows(single, comm, other, rows, RowwiseAdagrad{0.5});
  }
  expect(contents_of(table) == contents_of(other), "the tables have the same bits");
}

TEST_CASE("bags give the bits of a pull, two passes and a push", "[keyed][threads]") {
  on_ranks({1, 2, 3}, []<class C>(Backend& /*backend*/, C& comm) {
    for (Index seed = 0; seed < 8; ++seed) {
      Random shared(seed), own(100 * seed + comm.rank());
      const KeyedTableOptions options{.width = 1 + any_width(shared),
                                      .init_scale = 0.5,
                                      .max_rows = 40 * comm.size(),
                                      .admit_after = shared.between(1, 2),
                                      .when_full = WhenFull::evict};
      const auto compare = seed % 2 == 0 ? compare_with_rows<float, C> : compare_with_rows<Bf16, C>;
      compare(comm, own, options, own.pick<Index>({0, 5, 40, 40}));
    }
  });
}

TEST_CASE("so do bags whose gradients are too large for the cache", "[keyed][threads]") {
  on_ranks({1, 2}, [](Backend& /*backend*/, auto& comm) {
    Random random(comm.rank());
    compare_with_rows<float>(comm, random, {.width = 301, .init_scale = 0.5}, 4500);
  });
}

}  // namespace
}  // namespace rankops::test::keyed_bags_tests
