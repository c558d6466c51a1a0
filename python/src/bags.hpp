// What the modules do with bags, written once for both back ends. Include the back end's own header
// first.
#pragma once

#include "back_end.hpp"
#include "names.hpp"

namespace rankops_torch {

template <BackEnd B>
struct BagOperators {
  template <class T>
  using Call = Tensors<T, typename B::Space>;

  static Tensor pool(const Tensor& table, const Tensor& ids, const Tensor& offsets,
                     const std::optional<Tensor>& weights, const std::string& mode,
                     std::optional<Index> padding_id) {
    const Shape shape =
        rankops::embedding_bag_shape(shape_of(table), shape_of(ids), shape_of(offsets));
    Tensor output;
    run<B>("EmbeddingBag", table, [&]<class T>(B& on, const Call<T>& call) {
      rankops::embedding_bag_forward<T>(on.context(),
                                        {.table = call.read("weight", table),
                                         .ids = call.indices("input", ids),
                                         .offsets = call.indices("offsets", offsets),
                                         .weights = call.read("per_sample_weights", weights),
                                         .output = call.make(output, shape),
                                         .pooling = pooling_named(mode),
                                         .padding_id = padding_id});
      on.report_faults();
    });
    return output;
  }

  /// The gradient of the weights of a sum.
  static Tensor weights_backward(const Tensor& table, const Tensor& ids, const Tensor& offsets,
                                 std::optional<Index> padding_id, const Tensor& grad_output) {
    Tensor grad_weights;
    run<B>("EmbeddingBag", table, [&]<class T>(B& on, const Call<T>& call) {
      rankops::embedding_bag_backward<T>(on.context(),
                                         {.table = call.read("weight", table),
                                          .ids = call.indices("input", ids),
                                          .offsets = call.indices("offsets", offsets),
                                          .grad_output = call.read("grad_output", grad_output),
                                          .grad_weights = call.make(grad_weights, shape_of(ids)),
                                          .padding_id = padding_id});
    });
    return grad_weights;
  }

  static void step(const Tensor& table, const Tensor& state, const Tensor& ids,
                   const Tensor& offsets, const std::optional<Tensor>& weights,
                   const std::string& mode, std::optional<Index> padding_id,
                   const Tensor& grad_output, const std::string& optimizer,
                   const std::vector<double>& settings, Index number, const std::string& rounding) {
    run<B>("EmbeddingBag", table, [&]<class T>(B& on, const Call<T>& call) {
      const rankops::EmbeddingBagUpdateArgs<T, typename B::Space> args{
          .table = call.write("weight", table),
          .state = call.template write<rankops::SumType<T>>("the optimiser's state", state),
          .ids = call.indices("input", ids),
          .offsets = call.indices("offsets", offsets),
          .weights = call.read("per_sample_weights", weights),
          .grad_output = call.read("grad_output", grad_output),
          .pooling = pooling_named(mode),
          .padding_id = padding_id,
          .step = number,
          .rounding = rounding_named(rounding)};
      std::visit(
          [&](const auto& rule) { rankops::embedding_bag_update<T>(on.context(), args, rule); },
          optimizer_named(optimizer, settings));
      on.report_faults();
    });
  }

  static void register_in(auto& library) {
    library.impl("_pool_bags", TORCH_BOX(&pool));
    library.impl("_bag_weights_backward", TORCH_BOX(&weights_backward));
    library.impl("_step_bags", TORCH_BOX(&step));
  }
};

}  // namespace rankops_torch
