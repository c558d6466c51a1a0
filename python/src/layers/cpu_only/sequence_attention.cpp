// torch.ops.rankops.sequence_attention
#include "../../layer.hpp"

namespace rankops_torch::sequence_attention_layer {

constexpr const char* op = "sequence_attention";

rankops::Weighting weighting_named(const std::string& name) {
  using enum rankops::Weighting;
  return either<rankops::Weighting>("weighting", name, {"softmax", softmax}, {"silu", silu});
}

template <class T>
rankops::IndexView<> indices_if(const OwnTensors<T>& call, const char* name,
                                const OptionalTensor& tensor) {
  return tensor ? call.indices(name, *tensor) : rankops::IndexView<>();
}

std::tuple<Tensor, Tensor> forward(const Tensor& query, const Tensor& key, const Tensor& value,
                                   const Tensor& query_offsets, const OptionalTensor& key_offsets,
                                   const OptionalTensor& candidates, bool causal,
                                   const std::string& weighting, std::optional<double> scale) {
  const Shape shape =
      rankops::sequence_attention_shape(shape_of(query), shape_of(key), shape_of(value));
  Tensor output;
  Tensor log_sums = new_tensor(host, {shape[0], shape[1]}, sum_type(query.scalar_type()));
  run<OnCpu>(op, query, [&]<class T>(OnCpu& on, const OwnTensors<T>& call) {
    const auto sums = call.template write<rankops::SumType<T>>("log_sums", log_sums);
    std::fill_n(sums.data(), sums.size(), 0);  // which a SiLU leaves as they are
    rankops::sequence_attention_forward<T>(
        on.context(), {.query = call.read("query", query),
                       .key = call.read("key", key),
                       .value = call.read("value", value),
                       .query_offsets = call.indices("query_offsets", query_offsets),
                       .key_offsets = indices_if(call, "key_offsets", key_offsets),
                       .candidates = indices_if(call, "candidates", candidates),
                       .output = call.make(output, shape),
                       .log_sums = sums,
                       .causal = causal,
                       .weighting = weighting_named(weighting),
                       .scale = scale});
  });
  return {output, log_sums};
}

std::tuple<Tensor, Tensor, Tensor> backward(
    const Tensor& grad_output, const Tensor& query, const Tensor& key, const Tensor& value,
    const Tensor& query_offsets, const OptionalTensor& key_offsets,
    const OptionalTensor& candidates, const Tensor& output, const Tensor& log_sums, bool causal,
    const std::string& weighting, std::optional<double> scale, bool for_query, bool for_key,
    bool for_value) {
  Tensor grad_query, grad_key, grad_value;
  run<OnCpu>(op, query, [&]<class T>(OnCpu& on, const OwnTensors<T>& call) {
    rankops::sequence_attention_backward<T>(
        on.context(), {.query = call.read("query", query),
                       .key = call.read("key", key),
                       .value = call.read("value", value),
                       .query_offsets = call.indices("query_offsets", query_offsets),
                       .key_offsets = indices_if(call, "key_offsets", key_offsets),
                       .candidates = indices_if(call, "candidates", candidates),
                       .output = call.read("output", output),
                       .log_sums = call.template write<rankops::SumType<T>>("log_sums", log_sums),
                       .grad_output = call.read("grad_output", grad_output),
                       .grad_query = call.make(grad_query, shape_of(query), for_query),
                       .grad_key = call.make(grad_key, shape_of(key), for_key),
                       .grad_value = call.make(grad_value, shape_of(value), for_value),
                       .causal = causal,
                       .weighting = weighting_named(weighting),
                       .scale = scale});
  });
  return {grad_query, grad_key, grad_value};
}

Extents output_shape(const Extents& query, const Extents& key, const Extents& value) {
  return extents_of(rankops::sequence_attention_shape(query, key, value));
}

Extents log_sums_shape(const Extents& query) { return {query.at(0), query.at(1)}; }

[[maybe_unused]] const bool added = add_layer({
    .name = op,
    .forward = {"(Tensor query, Tensor key, Tensor value, Tensor query_offsets, "
                "Tensor? key_offsets=None, Tensor? candidates=None, bool causal=False, "
                "str weighting='softmax', float? scale=None) -> (Tensor output, Tensor log_sums)",
                TORCH_BOX(&forward)},
    .backward = {"(Tensor grad_output, Tensor query, Tensor key, Tensor value, "
                 "Tensor query_offsets, Tensor? key_offsets, Tensor? candidates, Tensor output, "
                 "Tensor log_sums, bool causal, str weighting, float? scale, bool for_query, "
                 "bool for_key, bool for_value) "
                 "-> (Tensor grad_query, Tensor grad_key, Tensor grad_value)",
                 TORCH_BOX(&backward)},
    .shapes = {{"(int[] query, int[] key, int[] value) -> int[]", TORCH_BOX(&output_shape)},
               {"(int[] query) -> int[]", TORCH_BOX(&log_sums_shape)}},
    .autocast = "lower",
});

}  // namespace rankops_torch::sequence_attention_layer
