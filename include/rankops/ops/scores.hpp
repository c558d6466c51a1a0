// What judges a model's scores against their labels, the log loss and the AUC: arguments and rules.
#pragma once

#include <limits>

#include "rankops/core/element.hpp"
#include "rankops/ops/operands.hpp"
#include "rankops/ops/score_rules.hpp"

namespace rankops {

/// loss = scale · Σ weight · cross-entropy(sigmoid(logit), label)
template <class T = float, MemorySpace Space = Host>
struct LogisticLossArgs {
  View<const T, Space> logits{};   ///< any shape
  View<const T, Space> labels{};   ///< the same shape, each in [0, 1]
  View<const T, Space> weights{};  ///< the same shape, optional, each finite and at least 0
  View<double, Space> loss{};      ///< one element, optional, written
  Grad<T, Space> grad_logits{};    ///< the same shape as `logits`, optional
  double scale = 1;                ///< 1 / N gives the mean
};

/// counts[label][bin of the logit] += 1, in B equal bins over [−16, 16]. The outer bins take all
/// beyond.
template <class T = float, MemorySpace Space = Host>
struct CountScoresArgs {
  View<const T, Space> logits{};  ///< any shape
  View<const T, Space> labels{};  ///< the same shape, each 0 or 1
  View<Index, Space> counts{};    ///< [2, B], added to
};

/// The exact AUC of these examples, or the mean of their groups' AUCs. It runs only on the CPU.
template <class T = float>
struct AreaUnderRocArgs {
  View<const T> scores{};     ///< any shape
  View<const T> labels{};     ///< the same shape, each 0 or 1
  IndexView<Host> offsets{};  ///< [G + 1], optional: where each group starts, in row-major order
};

namespace detail {

constexpr void require_counts(const char* op, const Shape& counts) {
  require(counts.ndim() == 2 && counts[0] == 2 && counts[1] >= 1 && counts[1] <= INT32_MAX, op,
          "counts must have shape [2, B], with B from 1 to 2^31 - 1", "counts", counts);
}

template <class T, class Space>
void check(const LogisticLossArgs<T, Space>& args) {
  constexpr const char* op = "logistic_loss";
  check_operands(op, {{Role::input, "logits", args.logits},
                      {Role::input, "labels", args.labels},
                      {Role::optional_input, "weights", args.weights},
                      {Role::optional_output, "loss", args.loss},
                      {Role::optional_output, "grad_logits", args.grad_logits}});
  check_shape(op, "labels", args.labels, args.logits.shape());
  check_shape(op, "weights", args.weights, args.logits.shape());
  check_shape(op, "grad_logits", args.grad_logits.view(), args.logits.shape());
  require(!args.loss.present() || args.loss.size() == 1, op, "loss must have one element", "loss",
          args.loss.shape());
}

template <class T, class Space>
void check(const CountScoresArgs<T, Space>& args) {
  constexpr const char* op = "count_scores";
  check_operands(op, {{Role::input, "logits", args.logits},
                      {Role::input, "labels", args.labels},
                      {Role::output, "counts", args.counts}});
  check_shape(op, "labels", args.labels, args.logits.shape());
  require_counts(op, args.counts.shape());
}

template <class T>
void check(const AreaUnderRocArgs<T>& args) {
  constexpr const char* op = "area_under_roc";
  check_operands(op, {{Role::input, "scores", args.scores},
                      {Role::input, "labels", args.labels},
                      {Role::optional_input, "offsets", args.offsets}});
  check_shape(op, "labels", args.labels, args.scores.shape());
  require(!args.offsets.present() || (args.offsets.ndim() == 1 && args.offsets.size() >= 1), op,
          "offsets must have shape [G + 1]", "offsets", args.offsets.shape());
}

/// An example that fails `is_valid_example`. `position` counts in row-major order.
struct BadExample {
  Labels allowed;
  double label;
  double weight;
  Index position;

  [[noreturn]] void refuse(const char* op, const char* logits_name = "logits") const {
    if (!is_valid_example(Labels::chances, 0.0, 0.0, weight)) {
      fail<ValueError>(op, "weights holds ", weight, " at position ", position,
                       ", but a weight must be finite and at least 0");
    }
    if (is_valid_example(allowed, 0.0, label)) {
      fail<ValueError>(op, logits_name, " holds nan at position ", position,
                       ", which cannot be ranked");
    }
    fail<ValueError>(op, "labels holds ", label, " at position ", position, ", but a label must ",
                     allowed == Labels::binary ? "be 0 or 1" : "lie in [0, 1]");
  }
};

}  // namespace detail

/// The chance that an example with the label 1 scores above one with the label 0, from the counts
/// that `count_scores` made. Pairs in one bin count half. Without both labels it is NaN.
///
/// `counts` must lie on the host. Another shape than [2, B] is a `ShapeError`, and a negative count
/// a `ValueError`. So is a histogram of more than two bins in which over 1% of the pairs tie in the
/// outer two, since those take all logits beyond ±16, however far apart.
inline double area_under_roc(const View<const Index>& counts) {
  constexpr const char* op = "area_under_roc";
  detail::check_operands(op, {{detail::Role::input, "counts", counts}});
  detail::require_counts(op, counts.shape());
  const auto count_of = [&](Index label, Index bin) {
    const Index count = counts.data()[label * counts.stride(0) + bin * counts.stride(1)];
    if (count >= 0) return static_cast<double>(count);
    detail::fail<ValueError>(op, "counts holds ", count, " in row ", label, " and bin ", bin,
                             ", but a count must be at least 0");
  };
  double zeros = 0;
  double ones = 0;
  double ordered_pairs = 0;
  for (Index bin = 0; bin < counts.shape()[1]; ++bin) {
    ordered_pairs += count_of(1, bin) * (zeros + count_of(0, bin) / 2);
    zeros += count_of(0, bin);
    ones += count_of(1, bin);
  }
  if (zeros == 0 || ones == 0) return std::numeric_limits<double>::quiet_NaN();
  const Index last = counts.shape()[1] - 1;
  const double unknown =
      (count_of(0, 0) * count_of(1, 0) + count_of(0, last) * count_of(1, last)) / (zeros * ones);
  if (last > 1 && unknown > 0.01) {
    detail::fail<ValueError>(op, 100 * unknown,
                             "% of the pairs tie in the first or the last of the ", last + 1,
                             " bins, which take all logits beyond -16 and 16, so their order is "
                             "unknown; scale the logits into that range before count_scores");
  }
  return ordered_pairs / (zeros * ones);
}

}  // namespace rankops
