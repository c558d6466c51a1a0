// keyed_bag_forward, against a plain loop over the trainer's rows.
#pragma once

#include "feed/cases.hpp"
#include "support/allocations.hpp"

namespace rankops::test {

/// Keys from −20 to 19, whose rows are whole numbers that run from 0 to 15 or 255, times ±1.
/// Quantising keeps them, and their sums are exact.
struct ServedBags {
  ServedBags(Random& random, Index its_width, int bits) : width(its_width) {
    const Folder folder;
    KeyedTable<Adagrad> table({.width = width});
    Publisher publisher(folder.path, {.bits = bits});
    publisher.add("items", table);
    Subscriber subscriber(folder.path);
    for (int version = 0; version < 3; ++version) {
      for (const Index key : random.integers(20, -20, 19)) {
        const Index top = bits == 4 ? 15 : 255;
        Integers codes = random.integers(width, 0, top);
        codes.front() = 0;
        codes.back() = top;
        const std::vector<float>& row = rows[key] = {codes.begin(), codes.end()};
        assign_rows(cpu, table, {{&key, {1}}, {row, {1, width}}});
      }
      publisher.publish(cpu);
      subscriber.refresh(cpu);
    }
    served = subscriber.snapshot().table("items");
  }

  Values plain(const Integers& keys, const Integers& offsets, const Values& weights, bool mean,
               std::optional<Index> padding) const {
    Values sums = Values::zeros((offsets.count() - 1) * width);
    for (Index bag = 0; bag + 1 < offsets.count(); ++bag) {
      double length = 0;
      for (Index at = offsets[bag]; at < offsets[bag + 1]; ++at) {
        if (keys[at] == padding) continue;
        ++length;
        for (Index column = 0; rows.contains(keys[at]) && column < width; ++column) {
          sums[bag * width + column] += weights[at] * rows.at(keys[at])[detail::to_size(column)];
        }
      }
      for (Index column = 0; mean && length > 0 && column < width; ++column)
        sums[bag * width + column] /= length;
    }
    return sums;
  }

  Index width;
  Cpu cpu;
  std::map<Index, std::vector<float>> rows;
  ServedTable served;
};

TEST_CASE("keyed bags are the sums of their keys' rows, in any layout", "[feed]") {
  for_seeds(36, [](Random& random) {
    const int bits = random.pick({8, 4, 32});
    const Index least = 1 + any_width(random);
    ServedBags table(random, bits == 4 ? least + least % 2 : least, bits);
    const bool bagged = random.between(0, 3) > 0;
    const bool weighted = random.coin();
    const bool mean = random.coin();
    Integers offsets{0};
    for (Index bags = random.pick<Index>({0, 3, 40, table.width < 9 ? 1100 : 9}); bags > 0;
         --bags) {
      const bool is_long = offsets.count() == 2 && table.width < 40 && random.coin();
      offsets.push_back(offsets.back() + (!bagged ? 1 : is_long ? 2100 : random.between(0, 4)));
    }
    const Index count = offsets.back();
    const Integers keys = random.integers(count, -24, 22);
    const Values weights = weighted ? random.whole(count) : Values(detail::to_size(count), 1);
    std::optional<Index> padding;
    if (random.coin()) padding = random.between(-24, 22);

    const Keys wide(keys.begin(), keys.end());
    const Tensor<int> narrow({count}, Values(keys.begin(), keys.end()), output_order(random));
    const Tensor<float> factors({count}, weights, output_order(random));
    const Tensor<float> output = Tensor<float>::output(random, {offsets.count() - 1, table.width});
    const Index unknown =
        keyed_bag_forward(table.cpu, {.table = table.served,
                                      .keys = random.coin() ? view_of_keys(wide) : narrow.view(),
                                      .offsets = bagged ? IndexView<>(offsets) : IndexView<>(),
                                      .weights = weighted ? factors.view() : View<float>(),
                                      .output = output.view(),
                                      .pooling = mean ? Pooling::mean : Pooling::sum,
                                      .padding_key = padding});
    expect_values(output, table.plain(keys, offsets, weights, mean, padding), mean ? 1e-6 : 0);
    const auto has_no_row = [&](Index key) { return key != padding && !table.rows.contains(key); };
    expect(unknown == std::ranges::count_if(keys, has_no_row), "it counts the keys without a row");
  });
}

TEST_CASE("without offsets, keys of any shape give rows in that shape", "[feed]") {
  SmallFeed feed;
  feed.assign(1, 3);
  const ServedTable table = feed.served().table("items");
  const std::array<Index, 6> keys{1, 2, 100, 3, 1, 101};
  const std::array<float, 6> weights{1, 2, 3, 4, 5, 6};
  std::vector<float> output(12);
  KeyedBagForwardArgs args{.table = table,
                           .keys = View(keys, {3, 2}).transposed(),
                           .weights = {weights, {2, 3}},
                           .output = {output, {2, 3, 2}}};
  CHECK(keyed_bag_forward(feed.cpu, args) == 2);
  CHECK(output == std::vector<float>{3, 3, 2, 2, 9, 9, 0, 0, 0, 0, 6, 6});
  args.output = {output, {3, 2, 2}};
  expect_error<ShapeError>([&] { keyed_bag_forward(feed.cpu, args); }, {"output", "[2, 3, 2]"});
  CHECK(keyed_bag_forward(
            feed.cpu, {.table = table, .keys = {&keys[2], {}}, .output = {output.data(), {2}}}) ==
        0);
  CHECK(output[0] == 1);
}

TEST_CASE("a snapshot and its bags allocate nothing, from the first call on", "[feed]") {
  SmallFeed feed(8);
  feed.served();
  const Keys keys = keys_from(0, 5000);
  const Keys offsets{0, 120, 5000};
  std::vector<float> output(2 * keys.size());
  Cpu fresh;
  const long before = allocated_bytes();
  const Snapshot now = feed.subscriber.snapshot();
  keyed_bag_forward(fresh,
                    {.table = now.table("items"), .keys = keys, .output = {output, {5000, 2}}});
  keyed_bag_forward(fresh, {.table = now.table("items"),
                            .keys = keys,
                            .offsets = offsets,
                            .output = {output.data(), {2, 2}}});
  const double bias = *now.tensor<double>("bias").data();
  CHECK(allocated_bytes() == before);
  CHECK((output[0] == 20 && output[2] == 30 && output[200] == 1 && bias == 1));
}

TEST_CASE("keyed bags refuse bad shapes, offsets and padding", "[feed]") {
  SmallFeed feed;
  float output[4] = {9, 9, 9, 9};
  const std::array<std::uint32_t, 3> keys{100, 101, 102};
  const std::array<Index, 3> offsets{0, 1, 3};
  const std::array<Index, 3> short_offsets{0, 1, 2};
  const auto with = [&, table = feed.served().table("items")](
                        const std::function<void(KeyedBagForwardArgs&)>& change) {
    KeyedBagForwardArgs args{table, keys, offsets, {}, {+output, {2, 2}}};
    change(args);
    return [&feed, args] { keyed_bag_forward(feed.cpu, args); };
  };
  using Args = KeyedBagForwardArgs;
  expect_error<ShapeError>(with([](Args& args) { args.table = {}; }), {"table is required"});
  expect_error<ShapeError>(with([](Args& args) { args.offsets = {}; }), {"for each key"});
  expect_error<ShapeError>(with([&](Args& args) { args.output = {+output, {2, 1}}; }), {"width D"});
  expect_error<ShapeError>(with([&](Args& args) { args.keys = {keys, {1, 3}}; }), {"one axis"});
  expect_error<ShapeError>(with([&](Args& args) { args.weights = {+output, {3}}; }), {"overlap"});
  expect_error<ShapeError>(with([](Args& args) { args.padding_key = -1; }), {"padding_key"});
  expect_error<IndexError>(with([&](Args& args) { args.offsets = short_offsets; }), {"offsets[2]"});
  CHECK(std::ranges::count(output, 9) == 4);
}

}  // namespace rankops::test
