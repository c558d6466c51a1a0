// The operators for CUDA tensors.
#include "on_cuda.cuh"
// These need the back end's own header before them.
#include "bags.hpp"
#include "operators.hpp"
#include "steps.hpp"

namespace rankops_torch {
namespace {

/// As in pool.cpp, for plain tables.
std::tuple<Tensor, Tensor> pool(const TensorList& tables, const TensorList& ids,
                                const TensorList& offsets,
                                const std::vector<std::optional<Tensor>>& weights,
                                const std::vector<Index>& settings,
                                const std::vector<Index>& /*group*/) {
  std::vector<Lookup> lookups = lookups_of(tables, ids, offsets, weights, settings);
  const Tensor output = new_output(lookups);
  for (std::size_t place = 0; place < lookups.size(); ++place) {
    for_table(lookups, place, [&] { PlainBags<OnCuda>::pool(lookups[place], output); });
  }
  return {output, new_handle(std::make_unique<std::vector<Lookup>>(std::move(lookups)))};
}

TensorList pool_backward(const Tensor& handle, const Tensor& grad_output,
                         const std::vector<bool>& wanted) {
  const auto& lookups = held_by<std::vector<Lookup>>(handle);
  TensorList list;
  for (std::size_t place = 0; const Lookup& lookup : lookups) {
    Gradients gradients =
        new_gradients(lookup, wanted.at(place), wanted.at(lookups.size() + place));
    PlainBags<OnCuda>::differentiate(lookup, grad_output, gradients);
    list_gradients(lookup, gradients, list);
    ++place;
  }
  return list;
}

/// As in step.cpp, for ordinary parameters. Each checks its own gradient as it is stepped.
void step(const std::string& optimizer, const std::vector<double>& settings,
          const TensorList& weights, const TensorList& states, const TensorList& grads,
          const std::vector<Index>& numbers, const TensorList& /*tables*/,
          const TensorList& /*keyed_grads*/, const std::vector<Index>& /*keyed_numbers*/,
          const std::vector<Index>& /*group*/) {
  for (const ParameterStep& each :
       steps_of(optimizers_of(optimizer, settings), weights, states, grads, numbers)) {
    for_place("parameter", each.place, [&] { each.take<OnCuda>(); });
  }
}

STABLE_TORCH_LIBRARY_IMPL(rankops, CUDA, library) {
  Operators<OnCuda>::register_in(library);
  library.impl("_pool", TORCH_BOX(&pool));
  library.impl("_pool_backward", TORCH_BOX(&pool_backward));
  library.impl("_step", TORCH_BOX(&step));
}

STABLE_TORCH_LIBRARY_IMPL(rankops, SparseCUDA, library) { library.impl("_step", TORCH_BOX(&step)); }

}  // namespace
}  // namespace rankops_torch
