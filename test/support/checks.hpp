// Comparisons for the operator tests. They throw, so that ranks on other threads can use them.
#pragma once

#include <catch2/catch_template_test_macros.hpp>
#include <catch2/catch_test_macros.hpp>
#include <cmath>
#include <functional>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <string_view>

#include "support/tensor.hpp"

namespace rankops::test {

inline void expect(bool holds, const std::string& what) {
  if (!holds) throw std::logic_error("expected that " + what);
}

inline void expect_values(const Values& got, const Values& expected, double tolerance = 0) {
  expect(got.size() == expected.size(), "the sizes agree");
  for (Index at = 0; at < got.count(); ++at) {
    const double allowed = std::isinf(expected[at]) ? 0 : tolerance * (1 + std::abs(expected[at]));
    if (got[at] == expected[at] || std::abs(got[at] - expected[at]) <= allowed) continue;
    expect(false, "element " + std::to_string(at) + " is " + std::to_string(expected[at]) +
                      ", but it is " + std::to_string(got[at]));
  }
}

/// The tensor holds the exact values, rounded once.
template <class T>
void expect_values(const Tensor<T>& got, Values expected, double tolerance = 0) {
  for (double& value : expected) value = to_double(from_double<T>(value));
  expect_values(got.values(), expected, tolerance);
}

/// For results that are no whole numbers: a few roundings.
template <class T>
constexpr double tolerance_of() {
  if (HalfElement<T>) return half_format<T> == HalfFormat::bf16 ? 1.0 / 128 : 1.0 / 1024;
  return sizeof(T) == 4 ? 2e-5 : 1e-12;
}

/// `call` throws an E whose message holds all the words.
template <class E>
void expect_error(const std::function<void()>& call,
                  std::initializer_list<std::string_view> words) {
  try {
    call();
  } catch (const E& error) {
    const std::string message = error.what();
    for (const std::string_view word : words) {
      expect(message.find(word) != std::string::npos,
             '"' + message + "\" says " + std::string(word));
    }
    return;
  }
  expect(false, "the call throws, saying " + std::string(*words.begin()));
}

/// After a bad index, on back ends that promise it.
inline void expect_untouched(const Storage& output) {
  expect(!Backend::refuses_before_writing || output.untouched(), "a refused call writes nothing");
}

/// A gradient that, at random, is overwritten, added to, or not asked for.
template <class T>
class GradTarget {
 public:
  GradTarget(Random& random, const Shape& shape, bool optional = true)
      : tensor_(Tensor<T>::output(random, shape)),
        before_(Values::zeros(size_of(shape))),
        absent_(optional && random.between(0, 4) == 0),
        adds_(!absent_ && random.coin()) {
    if (!adds_) return;
    before_ = random.whole(before_.count());
    tensor_.assign(before_);
  }

  Grad<T, Space> grad() const {
    if (absent_) return {};
    return adds_ ? add_to(tensor_.view()) : Grad<T, Space>(tensor_.view());
  }

  void expect_gradient(Values gradient, double tolerance = 0) const {
    if (absent_) return;
    for (Index at = 0; at < gradient.count(); ++at) gradient[at] += before_[at];
    expect_values(tensor_, gradient, tolerance);
  }

 private:
  Tensor<T> tensor_;
  Values before_;
  bool absent_;
  bool adds_;
};

/// Central differences of Σ output · grad_output with respect to `parameter`.
inline Values finite_differences(const Tensor<double>& parameter, const Tensor<double>& output,
                                 const Tensor<double>& grad_output,
                                 const std::function<void()>& forward) {
  constexpr double step = 1e-4;
  const Values start = parameter.values();
  const Values weights = grad_output.values();
  const auto loss_at = [&](Index at, double value) {
    parameter.set(at, value);
    forward();
    const Values outputs = output.values();
    double loss = 0;
    for (Index k = 0; k < outputs.count(); ++k) loss += outputs[k] * weights[k];
    return loss;
  };
  Values gradient = start;
  for (Index at = 0; at < start.count(); ++at) {
    gradient[at] = (loss_at(at, start[at] + step) - loss_at(at, start[at] - step)) / (2 * step);
    parameter.set(at, start[at]);
  }
  return gradient;
}

inline constexpr double difference_tolerance = 1e-8;

inline Tensor<double> real_tensor(Random& random, const Shape& shape) {
  return {shape, random.reals(size_of(shape))};
}

/// Runs `trial` with the seeds 0 to count − 1.
inline void for_seeds(Index count, const std::function<void(Random&)>& trial) {
  for (Index seed = 0; seed < count; ++seed) {
    CAPTURE(seed);
    Random random(seed);
    REQUIRE_NOTHROW(trial(random));
  }
}

/// Widths on both sides of every vector length, and none.
inline Index any_width(Random& random) {
  return random.coin() ? random.between(0, 20)
                       : random.pick<Index>({1, 8, 16, 31, 32, 33, 64, 70, 131});
}

}  // namespace rankops::test
