// The forward and the backward pass of any number of plain and keyed tables on the CPU.
#include <rankops/cpu/embedding_bag.hpp>
#include <tuple>

#include "bags.hpp"
#include "table.hpp"

namespace rankops_torch {
namespace {

/// A host tensor whose memory, if it is large, has served an earlier one that is gone. `malloc`
/// would return that to the system after each step, and clearing it again took a third of a
/// backward pass.
Tensor recycled_tensor(const Device& device, const Shape& shape, ScalarType type) {
  using rankops::detail::Pages;
  const Index element_bytes = type == ScalarType::Double ? 8 : type == ScalarType::Float ? 4 : 2;
  const Index bytes = shape[0] * shape[1] * element_bytes;
  if (bytes < Pages::huge) return new_tensor(device, shape, type);

  static std::mutex mutex;
  static std::vector<std::shared_ptr<Pages>> kept;
  const std::lock_guard lock(mutex);
  const auto is_unused = [](const auto& pages) { return pages.use_count() == 1; };
  auto found = std::ranges::find_if(kept, [&](const auto& pages) {
    return is_unused(pages) && bytes <= pages->bytes() && pages->bytes() <= 2 * bytes;
  });
  if (found == kept.end()) {
    std::erase_if(kept, is_unused);  // so that no more is kept than was in use at one time
    found = kept.insert(kept.end(), std::make_shared<Pages>(bytes + bytes / 8));
  }
  return tensor_over((*found)->data(), shape, type, *found);
}

/// What a keyed table's bags keep for their backward pass.
struct KeyedBags {
  /// The first backward pass writes to the pull's own `grad_rows`, from which a step needs no copy.
  Gradients new_gradients(const Lookup& lookup, bool for_table, bool for_weights) {
    Gradients gradients = rankops_torch::new_gradients(lookup, false, for_weights);
    if (!for_table) return gradients;
    std::tie(gradients.rows, gradients.values) = gradient_of(pull, lookup.type);
    if (std::exchange(has_gradient, true)) {
      gradients.values = new_tensor(host, pull->shape(), sum_type(lookup.type));
    }
    return gradients;
  }

  /// `summed` is `grad_output` in the type of the table's gradient.
  void differentiate(const Lookup& lookup, const Tensor& grad_output, const Tensor& summed,
                     const Gradients& gradients) const {
    if (gradients.weights) differentiate_weights(lookup, grad_output, *gradients.weights);
    if (gradients.values) differentiate_rows(lookup, summed, *gradients.values);
  }

  std::shared_ptr<AnyPulled> pull;
  bool has_gradient = false;

 private:
  static constexpr const char* op = "rankops_torch";

  void differentiate_weights(const Lookup& lookup, const Tensor& grad_output,
                             const Tensor& result) const {
    run<OnCpu>(op, result, [&]<class T>(OnCpu& /*on*/, const HostTensors<T>& call) {
      rankops::embedding_bag_backward<T>(
          OnCpu::context(),
          {.table = pull->rows<T>(),
           .ids = pull->ids(),
           .offsets = call.indices("offsets", lookup.offsets),
           .weights = call.read("per_sample_weights", lookup.weights),
           .grad_output = lookup.columns_of(call.read("grad_output", grad_output)),
           .grad_weights = call.write("grad_weights", result),
           .pooling = lookup.pooling,
           .padding_id = -1});  // what a pull makes of the padding key
    });
  }

  // A key without a row is no parameter yet. It gets zeros, so that it counts towards no norm.
  void differentiate_rows(const Lookup& lookup, const Tensor& grad_output,
                          const Tensor& result) const {
    std::optional<Tensor> weights = lookup.weights;
    if (weights) weights = converted(*weights, result.scalar_type());
    run<OnCpu>(op, result, [&]<class T>(OnCpu& /*on*/, const HostTensors<T>& call) {
      if constexpr (std::floating_point<T>) {
        pull->write_gradients<T>(
            OnCpu::context(), op,
            {.offsets = call.indices("offsets", lookup.offsets),
             .weights = call.read("per_sample_weights", weights),
             .grad_output = lookup.columns_of(call.read("grad_output", grad_output)),
             .pooling = lookup.pooling},
            call.write("grad", result).data());
      }
    });
  }
};

/// What a forward pass leaves for its backward pass.
struct PoolCall {
  /// Calls task(place) for each table.
  void for_each(const std::function<void(std::size_t)>& task) const {
    std::vector<Index> elements;
    for (const Lookup& lookup : lookups) elements.push_back(lookup.elements());
    for_each_table(elements,
                   [&](std::size_t place) { for_table(lookups, place, [&] { task(place); }); });
  }

  std::vector<Lookup> lookups;
  std::vector<KeyedBags> pulled;  // with no pull for a plain table
};

/// Appends a keyed table's pull to `pulls`.
void list_pull(Table& table, const Lookup& lookup, const Tensor& output, KeyedBags& bags,
               std::vector<rankops::Pull>& pulls) {
  constexpr const char* op = "rankops_torch";
  run<OnCpu>(op, output, [&]<class T>(OnCpu& /*on*/, const HostTensors<T>& call) {
    rankops::PullBagsArgs<T> args{.keys = keys_of(lookup.ids),
                                  .offsets = call.indices("offsets", lookup.offsets),
                                  .weights = call.read("per_sample_weights", lookup.weights),
                                  .output = lookup.columns_of(call.write("output", output)),
                                  .pooling = lookup.pooling,
                                  .create = lookup.creates_rows,
                                  .keep_rows = lookup.weights.has_value()};
    if (lookup.padding) args.padding_key = static_cast<std::uint64_t>(*lookup.padding);
    bags.pull = table.unused_pull();
    pulls.push_back((args.create ? table.resumed() : table.rows()).pull_bags(*bags.pull, args));
  });
}

/// Returns the output, and the handle of a `PoolCall`. All keyed tables share one pull.
std::tuple<Tensor, Tensor> pool(const TensorList& tables, const TensorList& ids,
                                const TensorList& offsets,
                                const std::vector<std::optional<Tensor>>& weights,
                                const std::vector<Index>& settings, const GroupArgument& group) {
  ProcessGroup comm(group);
  std::vector<std::size_t> keyed;
  TensorList handles;
  for (std::size_t place = 0; place < tables.size(); ++place) {
    if (!is_handle(tables[place])) continue;
    keyed.push_back(place);
    handles.push_back(tables[place]);
  }

  const Turn turn(handles);
  auto call = std::make_unique<PoolCall>();
  std::vector<Lookup>& lookups = call->lookups;
  Tensor output;
  std::vector<rankops::Pull> pulls;
  prepare_together(comm, [&] {
    lookups = lookups_of(tables, ids, offsets, weights, settings);
    call->pulled.resize(lookups.size());
    pulls.reserve(keyed.size());
    for (std::size_t at = 0; const std::size_t place : keyed) {
      lookups[place].width = turn[at].rows()->options().width;
      lookups[place].type = turn[at++].type();
    }
    output = new_output(lookups);
    for (std::size_t at = 0; const std::size_t place : keyed) {
      for_table(lookups, place,
                [&] { list_pull(turn[at++], lookups[place], output, call->pulled[place], pulls); });
    }
    if (keyed.size() == lookups.size()) return;
    call->for_each([&](std::size_t place) {
      if (!call->pulled[place].pull) PlainBags<OnCpu>::pool(lookups[place], output);
    });
  });
  if (!pulls.empty()) rankops::pull_rows(OnCpu::context(), comm, pulls);
  return {output, new_handle(std::move(call))};
}

/// `wanted` has a flag for each table, and then one for each table's weights.
TensorList pool_backward(const Tensor& handle, const Tensor& grad_output,
                         const std::vector<bool>& wanted) {
  PoolCall& call = held_by<PoolCall>(handle);
  const std::size_t count = call.lookups.size();
  std::vector<Gradients> gradients;
  std::optional<Tensor> summed;
  for (std::size_t place = 0; place < count; ++place) {
    const Lookup& lookup = call.lookups[place];
    KeyedBags& bags = call.pulled[place];
    const bool for_table = wanted.at(place), for_weights = wanted.at(count + place);
    gradients.push_back(bags.pull ? bags.new_gradients(lookup, for_table, for_weights)
                                  : new_gradients(lookup, for_table, for_weights, recycled_tensor));
    if (bags.pull && !summed) summed = converted(grad_output, sum_type(lookup.type));
  }
  call.for_each([&](std::size_t place) {
    if (const KeyedBags& bags = call.pulled[place]; bags.pull) {
      bags.differentiate(call.lookups[place], grad_output, *summed, gradients[place]);
    } else {
      PlainBags<OnCpu>::differentiate(call.lookups[place], grad_output, gradients[place]);
    }
  });
  TensorList list;
  for (std::size_t place = 0; place < count; ++place) {
    list_gradients(call.lookups[place], gradients[place], list);
  }
  return list;
}

STABLE_TORCH_LIBRARY_IMPL(rankops, CPU, library) {
  library.impl("_pool", TORCH_BOX(&pool));
  library.impl("_pool_backward", TORCH_BOX(&pool_backward));
}

}  // namespace
}  // namespace rankops_torch
