// The norm as a plain loop, from which tests take their expected values.
#pragma once

#include <cmath>
#include <functional>

#include "support/checks.hpp"

namespace rankops::test {

/// Both passes of a norm over rows as long as `weight`, by the textbook's formulas.
struct PlainNorm {
  PlainNorm(const Values& x, const Values& weight, const Values& bias, const Values& grad,
            double epsilon, bool rms)
      : output(x), grad_input(x), grad_weight(weight.size()), grad_bias(weight.size()) {
    const Index width = weight.count();
    const auto mean_of = [&](const std::function<double(Index)>& term) {
      double sum = 0;
      for (Index column = 0; column < width; ++column) sum += term(column);
      return sum / static_cast<double>(width);
    };
    for (Index first = 0; first < x.count(); first += width) {
      const double mean = rms ? 0 : mean_of([&](Index at) { return x[first + at]; });
      const double spread =
          std::sqrt(epsilon + mean_of([&](Index at) { return std::pow(x[first + at] - mean, 2); }));
      const auto normal = [&](Index at) { return (x[first + at] - mean) / spread; };
      const auto pull = [&](Index at) { return grad[first + at] * weight[at]; };
      const double on_mean = rms ? 0 : mean_of(pull);
      const double on_spread = mean_of([&](Index at) { return pull(at) * normal(at); });
      for (Index at = 0; at < width; ++at) {
        output[first + at] = normal(at) * weight[at] + bias[at];
        grad_input[first + at] = (pull(at) - on_mean - normal(at) * on_spread) / spread;
        grad_weight[at] += grad[first + at] * normal(at);
        grad_bias[at] += grad[first + at];
      }
    }
  }

  Values output;
  Values grad_input;
  Values grad_weight;
  Values grad_bias;
};

}  // namespace rankops::test
