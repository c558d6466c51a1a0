// An optimiser's step on any number of parameters and keyed tables on the CPU, and the sums of
// keyed gradients.
#include <rankops/cpu/c_embedding.hpp>
#include <rankops/cpu/update.hpp>
#include <tuple>

#include "steps.hpp"
#include "table.hpp"

namespace rankops_torch {
namespace {

/// This rank's gradient for a keyed table. A key may be listed several times.
struct KeyedGradient {
  Table* table;
  Tensor keys;
  Tensor values;
  std::shared_ptr<AnyPulled> pull{};  // whose `grad_rows` hold it
};

/// Pulls the keys of each gradient that has no pull, and sums it into that pull's `grad_rows`.
void pull_for(std::span<KeyedGradient> gradients, ProcessGroup& comm, bool create) {
  std::vector<KeyedGradient*> pulled;
  std::vector<rankops::Pull> pulls;
  for (KeyedGradient& gradient : gradients) {
    if (gradient.pull) continue;
    gradient.pull = gradient.table->unused_pull();
    pulled.push_back(&gradient);
    pulls.push_back(gradient.table->rows().pull(
        *gradient.pull, {.keys = keys_of(gradient.keys), .create = create}));
  }
  if (pulls.empty()) return;
  rankops::pull_rows(OnCpu::context(), comm, pulls);
  prepare_together(comm, [&] {
    for (const KeyedGradient* gradient : pulled) {
      const Tensor values = converted(gradient->values, sum_type(gradient->table->type()));
      run<OnCpu>("step", values, [&]<class T>(OnCpu& /*on*/, const HostTensors<T>& call) {
        rankops::c_embedding_backward<T>(
            OnCpu::context(), {.ids = gradient->pull->ids(),
                               .grad_output = call.read("grad", values),
                               .grad_table = rankops::add_to(gradient->pull->grad_rows<T>())});
      });
    }
  });
}

/// Steps the tables for which any rank has a gradient. `grads` has the keys and the values of each
/// table, and `numbers` its group and whether this rank has a gradient at all.
void step_keyed(ProcessGroup& comm, const Turn& tables, const TensorList& grads,
                const std::vector<Index>& numbers, const std::vector<AnyOptimizer>& optimizers) {
  // A gradient goes back the way that its keys came, if on all ranks it is that of the same pull.
  constexpr Index no_gradient = 0, no_pull = 1;
  const std::size_t count = grads.size() / 2;
  std::vector<KeyedGradient> all;
  std::vector<Index> tickets;
  for (std::size_t at = 0; at < count; ++at) {
    const Tensor& values = grads[2 * at + 1];
    const auto pull = tables[at].pull_of(values, {comm.rank(), comm.size()});
    all.push_back({&tables[at], grads[2 * at], values, pull});
    const Index ticket = pull ? static_cast<Index>(pull->ticket() | 2U) : no_pull;
    tickets.push_back(numbers_of<2>(numbers, at)[1] != 0 ? ticket : no_gradient);
  }
  tickets = numbers_of_all(comm, tickets);

  std::vector<KeyedGradient> stepped;
  std::vector<Index> groups;
  for (std::size_t at = 0; at < count; ++at) {
    bool is_alike = true;
    for (std::size_t other = at; other < tickets.size(); other += count) {
      is_alike = is_alike && tickets[other] == tickets[at];
    }
    if (is_alike && tickets[at] == no_gradient) continue;
    if (!is_alike || tickets[at] == no_pull) all[at].pull = nullptr;
    stepped.push_back(all[at]);
    groups.push_back(numbers_of<2>(numbers, at)[0]);
  }
  if (stepped.empty()) return;
  pull_for(stepped, comm, /*create=*/false);
  std::vector<rankops::Push> pushes;
  for (std::size_t at = 0; at < stepped.size(); ++at) {
    const AnyOptimizer& optimizer = optimizers.at(static_cast<std::size_t>(groups[at]));
    pushes.push_back(stepped[at].table->rows().push(*stepped[at].pull, optimizer));
  }
  rankops::push_rows(OnCpu::context(), comm, pushes);
}

/// Parameters that are views of one tensor must be stepped one after another.
bool share_memory(const std::vector<ParameterStep>& steps) {
  std::vector<std::pair<std::uintptr_t, std::size_t>> spans;
  for (const ParameterStep& step : steps) {
    spans.emplace_back(reinterpret_cast<std::uintptr_t>(step.weight.const_data_ptr()),
                       static_cast<std::size_t>(step.weight.numel()) * step.weight.element_size());
  }
  std::ranges::sort(spans);
  const auto overlap = [](auto one, auto next) { return next.first - one.first < one.second; };
  return std::ranges::adjacent_find(spans, overlap) != spans.end();
}

void check_gradient(const ParameterStep& step) {
  for_place("parameter", step.place, [&] {
    run<OnCpu>(step.op, step.weight, [&]<class T>(OnCpu& /*on*/, const HostTensors<T>& call) {
      rankops::detail::check_whole_gradient(OnCpu::context(), step.op, "grad",
                                            call.read("grad", step.values));
    });
  });
}

/// All change, or none: every gradient is checked first, and the keyed tables, which other ranks
/// may yet refuse, are stepped before the others.
void step(const std::string& optimizer, const std::vector<double>& settings,
          const TensorList& weights, const TensorList& states, const TensorList& grads,
          const std::vector<Index>& numbers, const TensorList& handles,
          const TensorList& keyed_grads, const std::vector<Index>& keyed_numbers,
          const GroupArgument& group) {
  ProcessGroup comm(group);
  const Turn tables(handles);
  std::vector<AnyOptimizer> optimizers;
  std::vector<ParameterStep> steps;
  std::vector<Index> elements;
  prepare_together(comm, [&] {
    optimizers = optimizers_of(optimizer, settings);
    steps = steps_of(optimizers, weights, states, grads, numbers);
    for (const ParameterStep& each : steps) elements.push_back(each.values.numel());
    for_each_table(elements, [&](std::size_t at) { check_gradient(steps[at]); });
    for (std::size_t at = 0; at < handles.size(); ++at) tables[at].resumed();
  });
  if (!handles.empty()) step_keyed(comm, tables, keyed_grads, keyed_numbers, optimizers);
  if (share_memory(steps)) std::ranges::fill(elements, 0);
  for_each_table(elements, [&](std::size_t at) {
    for_place("parameter", steps[at].place, [&] { steps[at].take<OnLaxCpu>(); });
  });
}

std::unique_ptr<Table> table_of_zeros(const Tensor& values) {
  return std::make_unique<Table>(
      values.scalar_type(), rankops::KeyedTableOptions{.width = values.size(1), .init_scale = 0});
}

/// The distinct keys, and the sum of each one's values.
std::tuple<Tensor, Tensor> sum_by_key(const Tensor& keys, const Tensor& values) {
  const std::unique_ptr<Table> empty = table_of_zeros(values);
  KeyedGradient gradient{empty.get(), keys, values};
  ProcessGroup alone;
  pull_for({&gradient, 1}, alone, /*create=*/false);
  return gradient_of(gradient.pull, values.scalar_type());
}

/// For each pair of keys and values, the sums over all ranks for the keys that this rank owns, with
/// the opposite sign: they are what one step of SGD makes of a table of zeros.
TensorList negated_sums(const TensorList& grads, const GroupArgument& group) {
  ProcessGroup comm(group);
  std::vector<std::unique_ptr<Table>> tables;
  std::vector<KeyedGradient> gradients;
  for (std::size_t at = 0; at < grads.size(); at += 2) {
    tables.push_back(table_of_zeros(grads.at(at + 1)));
    gradients.push_back({tables.back().get(), grads[at], grads[at + 1]});
  }
  pull_for(gradients, comm, /*create=*/true);
  std::vector<rankops::Push> pushes;
  for (const KeyedGradient& gradient : gradients) {
    pushes.push_back(gradient.table->rows().push(*gradient.pull, rankops::Sgd{1}));
  }
  rankops::push_rows(OnLaxCpu::context(), comm, pushes);
  TensorList sums;
  for (const auto& table : tables) sums.push_back(table->contents()[1]);
  return sums;
}

STABLE_TORCH_LIBRARY_FRAGMENT(rankops, library) {
  library.def("_sum_by_key(Tensor keys, Tensor values) -> (Tensor, Tensor)");
  library.def("_negated_sums(Tensor[] grads, int[] group) -> Tensor[]");
}

STABLE_TORCH_LIBRARY_IMPL(rankops, CPU, library) {
  library.impl("_step", TORCH_BOX(&step));
  library.impl("_sum_by_key", TORCH_BOX(&sum_by_key));
  library.impl("_negated_sums", TORCH_BOX(&negated_sums));
}

STABLE_TORCH_LIBRARY_IMPL(rankops, SparseCPU, library) { library.impl("_step", TORCH_BOX(&step)); }

}  // namespace
}  // namespace rankops_torch
