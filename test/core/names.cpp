// Our private names stay out of the user's unqualified calls.
#include <catch2/catch_test_macros.hpp>

#include "rankops/rankops.hpp"

namespace rankops::detail {

/// Stands for every function in `detail`.
void private_function(const auto& /*argument*/);

}  // namespace rankops::detail

namespace user {
namespace {

template <class T>
concept ReachesDetail = requires(T& value) { private_function(value); };

template <class... Types>
constexpr bool none_reaches_detail = (!ReachesDetail<Types> && ...);

using namespace rankops;

static_assert(!none_reaches_detail<detail::Layout>);
static_assert(
    none_reaches_detail<Shape, Shard, View<float>, IndexView<>, Grad<float>, BFloat16, Cpu,
                        CpuOptions, ThreadComm, Transfer, ShapeError, BadIds, Pooling,
                        BatchFcForwardArgs<>, BatchFcGradShapes, RankAttentionShapes>);

int row_count(const auto& /*anything*/) { return -1; }
int matches(const auto& /*a*/, const auto& /*b*/) { return -2; }

TEST_CASE("the user's own templates are called with a Shape") {
  const Shape shape{2, 3};
  CHECK(row_count(shape) == -1);
  CHECK(matches(shape, shape) == -2);
}

}  // namespace
}  // namespace user
