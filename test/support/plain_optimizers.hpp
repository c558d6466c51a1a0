// Each optimiser as a plain loop in double, on one row: what the updates are compared with.
#pragma once

#include <algorithm>
#include <cmath>

#include "rankops/ops/optimizers.hpp"
#include "support/random.hpp"

namespace rankops::test {

/// One row's weights, its state in row-major order, and its summed gradient, at step t.
struct PlainRow {
  Index width;
  double* w;
  double* state;
  const double* g;
  double t;
};

inline void plain_step(const Sgd& sgd, const PlainRow& row) {
  for (Index d = 0; d < row.width; ++d) {
    row.w[d] -= sgd.learning_rate * (sgd.weight_decay * row.w[d] + row.g[d]);
  }
}

inline void plain_step(const Adagrad& adagrad, const PlainRow& row) {
  for (Index d = 0; d < row.width; ++d) {
    row.state[d] += row.g[d] * row.g[d];
    const double direction = row.g[d] / (std::sqrt(row.state[d]) + adagrad.epsilon);
    row.w[d] -= adagrad.learning_rate * (adagrad.weight_decay * row.w[d] + direction);
  }
}

inline void plain_step(const RowwiseAdagrad& rowwise, const PlainRow& row) {
  for (Index d = 0; d < row.width; ++d) {
    *row.state += row.g[d] * row.g[d] / static_cast<double>(row.width);
  }
  for (Index d = 0; d < row.width; ++d) {
    const double direction = row.g[d] / (std::sqrt(*row.state) + rowwise.epsilon);
    row.w[d] -= rowwise.learning_rate * (rowwise.weight_decay * row.w[d] + direction);
  }
}

inline void plain_step(const Adam& adam, const PlainRow& row) {
  for (Index d = 0; d < row.width; ++d) {
    double& m = row.state[d];
    double& v = row.state[row.width + d];
    m = adam.beta1 * m + (1 - adam.beta1) * row.g[d];
    v = adam.beta2 * v + (1 - adam.beta2) * row.g[d] * row.g[d];
    const double direction = m / (1 - std::pow(adam.beta1, row.t)) /
                             (std::sqrt(v / (1 - std::pow(adam.beta2, row.t))) + adam.epsilon);
    row.w[d] -= adam.learning_rate * (adam.weight_decay * row.w[d] + direction);
  }
}

inline void plain_step(const Ftrl& ftrl, const PlainRow& row) {
  for (Index d = 0; d < row.width; ++d) {
    double& n = row.state[d];
    double& z = row.state[row.width + d];
    const double g = row.g[d];
    if (n == 0 && z == 0) {
      z = -row.w[d] * ftrl.beta / ftrl.learning_rate;
    } else if (row.w[d] == 0) {
      z = std::clamp(z, -ftrl.l1, ftrl.l1);
    } else {
      z = -row.w[d] * ((ftrl.beta + std::sqrt(n)) / ftrl.learning_rate + ftrl.l2) -
          std::copysign(ftrl.l1, row.w[d]);
    }
    z += g - (std::sqrt(n + g * g) - std::sqrt(n)) / ftrl.learning_rate * row.w[d];
    n += g * g;
    row.w[d] = std::abs(z) <= ftrl.l1
                   ? 0
                   : -(z - std::copysign(ftrl.l1, z)) /
                         ((ftrl.beta + std::sqrt(n)) / ftrl.learning_rate + ftrl.l2);
  }
}

// Settings that all differ, and are large enough that a misplaced one shows.

inline Sgd telling(Sgd /*type*/) { return {0.25, 0.5}; }
inline Adagrad telling(Adagrad /*type*/) { return {0.25, 0.125, 0.5}; }
inline RowwiseAdagrad telling(RowwiseAdagrad /*type*/) { return {0.25, 0.125, 0.5}; }
inline Adam telling(Adam /*type*/) { return {0.25, 0.8, 0.95, 0.125, 0.5}; }
inline Ftrl telling(Ftrl /*type*/) { return {0.25, 1.5, 0.75, 2}; }

}  // namespace rankops::test
