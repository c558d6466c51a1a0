#include <set>

#include "support/checks.hpp"

namespace rankops::test::view_tests {
namespace {

static_assert(std::is_convertible_v<View<float>, View<const float>>);
static_assert(!std::is_convertible_v<View<const float>, View<float>>);
static_assert(!std::is_convertible_v<View<float>, View<double>>);
static_assert(!std::is_convertible_v<View<float>, DeviceView<float>>);
static_assert(std::is_convertible_v<View<const unsigned long long>, IndexView<>>);
static_assert(!std::is_convertible_v<View<float>, IndexView<>> &&
              !std::is_convertible_v<View<short>, IndexView<>>);

Integers offsets_of(const View<const char>& view, const char* base) {
  Integers offsets{view.data() - base};
  for (int axis = 0; axis < view.ndim(); ++axis) {
    Integers deeper;
    for (const Index offset : offsets) {
      for (Index at = 0; at < view.shape()[axis]; ++at) {
        deeper.push_back(offset + at * view.stride(axis));
      }
    }
    offsets = deeper;
  }
  return offsets;
}

TEST_CASE("an absent view differs from an empty one", "[core]") {
  CHECK_FALSE(View<float>().present());
  CHECK(View<float>(nullptr, {0, 3}).present());
}

TEST_CASE("views slice, transpose and reshape without copying", "[core]") {
  const char memory[12] = {};
  const View<const char> view(memory, {3, 4});
  CHECK(offsets_of(view.sliced(1, 1, 4, 2), memory) == Integers{1, 3, 5, 7, 9, 11});
  CHECK(offsets_of(view.sliced(0, 2, -1, -2).sliced(1, 0, 1), memory) == Integers{8, 0});
  CHECK(offsets_of(view.sliced(1, 0, 2).transposed(), memory) == Integers{0, 4, 8, 1, 5, 9});
  CHECK(offsets_of(view.sliced(0, 0, 3, 2).reshaped({2, 2, 2}).transposed(0, 1), memory) ==
        Integers{0, 1, 8, 9, 2, 3, 10, 11});
  CHECK(view.sliced(0, 3, 3).size() == 0);
  expect_error<ShapeError>([&] { view.transposed().reshaped({12}); }, {"without a copy"});
  expect_error<ShapeError>([&] { view.reshaped({5}); }, {"number of elements"});
  expect_error<ShapeError>([&] { view.sliced(1, 0, 5); }, {"within the axis", "stop 5"});
  expect_error<ShapeError>([&] { view.sliced(2, 0, 1); }, {"axis 2"});
  expect_error<ShapeError>([&] { View<const char>(memory, {2, dynamic}); }, {"must be known"});
  expect_error<ShapeError>([&] { View<const char>(memory, {2, 2}, {1}); },
                           {"one stride for each axis"});
  expect_error<ShapeError>([&] { View<const char>(memory, {5}, {Index{1} << 62}); }, {"63 bits"});
}

TEST_CASE("repeats and reshapes agree with a list of all offsets", "[core]") {
  const char memory[1] = {};
  for_seeds(1500, [&](Random& random) {
    const Integers extents = random.integers(random.between(1, 4), 1, 4);
    const View<const char> view(memory, extents, random.integers(extents.count(), -7, 7));
    const Integers offsets = offsets_of(view, memory);
    const bool repeats = std::set(offsets.begin(), offsets.end()).size() < offsets.size();
    expect(detail::repeats_elements(detail::layout_of(view)) == repeats,
           "repeats are found exactly");

    Integers flat(offsets.size());
    for (Index at = 0; at < flat.count(); ++at) flat[at] = flat.count() > 1 ? at * offsets[1] : 0;
    if (flat == offsets) {
      expect(offsets_of(view.reshaped({view.size()}), memory) == offsets, "even steps flatten");
    } else {
      expect_error<ShapeError>([&] { view.reshaped({view.size()}); }, {"without a copy"});
    }
  });
}

}  // namespace
}  // namespace rankops::test::view_tests
