// logistic_loss, count_scores and area_under_roc, against their definitions.
#include <limits>

#include "support/edges.hpp"

namespace rankops::test::scores_tests {

template <class T>
void take_loss(Backend& backend, const LogisticLossArgs<T, Space>& args) {
  backend.run([&](auto& context) { logistic_loss(context, args); });
}

template <class T>
void count(Backend& backend, const CountScoresArgs<T, Space>& args) {
  backend.run([&](auto& context) { count_scores(context, args); });
}

/// Multiples of `step` between the bounds.
inline Values on_grid(Random& random, Index count, Index low, Index high, double step) {
  Values values = Values::zeros(count);
  for (double& value : values) value = static_cast<double>(random.between(low, high)) * step;
  return values;
}

template <class T>
void compare_loss_with_loops(Backend& backend, Random& random, const Shape& shape, Given given) {
  const Index size = size_of(shape);
  const Tensor<T> logits(shape, on_grid(random, size, -1200, 1200, 0.01), input_order(random));
  const Tensor<T> labels(shape, on_grid(random, size, 0, 4, 0.25), input_order(random));
  const Tensor<T> weights(shape, on_grid(random, size, 0, 8, 0.5), input_order(random));
  const Tensor<double> loss(random.coin() ? Shape() : Shape{1});
  const GradTarget<T> grad(random, shape);
  const double scale = random.pick({1.0, 0.3});
  take_loss<T>(backend, {logits.view(), labels.view(), given[0] ? weights.view() : View<T, Space>(),
                         given[1] ? loss.view() : View<double, Space>(), grad.grad(), scale});

  const Values x = logits.values();
  const Values y = labels.values();
  const Values w = given[0] ? weights.values() : Values(detail::to_size(size), 1);
  Values slopes = Values::zeros(size);
  double sum = 0;
  double size_of_terms = 0;
  for (Index at = 0; at < size; ++at) {
    const double chance = 1 / (1 + std::exp(-x[at]));
    const double other = 1 / (1 + std::exp(x[at]));
    const double term = -scale * w[at] * (y[at] * std::log(chance) + (1 - y[at]) * std::log(other));
    sum += term;
    size_of_terms += std::abs(term);
    slopes[at] = scale * w[at] * (chance - y[at]);
  }
  grad.expect_gradient(slopes, tolerance_of<T>());
  if (!given[1]) return;
  expect_values({loss.values()[0] - sum}, {0},
                (sizeof(T) == 8 ? 1e-14 : 5e-7) * (1 + size_of_terms));
}

TEMPLATE_TEST_CASE("logistic_loss equals a plain loop", "[scores]", float, double, Bf16) {
  Backend backend;
  for_edges({3, 37}, 2, [&](Random& random, const Shape& shape, Given given) {
    compare_loss_with_loops<TestType>(backend, random, shape, given);
  });
  for_seeds(4, [&](Random& random) {
    compare_loss_with_loops<TestType>(backend, random, Shape(), Given{3});
    compare_loss_with_loops<TestType>(backend, random, {2, 3, random.between(1400, 1500)},
                                      Given{3});
  });
}

TEST_CASE("logistic_loss's gradient equals finite differences", "[scores]") {
  Backend backend;
  Random random(1);
  const Tensor<double> logits = real_tensor(random, {9});
  const Tensor<double> weights({9}, on_grid(random, 9, 0, 20, 0.1));
  const Tensor<double> labels({9}, on_grid(random, 9, 0, 4, 0.25));
  const Tensor<double> loss(Shape{1});
  const Tensor<double> grad(Shape{9});
  LogisticLossArgs<double, Space> args{
      logits.view(), labels.view(), weights.view(), loss.view(), {}, 0.5};
  const Values differences =
      finite_differences(logits, loss, Tensor<double>({1}, {1}), [&] { take_loss(backend, args); });
  args.grad_logits = grad.view();
  take_loss(backend, args);
  CHECK_NOTHROW(expect_values(grad, differences, difference_tolerance));
}

TEMPLATE_TEST_CASE("logistic_loss is finite and accurate at extreme logits", "[scores]", float,
                   double) {
  using T = TestType;
  Backend backend;
  const Tensor<T> grad(Shape{3});
  const auto loss_of = [&](const Values& logits, const Values& labels, double scale = 1) {
    const Tensor<double> loss(Shape{1});
    take_loss<T>(backend, {Tensor<T>({3}, logits).view(),
                           Tensor<T>({3}, labels).view(),
                           {},
                           loss.view(),
                           grad.view(),
                           scale});
    return loss.values()[0];
  };
  CHECK(std::abs(loss_of({100, -100, 0}, {0, 0, 1}) - 100.693147) < 1e-6);
  CHECK_NOTHROW(expect_values(grad, {1, 0, -0.5}, 1e-30));

  constexpr double largest = std::numeric_limits<T>::max();
  const double scale = sizeof(T) == 4 ? 1 : 0.5;
  CHECK(loss_of({largest, -largest, largest}, {0, 1, 1}, scale) == 2 * scale * largest);
  CHECK(grad.values() == Values{scale, -scale, 0});

  const double tiny = std::exp(-50.0);
  CHECK(std::abs(loss_of({50, -50, INFINITY}, {1, -0.0, 1}) / tiny - 2) < 1e-6);
  CHECK(std::abs(grad.values()[0] / tiny + 1) < 1e-6);

  CHECK(std::isnan(loss_of({0, NAN, 0}, {0, 0, 0})));
  CHECK(std::isnan(grad.values()[1]));
}

TEMPLATE_TEST_CASE("count_scores equals a plain loop, and its AUC that of all pairs", "[scores]",
                   float, double, Bf16) {
  using T = TestType;
  Backend backend;
  for_seeds(12, [&](Random& random) {
    const Shape shape{random.between(0, 3), random.pick<Index>({1, 70, 400})};
    const Index size = size_of(shape);
    const Index bins = random.pick<Index>({1, 7, 64, 100});
    const Tensor<T> logits(shape, on_grid(random, size, -136, 136, 0.125), input_order(random));
    const Tensor<T> labels(shape, on_grid(random, size, 0, 1, 1), input_order(random));
    const Tensor<Index> counts({2, bins}, Values::zeros(2 * bins), output_order(random));
    count<T>(backend, {logits.view(), labels.view(), counts.view()});
    count<T>(backend, {logits.view(), labels.view(), counts.view()});

    const Values y = labels.values();
    Integers places;
    for (const double logit : logits.values()) {
      Index& bin = places.emplace_back(0);
      while (bin + 1 < bins &&
             (logit + 16) * static_cast<double>(bins) >= 32 * static_cast<double>(bin + 1))
        ++bin;
    }
    Integers expected = Integers::zeros(2 * bins);
    double pairs = 0;
    double ordered = 0;
    double outer_ties = 0;
    for (Index at = 0; at < size; ++at) {
      expected[(y[at] == 1 ? bins : 0) + places[at]] += 2;
      for (Index other = 0; y[at] == 1 && other < size; ++other) {
        if (y[other] == 1) continue;
        ++pairs;
        outer_ties += places[at] == places[other] && (places[at] == 0 || places[at] == bins - 1);
        ordered += places[at] == places[other] ? 0.5 : places[at] > places[other] ? 1 : 0;
      }
    }
    expect_values(counts, Values(expected.begin(), expected.end()));
    const auto find_area = [&] { return area_under_roc({expected.data(), {2, bins}}); };
    if (bins > 2 && outer_ties > pairs / 100) return expect_error<ValueError>(find_area, {"tie"});
    const double area = find_area();
    expect(pairs > 0 ? std::abs(area - ordered / pairs) < 1e-14 : std::isnan(area),
           "the AUC is right");
  });
}

TEST_CASE("the AUC counts a tie as half, and the outer bins take infinite logits", "[scores]") {
  Backend backend;
  const Tensor<float> labels({4}, {0, 0, 1, 1});
  const auto area_of = [&](const Values& logits) {
    const Tensor<Index> counts({2, 4096}, Values::zeros(8192));
    count<float>(backend, {Tensor<float>({4}, logits).view(), labels.view(), counts.view()});
    Integers on_the_host = Integers::zeros(8192);
    counts.read(on_the_host.data());
    return area_under_roc({on_the_host.data(), {2, 4096}});
  };
  CHECK(area_of({-9, -8, -8, -7}) == 0.875);
  CHECK(area_of({-INFINITY, -3e38, INFINITY, 16}) == 1);
  expect_error<ValueError>([&] { area_of({20, 21, 22, 23}); }, {"100% of the pairs", "16"});
  expect_error<ValueError>([&] { area_of({-20, 0, -30, 1}); }, {"25% of the pairs"});
}

TEST_CASE("area_under_roc takes any layout, and names what is wrong with its counts", "[scores]") {
  const Index counts[] = {3, 0, 1, 2, 0, -1};
  CHECK(area_under_roc(View<const Index>(counts, {2, 2}).transposed()) == 0.875);
  CHECK(std::isnan(area_under_roc({counts, {2, 1}})));
  expect_error<ShapeError>([&] { area_under_roc({counts, {3, 2}}); }, {"[2, B]", "[3, 2]"});
  expect_error<ShapeError>([&] { area_under_roc({}); }, {"counts is required"});
  expect_error<ValueError>([&] { area_under_roc({counts, {2, 3}}); }, {"-1 in row 1 and bin 2"});
}

TEMPLATE_TEST_CASE("the first bad label or logit is refused by its position", "[scores]", float,
                   double) {
  using T = TestType;
  Backend backend;
  const Tensor<T> logits({2, 150}, Values::zeros(300));
  const Tensor<T> labels({2, 150}, Values::zeros(300), Order::column_major);
  const Tensor<Index> counts({2, 1}, {5, 6});
  const Tensor<double> loss(Shape{1});
  const Tensor<T> grad(logits.shape());
  const auto of_loss = [&] {
    take_loss<T>(backend, {logits.view(), labels.view(), {}, loss.view(), grad.view()});
  };
  const auto of_counts = [&] { count<T>(backend, {logits.view(), labels.view(), counts.view()}); };
  for (const Index position : {299, 131}) {
    const std::string place = "at position " + std::to_string(position) + ',';
    for (const double label : Values{-1e-30, 1.0000002, -1, INFINITY, NAN}) {
      labels.set(position, label);
      expect_error<ValueError>(of_loss, {"logistic_loss: labels holds", place, "[0, 1]"});
      expect_error<ValueError>(of_counts, {"count_scores: labels holds", place, "0 or 1"});
    }
  }
  labels.set(70, 0.5);
  expect_error<ValueError>(of_counts, {"labels holds 0.5 at position 70,"});
  logits.set(3, NAN);
  expect_error<ValueError>(of_counts, {"logits holds nan at position 3,"});
  expect_untouched(loss);
  expect_untouched(grad);
  CHECK(counts.values() == Values{5, 6});
}

TEMPLATE_TEST_CASE("a loss's weight must be finite and not negative, and 0 hides any logit",
                   "[scores]", float, double) {
  using T = TestType;
  Backend backend;
  const Tensor<T> logits({150}, Values(150, NAN));
  const Tensor<T> labels({150}, Values::zeros(150));
  const Tensor<T> weights({150}, Values::zeros(150));
  const Tensor<double> loss(Shape{1});
  const Tensor<T> grad(logits.shape());
  const auto of_loss = [&] {
    take_loss<T>(backend, {logits.view(), labels.view(), weights.view(), loss.view(), grad.view()});
  };
  for (const Index position : {149, 3}) {
    for (const double weight : Values{-1, -1e-30, INFINITY, NAN}) {
      weights.set(position, weight);
      expect_error<ValueError>(of_loss,
                               {"weights holds", "at position " + std::to_string(position) + ','});
    }
    weights.set(position, -0.0);
  }
  expect_untouched(loss);
  logits.set(5, INFINITY);
  of_loss();
  CHECK(loss.values()[0] == 0);
  CHECK(grad.values() == Values::zeros(150));
}

TEST_CASE("logistic_loss and count_scores name a broken shape rule", "[scores]") {
  Backend backend;
  const Tensor<float> two({2}, {0, 0});
  const Tensor<float> three({3}, {0, 0, 0});
  const Tensor<double> losses(Shape{2});
  const auto refuses = [&](const LogisticLossArgs<float, Space>& args, std::string_view words) {
    expect_error<ShapeError>([&] { take_loss(backend, args); }, {words});
  };
  refuses({two.view()}, "labels is required");
  refuses({two.view(), three.view()}, "labels must have shape [2]");
  refuses({two.view(), two.view(), three.view()}, "weights must have shape [2]");
  refuses({two.view(), two.view(), {}, losses.view()}, "loss must have one element");
  refuses({two.view(), two.view(), {}, {}, three.view()}, "grad_logits must have shape [2]");
  for (const Shape& shape : {Shape{2}, Shape{3, 2}, Shape{2, 0}}) {
    const Tensor<Index> counts(shape);
    expect_error<ShapeError>(
        [&] { count<float>(backend, {two.view(), two.view(), counts.view()}); },
        {"counts must have shape [2, B]"});
  }
  CHECK(losses.untouched());
}

}  // namespace rankops::test::scores_tests
