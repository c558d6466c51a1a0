// An optimiser's step on ordinary parameters. This much is the same on both back ends. Include the
// back end's own header first.
#pragma once

#include "back_end.hpp"
#include "names.hpp"

namespace rankops_torch {

/// The optimiser of each parameter group, from five `settings` for each.
inline std::vector<AnyOptimizer> optimizers_of(const std::string& name,
                                               const std::vector<double>& settings) {
  std::vector<AnyOptimizer> optimizers;
  for (auto next = settings.begin(); settings.end() - next >= 5; next += 5) {
    optimizers.push_back(checked_optimizer(name, {next, next + 5}));
  }
  return optimizers;
}

struct ParameterStep {
  template <BackEnd B>
  void take() const {
    run<B>(op, weight, [&]<class T>(B& on, const Tensors<T, typename B::Space>& call) {
      const auto with_table = [&](auto args) {
        args.table = call.write("the parameter", weight);
        args.state = call.template write<rankops::SumType<T>>("the optimiser's state", state);
        args.step = number;
        args.rounding = rounding;
        return args;
      };
      const auto update = [&](const auto& rule) {
        if (!rows) {
          return rankops::update_dense<T>(on.context(),
                                          with_table(rankops::UpdateDenseArgs<T, typename B::Space>{
                                              .grad = call.read("grad", values)}),
                                          rule);
        }
        const auto* const first = static_cast<const Index*>(rows->const_data_ptr());
        rankops::update_rows<T>(on.context(),
                                with_table(rankops::UpdateRowsArgs<T, typename B::Space>{
                                    .rows = {first, {rows->size(1)}, {rows->stride(1)}},
                                    .grad_rows = call.read("grad", values)}),
                                rule);
      };
      std::visit(update, optimizer);
      on.report_faults();
    });
  }

  static constexpr const char* op = "step";

  Index place;  // among the optimiser's parameters
  Tensor weight;
  Tensor state;
  Tensor values;
  std::optional<Tensor> rows;  // [1, count], if the gradient is sparse
  AnyOptimizer optimizer;
  Index number;
  rankops::Rounding rounding;
};

/// `numbers` has four for each parameter: its place, its group, its step, and 1 to round to
/// nearest.
inline std::vector<ParameterStep> steps_of(const std::vector<AnyOptimizer>& optimizers,
                                           const TensorList& weights, const TensorList& states,
                                           const TensorList& grads,
                                           const std::vector<Index>& numbers) {
  using enum rankops::Rounding;
  std::vector<ParameterStep> steps;
  steps.reserve(weights.size());
  for (std::size_t at = 0; at < weights.size(); ++at) {
    const auto [place, group, number, is_nearest] = numbers_of<4>(numbers, at);
    const Tensor& grad = grads.at(at);
    std::optional<Tensor> rows;
    if (grad.layout() == torch::headeronly::Layout::Sparse)
      rows = call_aten("aten::_indices", grad);
    if (rows ? rows->size(0) != 1 || grad.dim() != 2
             : grad.layout() != torch::headeronly::Layout::Strided) {
      throw rankops::ShapeError("parameter " + std::to_string(place) +
                                ": a sparse gradient must list whole rows of a matrix");
    }
    steps.push_back({.place = place,
                     .weight = weights[at],
                     .state = states.at(at),
                     .values = rows ? call_aten("aten::_values", grad) : grad,
                     .rows = rows,
                     .optimizer = optimizers.at(static_cast<std::size_t>(group)),
                     .number = number,
                     .rounding = is_nearest != 0 ? nearest : stochastic});
  }
  return steps;
}

}  // namespace rankops_torch
