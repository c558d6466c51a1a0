// All that one update is told beside its tensors, and whether that is valid, for host and device.
#pragma once

#include "rankops/ops/optimizers.hpp"
#include "rankops/ops/rounding.hpp"

namespace rankops::detail {

/// A call with a `schedule` learns its step and rate only when it runs, perhaps on a GPU. So all
/// but `refuse` works there too.
template <KnownOptimizer Optimizer, class Real>
struct StepSettings {
  using Rule = StepRule<Optimizer, Real>;

  Optimizer optimizer{};
  double step = 0;
  Rounding rounding = Rounding::nearest;
  std::uint64_t seed = 0;

  /// With the two values of a `schedule`. The result has to be checked.
  RANKOPS_HOST_DEVICE StepSettings scheduled(double its_step, double rate) const {
    StepSettings result = *this;
    result.step = its_step;
    result.optimizer.learning_rate = rate;
    return result;
  }

  RANKOPS_HOST_DEVICE bool is_bad() const { return check().name != nullptr; }

  [[noreturn]] void refuse(const char* op) const {
    const SettingCheck<Real> bad = check();
    fail<ShapeError>(op, bad.name, ' ', bad.rule, " (got ", bad.name, ' ', bad.value, ')');
  }

  // The rest is for settings that are not bad.

  RANKOPS_HOST_DEVICE Rule rule() const {
    return Rule::at(optimizer, static_cast<std::uint64_t>(step));
  }

  /// `noise_key(step_key(), id)` is the key of one row's stochastic rounding.
  RANKOPS_HOST_DEVICE std::uint32_t step_key() const {
    return noise_key(noise_key(0, seed), static_cast<std::uint64_t>(step));
  }

 private:
  RANKOPS_HOST_DEVICE SettingCheck<Real> check() const {
    const double rate = optimizer.learning_rate;
    const SettingCheck<Real> own = Rule::check(optimizer);
    return SettingCheck<Real>{}
        .that(rate >= 0, "learning_rate", "is required, and must be at least 0", rate)
        .amount("learning_rate", rate)
        .that(own.name == nullptr, own.name, own.rule, own.value)
        .that(step >= 0 && step <= 0x1p63 && step == std::floor(step), "step",
              "must be a whole number, and at least 0", step)
        .that(step >= 1 || !Rule::counts_steps, "step",
              "is required by this optimiser, and counts from 1", step)
        .that(step >= 1 || rounding != Rounding::stochastic, "step",
              "is required by stochastic rounding, and counts from 1", step);
  }
};

}  // namespace rankops::detail
