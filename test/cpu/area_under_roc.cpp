// The exact and the grouped AUC, against a count of all pairs.
#include "support/checks.hpp"

namespace rankops::test::area_under_roc_tests {

inline double area_by_pairs(const Values& scores, const Values& labels, const Integers& offsets) {
  double sum = 0;
  double sizes = 0;
  for (Index group = 0; group + 1 < offsets.count(); ++group) {
    double pairs = 0;
    double wins = 0;
    for (Index one = offsets[group]; one < offsets[group + 1]; ++one) {
      for (Index zero = offsets[group]; zero < offsets[group + 1]; ++zero) {
        if (labels[one] != 1 || labels[zero] != 0) continue;
        ++pairs;
        wins += scores[one] == scores[zero] ? 0.5 : scores[one] > scores[zero] ? 1 : 0;
      }
    }
    if (pairs == 0) continue;
    const auto size = static_cast<double>(offsets[group + 1] - offsets[group]);
    sum += size * wins / pairs;
    sizes += size;
  }
  return sum / sizes;
}

TEMPLATE_TEST_CASE("the exact AUC equals that of all pairs", "[scores]", float, double, Bf16) {
  using T = TestType;
  Cpu cpu;
  for_seeds(60, [&](Random& random) {
    const Shape shape{random.between(0, 3), random.pick<Index>({1, 9, 100})};
    const Index size = size_of(shape);
    const Integers classes = random.integers(size, 0, 1);
    const Tensor<T> scores(shape, random.coin() ? random.whole(size) : random.reals(size),
                           input_order(random));
    const Tensor<T> labels(shape, Values(classes.begin(), classes.end()), input_order(random));
    const bool grouped = random.coin();
    Integers starts = random.integers(grouped ? random.between(0, 12) : 0, 0, size);
    starts.insert(starts.end(), {0, size});
    std::ranges::sort(starts);
    const Indices offsets = Indices::any(random, {starts.count()}, starts);
    const double area = area_under_roc<T>(
        cpu, {scores.view(), labels.view(), grouped ? offsets.view() : IndexView<Host>()});
    const double expected = area_by_pairs(scores.values(), labels.values(), starts);
    expect(std::isnan(expected) ? std::isnan(area) : std::abs(area - expected) < 1e-14,
           "the AUC is right");
  });
}

TEST_CASE("the exact AUC weighs groups by their sizes, and names what it refuses", "[scores]") {
  Cpu cpu;
  std::vector<float> scores{1, 2, 3, 1, 2, 5};
  std::vector<float> labels{0, 1, 0, 0, 1, 1};
  const auto area_of = [&](const Integers& offsets) {
    return area_under_roc(cpu, {.scores = scores, .labels = labels, .offsets = offsets});
  };
  CHECK(std::abs(area_of({0, 3, 5, 6}) - 0.7) < 1e-15);
  CHECK(std::isnan(area_of({0, 1, 2, 4, 6})));
  expect_error<IndexError>([&] { area_of({1, 6}); }, {"offsets[0] is 1", "scores"});
  expect_error<IndexError>([&] { area_of({0, 4, 3, 6}); }, {"offsets[2] is 3"});
  expect_error<IndexError>([&] { area_of({0, 7, 6}); }, {"offsets[1] is 7"});
  expect_error<IndexError>([&] { area_of({0, 5}); }, {"offsets[1] is 5"});
  expect_error<ShapeError>([&] { area_of({}); }, {"[G + 1]"});
  scores = {-INFINITY, INFINITY, -0.0F, 1e30F, 0, 2e30F};
  CHECK(std::abs(area_of({0, 6}) - 7.5 / 9) < 1e-15);
  scores[4] = NAN;
  expect_error<ValueError>([&] { area_of({0, 6}); }, {"scores holds nan at position 4"});
  labels[2] = 0.5;
  expect_error<ValueError>([&] { area_of({0, 6}); }, {"labels holds 0.5 at position 2"});
  labels.pop_back();
  expect_error<ShapeError>([&] { area_of({0, 6}); }, {"labels must have shape [6]"});
}

}  // namespace rankops::test::area_under_roc_tests
