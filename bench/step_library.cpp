// The fused training step as a C function, for the peers that are driven from Python.
#include <map>
#include <string_view>

#include "bag_step.hpp"

using rankops::Index;

/// `optimizer` is the name of its struct. `state` has room for that optimiser's.
extern "C" void bag_step(const char* optimizer, double rate, double decay, Index threads,
                         Index step, Index vocab_size, Index width, Index count, Index bags,
                         float* table, float* state, const Index* ids, const Index* offsets,
                         float* output, const float* grad_output) {
  using namespace rankops;
  static std::map<Index, Cpu> contexts;
  Cpu& cpu =
      contexts.try_emplace(threads, CpuOptions{.threads = static_cast<int>(threads)}).first->second;
  const auto run_if = [&](std::string_view name, const auto& settings) {
    if (name != optimizer) return;
    const bench::BagStep bag_step{.table = {table, {vocab_size, width}},
                                  .state = {state, state_shape(settings, {vocab_size, width})},
                                  .ids = {ids, {count}},
                                  .offsets = {offsets, {bags + 1}},
                                  .output = {output, {bags, width}},
                                  .grad_output = {grad_output, {bags, width}}};
    bag_step.forward(cpu);
    bag_step.update(cpu, settings, step);
  };
  run_if("Sgd", Sgd{.learning_rate = rate, .weight_decay = decay});
  run_if("Adagrad", Adagrad{.learning_rate = rate, .weight_decay = decay});
  run_if("RowwiseAdagrad", RowwiseAdagrad{.learning_rate = rate, .weight_decay = decay});
  run_if("Adam", Adam{.learning_rate = rate, .weight_decay = decay});
}
