// Declares the operators that both back ends have, and lets the Python side call the shape helpers.
#include <torch/csrc/stable/library.h>

#include <optional>
#include <rankops/ops/batch_fc.hpp>
#include <rankops/ops/c_embedding.hpp>
#include <rankops/ops/rank_attention.hpp>
#include <rankops/ops/unzip.hpp>
#include <string>
#include <vector>

#include "layer.hpp"

namespace {

using rankops_torch::Extents;
using rankops_torch::extents_of;

std::string layer_list() { return rankops_torch::layer_list(); }

Extents batch_fc_shape(const Extents& input, const Extents& weight, const Extents& bias) {
  return extents_of(rankops::batch_fc_shape(input, weight, bias));
}

Extents rank_attention_shape(const Extents& input, const Extents& offset, const Extents& param) {
  return extents_of(rankops::rank_attention_shape(input, offset, param).output);
}

/// Whether an activation's derivative is taken from the sums before it, and not from its output.
bool needs_sums(const std::string& activation) {
  return rankops::detail::kept_by(rankops_torch::activation_named(activation)) ==
         rankops::detail::Kept::pre_activation;
}

Extents unzip_shape(const Extents& input, const Extents& lod, const Extents& len) {
  return extents_of(rankops::unzip_shape(input, lod, len.at(0)));
}

Extents c_embedding_shape(const Extents& table, const Extents& ids) {
  return extents_of(rankops::c_embedding_shape(table, ids));
}

/// Also refuses settings that a step would refuse.
Extents state_shape(const std::string& name, const std::vector<double>& settings,
                    const Extents& table) {
  return std::visit(
      [&](const auto& optimizer) { return extents_of(rankops::state_shape(optimizer, table)); },
      rankops_torch::checked_optimizer(name, settings));
}

STABLE_TORCH_LIBRARY(rankops, library) {
  library.def(
      "batch_fc(Tensor input, Tensor weight, Tensor? bias=None, str activation='none') -> Tensor");
  library.def(
      "rank_attention(Tensor input, Tensor rank_offset, Tensor rank_param, str activation='none') "
      "-> Tensor");
  library.def("unzip(Tensor input, Tensor lod, SymInt? len=None, bool truncate=False) -> Tensor");
  library.def(
      "c_embedding(Tensor table, Tensor ids, SymInt start_index=0, SymInt vocab_size=-1, "
      "str bad_ids='error') -> Tensor");

  library.def(
      "_batch_fc_with_sums(Tensor input, Tensor weight, Tensor? bias, str activation) -> (Tensor, "
      "Tensor)");
  library.def(
      "_rank_attention_with_sums(Tensor input, Tensor rank_offset, Tensor rank_param, str "
      "activation) -> (Tensor, Tensor)");
  library.def(
      "_batch_fc_backward(Tensor grad_output, Tensor input, Tensor weight, Tensor? kept, str "
      "activation, bool for_input, bool for_weight, bool for_bias) -> (Tensor, Tensor, Tensor)");
  library.def(
      "_rank_attention_backward(Tensor grad_output, Tensor input, Tensor rank_offset, Tensor "
      "rank_param, Tensor? kept, str activation, bool for_input, bool for_param) -> (Tensor, "
      "Tensor)");
  library.def("_needs_sums(str activation) -> bool");
  library.def(
      "_unzip_backward(Tensor grad_output, SymInt[] input_shape, Tensor lod, bool truncate) "
      "-> Tensor");
  library.def(
      "_c_embedding_backward(Tensor grad_output, SymInt[] table_shape, Tensor ids, "
      "SymInt start_index, SymInt vocab_size, str bad_ids) -> Tensor");

  // bags.hpp and steps.hpp describe the arguments of these three.
  library.def(
      "_pool(Tensor[] tables, Tensor[] ids, Tensor[] offsets, Tensor?[] weights, int[] settings, "
      "int[] group) -> (Tensor, Tensor)");
  library.def("_pool_backward(Tensor call, Tensor grad_output, bool[] wanted) -> Tensor[]");
  library.def(
      "_step(str optimizer, float[] settings, Tensor(a!)[] weights, Tensor(b!)[] states, "
      "Tensor[] grads, int[] numbers, Tensor[] tables, Tensor[] keyed_grads, int[] keyed_numbers, "
      "int[] group) -> ()");

  library.def("_layer_list() -> str");
  library.def("_state_shape(str optimizer, float[] settings, int[] table) -> int[]");
  library.def("_batch_fc_shape(int[] input, int[] weight, int[] bias) -> int[]");
  library.def("_rank_attention_shape(int[] input, int[] rank_offset, int[] rank_param) -> int[]");
  library.def("_unzip_shape(int[] input, int[] lod, int[] len) -> int[]");
  library.def("_c_embedding_shape(int[] table, int[] ids) -> int[]");
}

STABLE_TORCH_LIBRARY_IMPL(rankops, CompositeExplicitAutograd, library) {
  library.impl("_layer_list", TORCH_BOX(&layer_list));
  library.impl("_state_shape", TORCH_BOX(&state_shape));
  library.impl("_needs_sums", TORCH_BOX(&needs_sums));
  library.impl("_batch_fc_shape", TORCH_BOX(&batch_fc_shape));
  library.impl("_rank_attention_shape", TORCH_BOX(&rank_attention_shape));
  library.impl("_unzip_shape", TORCH_BOX(&unzip_shape));
  library.impl("_c_embedding_shape", TORCH_BOX(&c_embedding_shape));
}

}  // namespace
