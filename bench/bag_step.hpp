// One training step on a table of bags: the lookup, and the update with or without a gradient
// tensor.
#pragma once

#include "problems.hpp"
#include "rankops/rankops.hpp"

namespace rankops::bench {

struct BagStep {
  View<float> table;
  View<float> state{};
  IndexView<> ids;
  IndexView<> offsets;
  View<float> output;
  View<const float> grad_output;
  View<Index> rows{};
  View<float> grad_rows{};

  void forward(Cpu& cpu) const {
    embedding_bag_forward(cpu, {.table = table,
                                .ids = ids,
                                .offsets = offsets,
                                .output = output,
                                .vocab_size = table.shape()[0]});
  }

  Index backward(Cpu& cpu) const {
    return embedding_bag_backward_sparse(cpu, {.table = table,
                                               .ids = ids,
                                               .offsets = offsets,
                                               .grad_output = grad_output,
                                               .rows = rows,
                                               .grad_rows = grad_rows,
                                               .vocab_size = table.shape()[0]});
  }

  template <class Optimizer>
  void update(Cpu& cpu, const Optimizer& optimizer, Index step = 1) const {
    embedding_bag_update(cpu,
                         {.table = table,
                          .state = state,
                          .ids = ids,
                          .offsets = offsets,
                          .grad_output = grad_output,
                          .vocab_size = table.shape()[0],
                          .step = step},
                         optimizer);
  }

  template <class Optimizer>
  void run_unfused(Cpu& cpu, const Optimizer& optimizer) const {
    forward(cpu);
    const Index count = backward(cpu);
    update_rows(cpu, {table, state, rows.sliced(0, 0, count), grad_rows.sliced(0, 0, count)},
                optimizer);
  }
};

/// On the next batch of ids, with no state, and with the output as its own gradient.
inline BagStep step_on(TableProblem& p) {
  return {.table = {p.table.data(), {p.vocab_size, p.width}},
          .ids = {p.next_ids(), {p.count}},
          .offsets = {p.offsets.data(), {p.bags + 1}},
          .output = {p.pooled.data(), {p.bags, p.width}},
          .grad_output = {p.pooled.data(), {p.bags, p.width}},
          .rows = {p.rows.data(), {p.count}},
          .grad_rows = {p.grad_rows.data(), {p.count, p.width}}};
}

}  // namespace rankops::bench
