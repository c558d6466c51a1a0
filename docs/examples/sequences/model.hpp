// A model that scores candidates by attention over a user's history.
//
//   e = the token's row                     z = layer_norm(e) · W + P[position]
//   a = attention(z's query, key, value)    logit = (a ⊙ e) · w + c
#pragma once

#include <rankops/rankops.hpp>

#include "histories.hpp"

namespace sequences {

using namespace rankops;

inline constexpr Index width = 64, key_width = 8, projected = 2 * key_width + width;

/// All dense weights, or their gradients, as views of one flat buffer.
template <class T>
struct Dense {
  static constexpr Index size = (width + longest_history + 1) * projected + 3 * width + 1;

  explicit Dense(T* flat) {
    const auto next = [&](const Shape& shape) {
      const View<T> view(flat, shape);
      flat += view.size();
      return view;
    };
    projection = next({1, width, projected});
    positions = next({longest_history + 1, projected});
    norm_weight = next({width});
    norm_bias = next({width});
    head = next({1, width, 1});
    head_bias = next({1, 1});
  }

  View<T> projection, positions, norm_weight, norm_bias, head, head_bias;
};

/// The value starts as the normalised row itself, and a candidate's query as all ones.
inline AlignedVector<float> first_weights(Random& random) {
  AlignedVector<float> flat(Dense<float>::size);
  const Dense dense(flat.data());
  std::uniform_real_distribution<float> small(-0.05F, 0.05F);
  for (Index row = 0; row < width; ++row) {
    float* const own = dense.projection.data() + row * projected;
    std::generate_n(own, 2 * key_width, [&] { return small(random); });
    own[2 * key_width + row] = 1;
  }
  std::fill_n(dense.positions.data(), key_width, 1.F);
  std::fill_n(dense.norm_weight.data(), width, 1.F);
  std::fill_n(dense.head.data(), width, 0.3F);
  *dense.head_bias.data() = -3;
  return flat;
}

/// What flows through the model for each token, or its gradient.
class Tokens {
 public:
  /// It keeps its memory from batch to batch.
  void resize(Index tokens) {
    const auto size = static_cast<std::size_t>(tokens * (4 * width + 2 * projected + 2));
    memory_.resize(std::max(memory_.size(), size));
    float* free = memory_.data();
    const auto take = [&](Index columns) {
      return View<float>(std::exchange(free, free + tokens * columns), {tokens, 1, columns});
    };
    for (View<float>* each : {&rows, &normed, &attended, &gated}) *each = take(width);
    z = take(projected);
    placed = take(projected);
    log_sums = take(1).reshaped({tokens, 1});
    logits = take(1);
    query = z.sliced(2, 0, key_width);
    key = z.sliced(2, key_width, 2 * key_width);
    value = z.sliced(2, 2 * key_width, projected);
  }

  // [tokens, 1 head, columns]
  View<float> rows, normed, placed, z, query, key, value, attended, log_sums, gated, logits;

 private:
  AlignedVector<float> memory_;
};

/// [tokens, 1, columns] as the one slot of a `batch_fc`.
inline View<float> slot(const View<float>& tokens) { return tokens.transposed(0, 1); }

/// A list with an entry for each token, as [tokens, 1].
template <class T>
View<const T> column(const std::vector<T>& list) {
  return {list, {list.size(), 1}};
}

/// From `x.rows` to `x.logits`. A server passes the projection `packed`.
inline void forward(Cpu& cpu, const Dense<const float>& dense, const PackedWeights* packed,
                    const Batch& batch, const Tokens& x) {
  layer_norm_forward(
      cpu,
      {.input = x.rows, .weight = dense.norm_weight, .bias = dense.norm_bias, .output = x.normed});
  c_embedding_forward(
      cpu, {.table = dense.positions, .ids = column(batch.positions), .output = x.placed});
  if (packed != nullptr) {
    packed_fc_forward(cpu, {.input = slot(x.normed),
                            .weight = *packed,
                            .output = slot(x.z),
                            .residual = slot(x.placed)});
  } else {
    batch_fc_forward(cpu,
                     {.input = slot(x.normed), .weight = dense.projection, .output = slot(x.z)});
    activation_forward(cpu, {.input = x.z, .residual = x.placed, .output = x.z});
  }
  sequence_attention_forward(cpu, {.query = x.query,
                                   .key = x.key,
                                   .value = x.value,
                                   .query_offsets = batch.offsets,
                                   .candidates = batch.candidates,
                                   .output = x.attended,
                                   .log_sums = packed != nullptr ? View<float>() : x.log_sums,
                                   .causal = true});
  activation_forward(cpu, {.input = x.attended, .gate = x.rows, .output = x.gated});
  batch_fc_forward(cpu, {.input = slot(x.gated),
                         .weight = dense.head,
                         .bias = dense.head_bias,
                         .output = slot(x.logits)});
}

/// Fills `grad.rows` and `grad_dense` with the gradients of the summed loss, and returns that.
inline double backward(Cpu& cpu, const Dense<const float>& dense, const Batch& batch,
                       const Tokens& x, const Dense<float>& grad_dense, const Tokens& grad) {
  double loss = 0;
  const Shape each{batch.tokens()};
  logistic_loss(cpu, {.logits = x.logits.reshaped(each),
                      .labels = batch.labels,
                      .weights = batch.weights,
                      .loss = {&loss, {1}},
                      .grad_logits = grad.logits.reshaped(each)});
  batch_fc_backward(cpu, {.input = slot(x.gated),
                          .weight = dense.head,
                          .grad_output = slot(grad.logits),
                          .grad_input = slot(grad.gated),
                          .grad_weight = grad_dense.head,
                          .grad_bias = grad_dense.head_bias});
  activation_backward(cpu, {.input = x.attended,
                            .gate = x.rows,
                            .grad_output = grad.gated,
                            .grad_input = grad.attended,
                            .grad_gate = grad.rows});
  sequence_attention_backward(cpu, {.query = x.query,
                                    .key = x.key,
                                    .value = x.value,
                                    .query_offsets = batch.offsets,
                                    .candidates = batch.candidates,
                                    .output = x.attended,
                                    .log_sums = x.log_sums,
                                    .grad_output = grad.attended,
                                    .grad_query = grad.query,
                                    .grad_key = grad.key,
                                    .grad_value = grad.value,
                                    .causal = true});
  c_embedding_backward(
      cpu,
      {.ids = column(batch.positions), .grad_output = grad.z, .grad_table = grad_dense.positions});
  batch_fc_backward(cpu, {.input = slot(x.normed),
                          .weight = dense.projection,
                          .grad_output = slot(grad.z),
                          .grad_input = slot(grad.normed),
                          .grad_weight = grad_dense.projection});
  layer_norm_backward(cpu, {.input = x.rows,
                            .weight = dense.norm_weight,
                            .grad_output = grad.normed,
                            .grad_input = add_to(grad.rows),
                            .grad_weight = grad_dense.norm_weight,
                            .grad_bias = grad_dense.norm_bias});
  return loss;
}

}  // namespace sequences
