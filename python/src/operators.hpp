// The operators, written once for both back ends. Include the back end's own header first.
#pragma once

#include <string>
#include <tuple>
#include <vector>

#include "back_end.hpp"
#include "names.hpp"

namespace rankops_torch {

/// The backward passes get indices that their forward passes checked, so they do not wait to
/// report bad ones. They get the one tensor, `kept`, that the activation's derivative needs.
template <BackEnd B>
struct Operators {
  template <class T>
  using Call = Tensors<T, typename B::Space>;

  template <class T>
  static auto make_unless_null(const Call<T>& call, Tensor* result, const Shape& shape) {
    return result != nullptr ? call.make(*result, shape) : rankops::View<T, typename B::Space>();
  }

  /// Gives `sums`, unless that is null, the sums before the activation.
  static Tensor multiply_slots(const Tensor& input, const Tensor& weight,
                               const std::optional<Tensor>& bias, const std::string& activation,
                               Tensor* sums) {
    const Shape shape = rankops::batch_fc_shape(shape_of(input), shape_of(weight));
    Tensor output;
    run<B>("batch_fc", input, [&]<class T>(B& on, const Call<T>& call) {
      rankops::batch_fc_forward<T>(on.context(),
                                   {.input = call.read("input", input),
                                    .weight = call.read("weight", weight),
                                    .bias = call.read("bias", bias),
                                    .output = call.make(output, shape),
                                    .activation = activation_named(activation),
                                    .pre_activation = make_unless_null(call, sums, shape)});
    });
    return output;
  }

  static Tensor batch_fc(const Tensor& input, const Tensor& weight,
                         const std::optional<Tensor>& bias, const std::string& activation) {
    return multiply_slots(input, weight, bias, activation, nullptr);
  }

  static std::tuple<Tensor, Tensor> batch_fc_with_sums(const Tensor& input, const Tensor& weight,
                                                       const std::optional<Tensor>& bias,
                                                       const std::string& activation) {
    Tensor sums;
    const Tensor output = multiply_slots(input, weight, bias, activation, &sums);
    return {output, sums};
  }

  static std::tuple<Tensor, Tensor, Tensor> batch_fc_backward(
      const Tensor& grad_output, const Tensor& input, const Tensor& weight,
      const std::optional<Tensor>& kept, const std::string& activation, bool for_input,
      bool for_weight, bool for_bias) {
    const auto shapes =
        rankops::batch_fc_grad_shape(shape_of(input), shape_of(weight), shape_of(grad_output));
    Tensor grad_input, grad_weight, grad_bias;
    run<B>("batch_fc", grad_output, [&]<class T>(B& on, const Call<T>& call) {
      rankops::batch_fc_backward<T>(
          on.context(), {.input = call.read("input", input),
                         .weight = call.read("weight", weight),
                         .grad_output = call.read("grad_output", grad_output),
                         .grad_input = call.make(grad_input, shapes.grad_input, for_input),
                         .grad_weight = call.make(grad_weight, shapes.grad_weight, for_weight),
                         .grad_bias = call.make(grad_bias, shapes.grad_bias, for_bias),
                         .activation = activation_named(activation),
                         .output = call.read("output", kept),
                         .pre_activation = call.read("pre_activation", kept)});
    });
    return {grad_input, grad_weight, grad_bias};
  }

  static Tensor multiply_pairs(const Tensor& input, const Tensor& rank_offset,
                               const Tensor& rank_param, const std::string& activation,
                               Tensor* sums) {
    const auto shapes =
        rankops::rank_attention_shape(shape_of(input), shape_of(rank_offset), shape_of(rank_param));
    Tensor output;
    run<B>("rank_attention", input, [&]<class T>(B& on, const Call<T>& call) {
      rankops::rank_attention_forward<T>(
          on.context(), {.input = call.read("input", input),
                         .rank_offset = call.indices("rank_offset", rank_offset),
                         .rank_param = call.read("rank_param", rank_param),
                         .output = call.make(output, shapes.output),
                         .activation = activation_named(activation),
                         .pre_activation = make_unless_null(call, sums, shapes.output)});
      on.report_faults();
    });
    return output;
  }

  static Tensor rank_attention(const Tensor& input, const Tensor& rank_offset,
                               const Tensor& rank_param, const std::string& activation) {
    return multiply_pairs(input, rank_offset, rank_param, activation, nullptr);
  }

  static std::tuple<Tensor, Tensor> rank_attention_with_sums(const Tensor& input,
                                                             const Tensor& rank_offset,
                                                             const Tensor& rank_param,
                                                             const std::string& activation) {
    Tensor sums;
    const Tensor output = multiply_pairs(input, rank_offset, rank_param, activation, &sums);
    return {output, sums};
  }

  static std::tuple<Tensor, Tensor> rank_attention_backward(
      const Tensor& grad_output, const Tensor& input, const Tensor& rank_offset,
      const Tensor& rank_param, const std::optional<Tensor>& kept, const std::string& activation,
      bool for_input, bool for_param) {
    const auto shapes = rankops::rank_attention_grad_shape(
        shape_of(input), shape_of(rank_offset), shape_of(rank_param), shape_of(grad_output));
    Tensor grad_input, grad_param;
    run<B>("rank_attention", grad_output, [&]<class T>(B& on, const Call<T>& call) {
      rankops::rank_attention_backward<T>(
          on.context(),
          {.input = call.read("input", input),
           .rank_offset = call.indices("rank_offset", rank_offset),
           .rank_param = call.read("rank_param", rank_param),
           .grad_output = call.read("grad_output", grad_output),
           .grad_input = call.make(grad_input, shapes.grad_input, for_input),
           .grad_rank_param = call.make(grad_param, shapes.grad_rank_param, for_param),
           .activation = activation_named(activation),
           .output = call.read("output", kept),
           .pre_activation = call.read("pre_activation", kept)});
    });
    return {grad_input, grad_param};
  }

  static Tensor unzip(const Tensor& input, const Tensor& lod, std::optional<Index> len,
                      bool truncate) {
    const Shape shape =
        rankops::unzip_shape(shape_of(input), shape_of(lod), len.value_or(rankops::dynamic));
    if (shape[1] == rankops::dynamic) throw rankops::ShapeError("unzip: a flat input needs len");
    Tensor output;
    run<B>("unzip", input, [&]<class T>(B& on, const Call<T>& call) {
      rankops::unzip_forward<T>(on.context(), {.input = call.read("input", input),
                                               .lod = call.indices("lod", lod),
                                               .output = call.make(output, shape),
                                               .truncate = truncate});
      on.report_faults();
    });
    return output;
  }

  static Tensor unzip_backward(const Tensor& grad_output, const std::vector<Index>& input_shape,
                               const Tensor& lod, bool truncate) {
    Tensor grad_input;
    run<B>("unzip", grad_output, [&]<class T>(B& on, const Call<T>& call) {
      rankops::unzip_backward<T>(on.context(),
                                 {.lod = call.indices("lod", lod),
                                  .grad_output = call.read("grad_output", grad_output),
                                  .grad_input = call.make(grad_input, input_shape),
                                  .truncate = truncate});
    });
    return grad_input;
  }

  static Tensor c_embedding(const Tensor& table, const Tensor& ids, Index start_index,
                            Index vocab_size, const std::string& bad_ids) {
    const Shape shape = rankops::c_embedding_shape(shape_of(table), shape_of(ids));
    Tensor output;
    run<B>("c_embedding", table, [&]<class T>(B& on, const Call<T>& call) {
      rankops::c_embedding_forward<T>(on.context(), {.table = call.read("table", table),
                                                     .ids = call.indices("ids", ids),
                                                     .output = call.make(output, shape),
                                                     .start_index = start_index,
                                                     .vocab_size = vocab_size,
                                                     .bad_ids = bad_ids_named(bad_ids)});
      if (bad_ids_named(bad_ids) == rankops::BadIds::error) on.report_faults();
    });
    return output;
  }

  static Tensor c_embedding_backward(const Tensor& grad_output,
                                     const std::vector<Index>& table_shape, const Tensor& ids,
                                     Index start_index, Index vocab_size,
                                     const std::string& bad_ids) {
    Tensor grad_table;
    run<B>("c_embedding", grad_output, [&]<class T>(B& on, const Call<T>& call) {
      rankops::c_embedding_backward<T>(on.context(),
                                       {.ids = call.indices("ids", ids),
                                        .grad_output = call.read("grad_output", grad_output),
                                        .grad_table = call.make(grad_table, table_shape),
                                        .start_index = start_index,
                                        .vocab_size = vocab_size,
                                        .bad_ids = bad_ids_named(bad_ids)});
    });
    return grad_table;
  }

  static void register_in(auto& library) {
    library.impl("batch_fc", TORCH_BOX(&batch_fc));
    library.impl("_batch_fc_with_sums", TORCH_BOX(&batch_fc_with_sums));
    library.impl("_batch_fc_backward", TORCH_BOX(&batch_fc_backward));
    library.impl("rank_attention", TORCH_BOX(&rank_attention));
    library.impl("_rank_attention_with_sums", TORCH_BOX(&rank_attention_with_sums));
    library.impl("_rank_attention_backward", TORCH_BOX(&rank_attention_backward));
    library.impl("unzip", TORCH_BOX(&unzip));
    library.impl("_unzip_backward", TORCH_BOX(&unzip_backward));
    library.impl("c_embedding", TORCH_BOX(&c_embedding));
    library.impl("_c_embedding_backward", TORCH_BOX(&c_embedding_backward));
  }
};

}  // namespace rankops_torch
