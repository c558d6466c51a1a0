#include "support/edges.hpp"

namespace rankops::test::build_rank_offset_tests {

Values built(const Indices& page, const Indices& position, Index columns,
             Order order = Order::row_major) {
  const Tensor<std::int32_t> rank_offset(
      {page.size(), columns}, Values(static_cast<std::size_t>(page.size() * columns), 99), order);
  Backend().run([&](auto& context) {
    build_rank_offset(context, {page.view(), position.view(), rank_offset.view()});
  });
  return rank_offset.values();
}

TEST_CASE("build_rank_offset lists each page's items by position", "[rank_attention]") {
  CHECK(built(Indices(Integers{7, 7, 7, 8}), Indices(Integers{2, 1, 3, 1}), 5) ==
        Values{2, 1, 1, 2, 0, 1, 1, 1, 2, 0, -1, -1, -1, -1, -1, 1, 1, 3, -1, -1});
}

TEST_CASE("build_rank_offset tells hashed pages apart", "[rank_attention]") {
  CHECK(built({{2}, {-1, -2}, Indices::Type::uint64}, Indices(Integers{1, 1}), 3) ==
        Values{1, 1, 0, 1, 1, 1});
}

void compare_with_loop(Random& random, Index items, Index max_rank, bool spare_column) {
  const Index columns = 2 * max_rank + (spare_column ? 2 : 1);
  const Integers positions = random.integers(items, -1, max_rank + 1);
  Integers pages;
  for (Index item = 0, page = 0; item < items; ++item) {
    pages.push_back(page += random.between(0, 4) / 4);
  }
  Values expected(static_cast<std::size_t>(items * columns), -1);
  const auto takes_part = [&](Index item) {
    return positions[item] >= 1 && positions[item] <= max_rank;
  };
  for (Index item = 0; item < items; ++item) {
    for (Index peer = 0; takes_part(item) && peer < items; ++peer) {
      if (pages[peer] != pages[item] || !takes_part(peer)) continue;
      expected[item * columns] = static_cast<double>(positions[item]);
      expected[item * columns + 2 * positions[peer] - 1] = static_cast<double>(positions[peer]);
      expected[item * columns + 2 * positions[peer]] = static_cast<double>(peer);
    }
  }
  expect_values(built(Indices::any(random, {items}, pages),
                      Indices::any(random, {items}, positions), columns, output_order(random)),
                expected);
}

TEST_CASE("build_rank_offset equals a plain loop", "[rank_attention]") {
  for_seeds(60, [](Random& random) {
    const Index items = random.between(0, 40);
    const Index max_rank = random.between(0, 5);
    compare_with_loop(random, items, max_rank, random.coin());
  });
  for_edges({6, 3}, 1, [](Random& random, const Shape& size, Given given) {
    compare_with_loop(random, size[0], size[1], given[0]);
  });
}

}  // namespace rankops::test::build_rank_offset_tests
