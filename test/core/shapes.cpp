#include <array>
#include <sstream>

#include "support/checks.hpp"

namespace rankops::test::shapes_tests {
namespace {

static_assert(Shape{2, 3U, std::size_t{4}} == Shape(std::array{2, 3, 4}));
static_assert(Shape{2, dynamic} != Shape{2, 3} && Shape{1} != Shape{1, 1} && Shape{}.ndim() == 0);
static_assert(shard_of(5, 2, 0) == Shard{0, 3} && shard_of(5, 2, 1) == Shard{3, 2});
static_assert(shard_of(2, 4, 3) == Shard{2, 0});

static_assert(batch_fc_shape({8, 64, 16}, {8, 16, 4}, {8, 4}) == Shape{8, 64, 4});
static_assert(batch_fc_shape({dynamic, dynamic, 16}, {dynamic, 16, dynamic}, {8, 4}) ==
              Shape{8, dynamic, 4});
static_assert(batch_fc_grad_shape({8, dynamic, dynamic}, {8, 16, 4}, {8, 64, 4}) ==
              BatchFcGradShapes{{8, 64, 16}, {8, 16, 4}, {8, 4}});
static_assert(rank_attention_shape({5, 4}, {5, 8}, {36, 2}, 3, 7) ==
              RankAttentionShapes{{5, 2}, {7, 12}, {7, 1}});
static_assert(rank_attention_shape({dynamic, 4}, {dynamic, dynamic}, {36, 2}, 3).input_help ==
              Shape{dynamic, 12});
static_assert(rank_attention_grad_shape({5, 4}, {5, 7}, {36, 2}, {5, 2}) ==
              RankAttentionGradShapes{{5, 4}, {36, 2}});
static_assert(unzip_shape({3, 4}, {11}) == Shape{10, 4} && unzip_shape({3}, {4}, 2) == Shape{3, 2});
static_assert(unzip_shape({3}, {dynamic}) == Shape{dynamic, dynamic});
static_assert(unzip_grad_shape({3}, {4}, {3, 2}) == Shape{3});
static_assert(c_embedding_shape({9, 4}, {0, 3}) == Shape{0, 3, 4} &&
              c_embedding_shape({9, 4}, {}) == Shape{4});
static_assert(c_embedding_grad_shape({9, dynamic}, {2}, {2, 4}) == Shape{9, 4});
static_assert(embedding_bag_shape({9, 4}, {7}, {4}) == Shape{3, 4});
static_assert(embedding_bag_grad_shape({9, 4}, {7}, {7}, {2, 3, 4}) ==
              EmbeddingBagGradShapes{{9, 4}, {7}});
static_assert(c_concat_shape({1, 0, 2}, 4) == Shape{1, 0, 8} &&
              c_concat_shape({dynamic}, 4) == Shape{dynamic});
static_assert(c_concat_grad_shape({dynamic, 2}, 3, {5, 6}) == Shape{5, 2});
static_assert(c_split_shape({2, 5}, 2, 1) == Shape{2, 2} &&
              c_split_grad_shape({2, 5}, 2, 0, {2, 3}) == Shape{2, 5});

TEST_CASE("a shape prints its extents", "[core]") {
  std::ostringstream text;
  text << Shape{2, dynamic} << Shape{};
  CHECK(text.str() == "[2, -1][]");
}

TEST_CASE("broken rules are ShapeErrors at run time", "[core]") {
  constexpr Index huge = Index{1} << 40;
  const auto refuses = [](const std::function<void()>& call, std::string_view words) {
    CHECK_NOTHROW(expect_error<ShapeError>(call, {words}));
  };
  refuses([] { static_cast<void>(Shape{2, -2}); }, "at least 0, or dynamic (got shape [2, -2])");
  refuses([] { static_cast<void>(Shape(std::array<int, 10>{})); }, "at most 9 axes");
  refuses([] { shard_of(4, 2, 2); }, "rank must lie in [0, nranks) (got rank 2, nranks 2)");
  refuses([] { c_concat_shape({huge}, huge); }, "must fit in 63 bits");
  refuses([] { rank_attention_shape({1, 1}, {1, huge}, {1, 1}); }, "must fit in 63 bits");
  refuses([] { c_embedding_shape({1, 1}, {1, 1, 1, 1, 1, 1, 1, 1, 1}); }, "at most 8 axes");
  refuses([] { Cpu({.threads = -1}); }, "threads must be at least 0");
}

}  // namespace
}  // namespace rankops::test::shapes_tests
