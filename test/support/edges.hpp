// For walking every corner of an operator: each extent at 0, at 1 and beyond, with every choice of
// its optional tensors.
#pragma once

#include <functional>
#include <vector>

#include "support/checks.hpp"

namespace rankops::test {

/// One extent for each of `beyond`, in every combination of 0, 1 and that value.
inline std::vector<Shape> edge_extents(const Shape& beyond) {
  std::vector<Shape> all(1);
  for (const Index large : beyond) {
    std::vector<Shape> longer;
    for (const Shape& start : all) {
      for (const Index extent : {Index{0}, Index{1}, large}) {
        longer.push_back(start);
        longer.back().push_back(extent);
      }
    }
    all = longer;
  }
  return all;
}

/// Which of a call's optional tensors are given.
struct Given {
  Index bits = 0;

  bool operator[](int tensor) const { return (bits >> tensor) % 2 == 1; }
};

/// Runs `trial` on all `edge_extents(beyond)`, with each choice of so many optional tensors. Each
/// run has a seed of its own.
inline void for_edges(const Shape& beyond, int optional_tensors,
                      const std::function<void(Random&, const Shape&, Given)>& trial) {
  Index seed = 0;
  for (const Shape& extents : edge_extents(beyond)) {
    for (Given given; given.bits < Index{1} << optional_tensors; ++given.bits) {
      CAPTURE(extents, given.bits);
      Random random(seed++);
      REQUIRE_NOTHROW(trial(random, extents, given));
    }
  }
}

/// A `GradTarget` that is asked for exactly if it is `given`.
template <class T>
class ChosenGrad {
 public:
  ChosenGrad(Random& random, const Shape& shape, bool given)
      : target_(random, shape, false), given_(given) {}

  Grad<T, Space> grad() const { return given_ ? target_.grad() : Grad<T, Space>(); }

  void expect_gradient(const Values& gradient) const {
    if (given_) target_.expect_gradient(gradient);
  }

 private:
  GradTarget<T> target_;
  bool given_;
};

/// An activation drawn at random, and what it does in plain loops.
struct ChosenActivation {
  explicit ChosenActivation(Random& random)
      : activation(random.coin() ? Activation::relu : Activation::none) {}

  Values applied_to(Values sums) const {
    for (double& sum : sums) sum = activation == Activation::relu ? std::max(sum, 0.0) : sum;
    return sums;
  }

  Values gradient_of_sums(Values grad_output, const Values& output) const {
    for (Index at = 0; activation == Activation::relu && at < output.count(); ++at) {
      if (output[at] <= 0) grad_output[at] = 0;
    }
    return grad_output;
  }

  Activation activation;
};

/// Each of so many optional tensors is given four times in five.
inline Given mostly_given(Random& random, int optional_tensors) {
  Given given;
  for (int tensor = 0; tensor < optional_tensors; ++tensor) {
    given.bits = 2 * given.bits + (random.between(0, 4) > 0 ? 1 : 0);
  }
  return given;
}

}  // namespace rankops::test
