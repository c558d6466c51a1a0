// The activations by their textbook formulas.
#pragma once

#include <cmath>
#include <numbers>

#include "rankops/ops/activation.hpp"

namespace rankops::test {

inline constexpr Activation all_activations[] = {
    Activation::none, Activation::relu, Activation::gelu, Activation::silu, Activation::sigmoid};

inline double plain_sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
inline double normal_distribution(double x) { return std::erfc(-x / std::numbers::sqrt2) / 2; }

inline double plain_activation(Activation activation, double x) {
  switch (activation) {
    case Activation::none:
      break;
    case Activation::relu:
      return x < 0 ? 0 : x;
    case Activation::gelu:
      return x * normal_distribution(x);
    case Activation::silu:
      return x * plain_sigmoid(x);
    case Activation::sigmoid:
      return plain_sigmoid(x);
  }
  return x;
}

inline double plain_derivative(Activation activation, double x) {
  switch (activation) {
    case Activation::none:
      break;
    case Activation::relu:
      return x > 0 ? 1 : 0;
    case Activation::gelu:
      return normal_distribution(x) + x * std::exp(-x * x / 2) / std::sqrt(2 * std::numbers::pi);
    case Activation::silu:
      return plain_sigmoid(x) * (1 + x * plain_sigmoid(-x));
    case Activation::sigmoid:
      return plain_sigmoid(x) * plain_sigmoid(-x);
  }
  return 1;
}

}  // namespace rankops::test
