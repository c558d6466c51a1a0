// A keyed table in host memory, whose pulled rows are pooled on a GPU.
#include <iostream>
#include <rankops/cpu/keyed.hpp>

#include "gpu_bags.hpp"

using namespace rankops;

int main() try {
  constexpr Index width = 8;
  const std::uint64_t keys[] = {0xFEEDFACECAFEBEEF, 7, 7, 1ULL << 63U, 42, 0xFEEDFACECAFEBEEF};
  const Index offsets[] = {0, 2, 4, 6};

  Cpu cpu;
  KeyedTable<Sgd> table({.width = width, .init_scale = 0});
  Pulled<> pulled;
  const GpuBags gpu_bags = make_gpu_bags(6, width);
  for (int step = 1; step <= 3; ++step) {
    pull_rows(cpu, table, pulled, {.keys = {keys, {6}}});
    const float loss = gpu_bags(pulled.rows(), pulled.ids(), {offsets, {4}}, pulled.grad_rows());
    push_rows(cpu, table, pulled, Sgd{.learning_rate = 0.25});
    std::cout << "step " << step << ": loss " << loss << '\n';
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
