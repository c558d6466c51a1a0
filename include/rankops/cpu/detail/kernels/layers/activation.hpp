// Both passes of a gated activation, on a band of rows.
#pragma once

#include "rankops/cpu/detail/kernels/abreast.hpp"
#include "rankops/ops/gated_activation.hpp"

namespace rankops::detail {

/// output = activation(input) · gate + residual. `output` may be one of the others.
template <class T>
struct GateRows {
  Index rows = 0;
  Index columns = 0;
  Activation activation = Activation::none;
  Matrix<const T> input{};
  Matrix<const T> gate{};
  Matrix<const T> residual{};
  Matrix<T> output{};
};

template <class T>
struct GateGradients {
  Index rows = 0;
  Index columns = 0;
  Activation activation = Activation::none;
  Matrix<const T> input{};
  Matrix<const T> gate{};
  Matrix<const T> grad_output{};
  Matrix<T> grad_input{};
  Matrix<T> grad_gate{};
};

inline namespace RANKOPS_ISA {

template <class T>
void execute(const GateRows<T>& job) {
  with_rule(job.activation, [&]<class Rule>(Rule) {
    for (Index row = 0; row < job.rows; ++row) {
      const T* const input = job.input.at(row);
      const T* const gate = job.gate.at(row);
      const T* const residual = job.residual.at(row);
      T* const output = job.output.at(row);
      across_for_rule<Rule, T>(job.columns, [=]<class L>(L lanes,
                                                         Index at) __attribute__((always_inline)) {
        lanes.store(output + at, L::multiply_add(Rule::template value<L>(lanes.load(input + at)),
                                                 lanes.load(gate + at), lanes.load(residual + at)));
      });
    }
  });
}

template <class T>
void execute(const GateGradients<T>& job) {
  with_rule(job.activation, [&]<class Rule>(Rule) {
    for (Index row = 0; row < job.rows; ++row) {
      const T* const input = job.input.at(row);
      const T* const gate = job.gate.at(row);
      const T* const grad_output = job.grad_output.at(row);
      T* const grad_input = job.grad_input.at(row);
      T* const grad_gate = job.grad_gate.at(row);
      across_for_rule<Rule, T>(
          job.columns, [=]<class L>(L lanes, Index at) __attribute__((always_inline)) {
            const GatedGradients<Rule, L> gradients(lanes.load(input + at), lanes.load(gate + at),
                                                    lanes.load(grad_output + at));
            lanes.store(grad_input + at, gradients.of_input);
            lanes.store(grad_gate + at, gradients.of_gate);
          });
    }
  });
}

}  // namespace
}  // namespace rankops::detail
