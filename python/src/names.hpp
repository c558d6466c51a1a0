// The library's choices, by the names that Python gives them.
#pragma once

#include <rankops/ops/activation.hpp>
#include <rankops/ops/bag_rules.hpp>
#include <rankops/ops/keyed.hpp>
#include <string>
#include <variant>
#include <vector>

namespace rankops_torch {

template <class Choice>
struct Named {
  const char* name;
  Choice choice;
};

template <class Choice>
Choice either(const char* what, const std::string& name, Named<Choice> first,
              Named<Choice> second) {
  if (name == first.name) return first.choice;
  if (name == second.name) return second.choice;
  throw rankops::ShapeError(std::string("rankops: ") + what + " must be '" + first.name + "' or '" +
                            second.name + "' (got '" + name + "')");
}

inline rankops::Activation activation_named(const std::string& name) {
  std::string known;
  for (int number = 0;; ++number) {
    const auto activation = static_cast<rankops::Activation>(number);
    const char* const own = rankops::detail::name_of(activation);
    if (own == nullptr) break;
    if (name == own) return activation;
    known += (known.empty() ? "'" : ", '") + std::string(own) + "'";
  }
  throw rankops::ShapeError("rankops: activation must be one of " + known + " (got '" + name +
                            "')");
}

inline rankops::BadIds bad_ids_named(const std::string& name) {
  using enum rankops::BadIds;
  return either<rankops::BadIds>("bad_ids", name, {"error", error}, {"zero", zero});
}

inline rankops::Rounding rounding_named(const std::string& name) {
  using enum rankops::Rounding;
  return either<rankops::Rounding>("rounding", name, {"stochastic", stochastic},
                                   {"nearest", nearest});
}

inline rankops::WhenFull when_full_named(const std::string& name) {
  using enum rankops::WhenFull;
  return either<rankops::WhenFull>("when_full", name, {"error", error}, {"evict", evict});
}

using AnyOptimizer = rankops::detail::Optimizers::Into<std::variant>;

/// `settings` are the fields of its struct, in their order. Those that are missing are zero.
inline AnyOptimizer optimizer_named(const std::string& name, std::vector<double> settings = {}) {
  settings.resize(5);
  const double* const s = settings.data();
  if (name == "Sgd") return rankops::Sgd{s[0], s[1]};
  if (name == "Adagrad") return rankops::Adagrad{s[0], s[1], s[2]};
  if (name == "RowwiseAdagrad") return rankops::RowwiseAdagrad{s[0], s[1], s[2]};
  if (name == "Adam") return rankops::Adam{s[0], s[1], s[2], s[3], s[4]};
  if (name == "Ftrl") return rankops::Ftrl{s[0], s[1], s[2], s[3]};
  throw rankops::ShapeError("rankops: there is no optimiser " + name);
}

/// The same, but it refuses settings that a step would refuse.
inline AnyOptimizer checked_optimizer(const std::string& name,
                                      const std::vector<double>& settings) {
  const auto check = [&]<class Optimizer>(const Optimizer& optimizer) {
    const rankops::detail::StepSettings<Optimizer, double> first_step{optimizer, 1};
    if (first_step.is_bad()) first_step.refuse(name.c_str());
    return AnyOptimizer(optimizer);
  };
  return std::visit(check, optimizer_named(name, settings));
}

}  // namespace rankops_torch
