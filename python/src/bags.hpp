// Pools the bags of any number of tables side by side, and differentiates that. This much is the
// same on both back ends. Include the back end's own header first.
#pragma once

#include "back_end.hpp"

namespace rankops_torch {

/// One table's part in a call. Its bags are those of its first feature, then of its second, and so
/// on. Each feature has `width` columns of the output.
struct Lookup {
  /// What a pass over it moves.
  Index elements() const { return ids.numel() * width; }

  /// Its part of the output or of that's gradient, as [features, batch, width].
  template <class T, class Space>
  rankops::View<T, Space> columns_of(const rankops::View<T, Space>& all) const {
    const Index step = all.stride(1);
    return {all.data() + (all.size() > 0 ? first_column * step : 0),
            {features, all.shape()[0], width},
            {width * step, all.stride(0), step}};
  }

  Tensor table;  // or the handle of a keyed one
  Tensor ids;
  Tensor offsets;
  std::optional<Tensor> weights;
  Index features = 1;
  rankops::Pooling pooling = rankops::Pooling::sum;
  std::optional<Index> padding;  // gets no gradient
  bool reads_padding = false;    // as `nn.Embedding` does
  bool is_sparse = false;        // of a plain table's gradient
  bool creates_rows = false;     // of a keyed table
  Index width = 0;
  ScalarType type{};
  Index first_column = 0;
};

/// `settings` are as `Lookup` in _pooling.py lists them, and `weights` is empty if no table has
/// any.
inline std::vector<Lookup> lookups_of(const TensorList& tables, const TensorList& ids,
                                      const TensorList& offsets,
                                      const std::vector<std::optional<Tensor>>& weights,
                                      const std::vector<Index>& settings) {
  std::vector<Lookup> lookups;
  lookups.reserve(tables.size());
  for (std::size_t at = 0; at < tables.size(); ++at) {
    const auto [features, flags, padding] = numbers_of<3>(settings, at);
    const auto has = [bits = flags](int flag) { return (bits >> flag & 1) != 0; };
    const Tensor& table = tables[at];
    lookups.push_back({.table = table,
                       .ids = flat(ids.at(at)),
                       .offsets = offsets.at(at),
                       .weights = weights.empty() ? std::nullopt : weights.at(at),
                       .features = features,
                       .pooling = has(0) ? rankops::Pooling::mean : rankops::Pooling::sum,
                       .padding = has(1) ? std::optional(padding) : std::nullopt,
                       .reads_padding = has(2),
                       .is_sparse = has(3),
                       .creates_rows = has(4),
                       .width = table.size(table.dim() - 1),
                       .type = table.scalar_type()});
  }
  return lookups;
}

/// Runs body() for one of a call's tables. If there are several, an error names its place.
template <std::invocable Body>
void for_table(const std::vector<Lookup>& lookups, std::size_t place, const Body& body) {
  if (lookups.size() == 1) return body();
  for_place("table", static_cast<Index>(place), body);
}

/// Makes the output, [batch, total width], and gives each lookup its columns.
inline Tensor new_output(std::vector<Lookup>& lookups) {
  const Lookup& first = lookups.at(0);
  const Index batch = (first.offsets.numel() - 1) / first.features;
  Index columns = 0;
  for (std::size_t place = 0; Lookup & lookup : lookups) {
    for_table(lookups, place++, [&] {
      const Index bags =
          rankops::embedding_bag_shape({0, 0}, shape_of(lookup.ids), shape_of(lookup.offsets))[0];
      if (bags != lookup.features * batch) {
        throw rankops::ShapeError("all features must have one batch size (got " +
                                  std::to_string(bags / lookup.features) + " and " +
                                  std::to_string(batch) + ')');
      }
      if (lookup.type == first.type) return;
      throw rankops::ShapeError(std::string("all tables must have one dtype (got ") +
                                toString(lookup.type) + " and " + toString(first.type) + ')');
    });
    lookup.first_column = std::exchange(columns, columns + lookup.features * lookup.width);
  }
  return new_tensor(first.ids.device(), {batch, columns}, first.type);
}

/// What the backward pass makes for one lookup. What is not wanted is absent.
struct Gradients {
  std::optional<Tensor> rows;    // [1, capacity], of a sparse gradient; or the keys of a keyed one
  std::optional<Tensor> values;  // of the table
  Index count = 0;               // of the rows that a sparse gradient has
  std::optional<Tensor> weights;
};

using NewTensor = Tensor (*)(const Device& device, const Shape& shape, ScalarType type);

/// Has the memory for the gradients of a plain table and of its weights.
inline Gradients new_gradients(const Lookup& lookup, bool for_table, bool for_weights,
                               NewTensor new_sparse_values = new_tensor) {
  const Device device = lookup.ids.device();
  Gradients gradients;
  if (for_weights) gradients.weights = new_tensor(device, shape_of(lookup.ids), lookup.type);
  if (!for_table) return gradients;
  if (lookup.is_sparse) {
    const Index rows = std::min(lookup.table.size(0), lookup.ids.numel());
    gradients.rows = new_tensor(device, {1, rows}, ScalarType::Long);
    gradients.values = new_sparse_values(device, {rows, lookup.width}, lookup.type);
  } else {
    gradients.values = new_tensor(device, shape_of(lookup.table), lookup.type);
    prefer_huge_pages(*gradients.values);
  }
  return gradients;
}

/// Appends the gradients that there are, as Python takes them: a plain table's as one tensor, a
/// keyed table's as its keys and its values, and then that of the weights.
inline void list_gradients(const Lookup& lookup, const Gradients& gradients, TensorList& list) {
  const auto& [rows, values, count, weights] = gradients;
  if (rows && is_handle(lookup.table)) {
    list.insert(list.end(), {*rows, *values});
  } else if (rows) {
    list.push_back(call_aten(
        "aten::_sparse_coo_tensor_with_dims_and_tensors", Index{1}, Index{1}, lookup.table.sizes(),
        front_of(*rows, {1, count}), front_of(*values, {count, lookup.width}),
        std::optional(lookup.type), std::optional(torch::headeronly::Layout::Sparse),
        std::optional(values->device()), std::nullopt, /*is_coalesced=*/std::optional(true)));
  } else if (values) {
    list.push_back(*values);
  }
  if (weights) list.push_back(*weights);
}

template <BackEnd B>
struct PlainBags {
  template <class T>
  using Call = Tensors<T, typename B::Space>;

  static constexpr const char* op = "rankops_torch";

  static void pool(const Lookup& lookup, const Tensor& output) {
    run<B>(op, lookup.table, [&]<class T>(B& on, const Call<T>& call) {
      rankops::embedding_bag_forward<T>(
          on.context(), {.table = call.read("weight", lookup.table),
                         .ids = call.indices("input", lookup.ids),
                         .offsets = call.indices("offsets", lookup.offsets),
                         .weights = call.read("per_sample_weights", lookup.weights),
                         .output = lookup.columns_of(call.write("input", output)),
                         .pooling = lookup.pooling,
                         .padding_id = lookup.reads_padding ? std::nullopt : lookup.padding});
      on.report_faults();
    });
  }

  /// Fills what `new_gradients` has made.
  static void differentiate(const Lookup& lookup, const Tensor& grad_output, Gradients& gradients) {
    if (!gradients.values && !gradients.weights) return;
    run<B>(op, lookup.table, [&]<class T>(B& on, const Call<T>& call) {
      const auto with_inputs = [&](auto args) {
        args.table = call.read("weight", lookup.table);
        args.ids = call.indices("input", lookup.ids);
        args.offsets = call.indices("offsets", lookup.offsets);
        args.weights = call.read("per_sample_weights", lookup.weights);
        args.grad_output = lookup.columns_of(call.read("grad_output", grad_output));
        args.grad_weights = call.write("grad_weights", gradients.weights);
        args.pooling = lookup.pooling;
        args.padding_id = lookup.padding;
        return args;
      };
      if (gradients.rows) {
        auto* const rows = static_cast<Index*>(gradients.rows->mutable_data_ptr());
        gradients.count = sparse_backward(
            on, with_inputs(rankops::EmbeddingBagBackwardSparseArgs<T, typename B::Space>{
                    .rows = {rows, {gradients.rows->numel()}},
                    .grad_rows = call.write("grad", gradients.values)}));
      } else {
        rankops::embedding_bag_backward<T>(
            on.context(), with_inputs(rankops::EmbeddingBagBackwardArgs<T, typename B::Space>{
                              .grad_table = call.write("grad", gradients.values)}));
      }
    });
  }

 private:
  /// Returns how many rows it has written.
  template <class T, class Space>
  static Index sparse_backward(B& on, rankops::EmbeddingBagBackwardSparseArgs<T, Space> args) {
    if constexpr (std::same_as<Space, rankops::Host>) {
      return rankops::embedding_bag_backward_sparse<T>(on.context(), args);
    } else {
      const Tensor count = new_tensor(on.device(), {1}, ScalarType::Long);
      args.count = {static_cast<Index*>(count.mutable_data_ptr()), {1}};
      rankops::embedding_bag_backward_sparse<T>(on.context(), args);
      return *static_cast<const Index*>(torch::stable::to(count, host).const_data_ptr());
    }
  }
};

}  // namespace rankops_torch
