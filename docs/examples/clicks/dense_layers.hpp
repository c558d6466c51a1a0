// The click model from its embeddings to its loss, with the backward pass chained by hand.
//
// Each rank holds its shard of the FC's output columns. The rest is replicated, and all ranks of
// the communicator see the same batch.
#pragma once

#include "tensors.hpp"

namespace clicks {

inline constexpr Index slots = 2;  // query and document
inline constexpr Index width = 8;

// A row of features: both slots' outputs, the history, a constant 1, and then the attention.
inline constexpr Index history_at = slots * width;
inline constexpr Index attention_at = history_at + 3;
inline constexpr Index feature_count = attention_at + width;

template <class T>
struct SetConstant {
  T* features;

  CLICKS_ON_MACHINE void operator()(Index row) const {
    features[row * feature_count + attention_at - 1] = 1;
  }
};

template <class T, rankops::Communicator<Machine::Context> Comm>
class DenseLayers {
 private:
  Machine& machine_;
  Comm& comm_;

 public:
  using FcArgs = rankops::BatchFcForwardArgs<T, Machine::Space>;

  DenseLayers(Machine& machine, Comm& comm) : machine_(machine), comm_(comm) {
    randomise(fc_weight.value, 2, [&](Index at) {
      return at / own_columns.size * width + own_columns.start + at % own_columns.size;
    });
    randomise(attention.value, 3, std::identity());
    randomise(head_weight.value, 4, std::identity());
  }

  /// Returns the sum of the items' losses. `embedded` is [slots, N, width]. The gradients will be
  /// those of that sum divided by `batch_rows`.
  double forward(const Items<T>& items, const View<const T>& embedded, Index batch_rows) {
    const auto fc = [&](const FcArgs& args) { rankops::batch_fc_forward(machine_.context, args); };
    return forward(items, embedded, batch_rows, fc, fc);
  }

  /// The same with other ways to run the slots' layer and the last one.
  template <std::invocable<FcArgs> SlotFc, std::invocable<FcArgs> HeadFc>
  double forward(const Items<T>& items, const View<const T>& embedded, Index batch_rows,
                 const SlotFc& slot_fc, const HeadFc& head_fc) {
    using namespace rankops;
    auto& context = machine_.context;
    const Index n = items.count;
    const auto features = features_.resized({n, feature_count});
    const auto own_hidden = own_hidden_.resized({slots, n, own_columns.size});
    const auto rank_offset = rank_offset_.resized({n, 2 * max_position + 1});

    slot_fc(FcArgs{.input = embedded,
                   .weight = fc_weight.value.view(),
                   .bias = fc_bias.value.view(),
                   .output = own_hidden,
                   .activation = Activation::relu});
    c_concat_forward<T>(context, comm_, {.input = own_hidden, .output = hidden_of(features)});

    unzip_forward<T>(context, {.input = items.history,
                               .lod = items.history_lod,
                               .output = features.sliced(1, history_at, history_at + 2)});
    machine_.for_each(n, SetConstant<T>{features.data()});

    build_rank_offset(context,
                      {.page = items.page, .position = items.position, .rank_offset = rank_offset});
    rank_attention_forward<T>(context, {.input = features.sliced(1, 0, attention_at),
                                        .rank_offset = rank_offset,
                                        .rank_param = attention.value.view(),
                                        .output = features.sliced(1, attention_at, feature_count),
                                        .activation = Activation::relu});

    head_fc(FcArgs{.input = features.reshaped({1, n, feature_count}),
                   .weight = head_weight.value.view(),
                   .bias = head_bias.value.view(),
                   .output = logits.resized({1, n, 1})});
    clicks_ = items.click.reshaped({1, n, 1});
    logistic_loss<T>(context, {.logits = logits.view(),
                               .labels = clicks_,
                               .loss = loss_.view(),
                               .grad_logits = grad_logits_.resized({1, n, 1}),
                               .scale = 1 / static_cast<double>(batch_rows)});
    return loss_.values()[0] * static_cast<double>(batch_rows);
  }

  /// After `forward`. Adds the items' scores to the counts for the AUC.
  void count_scores(const View<Index>& counts) {
    rankops::count_scores<T>(machine_.context,
                             {.logits = logits.view(), .labels = clicks_, .counts = counts});
  }

  /// After `forward`. Writes every parameter's gradient, and that of `embedded`.
  void backward(const View<const T>& embedded, const View<T>& grad_embedded) {
    using namespace rankops;
    auto& context = machine_.context;
    const auto features = features_.view();
    const Index n = features.shape()[0];
    const auto grad_features = grad_features_.resized(features.shape());
    batch_fc_backward<T>(context, {.input = features.reshaped({1, n, feature_count}),
                                   .weight = head_weight.value.view(),
                                   .grad_output = grad_logits_.view(),
                                   .grad_input = grad_features.reshaped({1, n, feature_count}),
                                   .grad_weight = head_weight.grad.view(),
                                   .grad_bias = head_bias.grad.view()});

    rank_attention_backward<T>(context,
                               {.input = features.sliced(1, 0, attention_at),
                                .rank_offset = rank_offset_.view(),
                                .rank_param = attention.value.view(),
                                .grad_output = grad_features.sliced(1, attention_at, feature_count),
                                .grad_input = add_to(grad_features.sliced(1, 0, attention_at)),
                                .grad_rank_param = attention.grad.view(),
                                .activation = Activation::relu,
                                .output = features.sliced(1, attention_at, feature_count)});

    // Every rank computed the same loss, so the upstream gradient is replicated.
    const auto grad_hidden = grad_hidden_.resized(own_hidden_.view().shape());
    c_concat_backward<T>(context, comm_,
                         {.grad_output = hidden_of(grad_features), .grad_input = grad_hidden});
    batch_fc_backward<T>(context, {.input = embedded,
                                   .weight = fc_weight.value.view(),
                                   .grad_output = grad_hidden,
                                   .grad_input = grad_embedded,
                                   .grad_weight = fc_weight.grad.view(),
                                   .grad_bias = fc_bias.grad.view(),
                                   .activation = Activation::relu,
                                   .output = own_hidden_.view()});
    // Each rank's columns gave only a part of the input's gradient.
    all_reduce_sum<T>(context, comm_, {.input = grad_embedded, .output = grad_embedded});
  }

  void update(const Optimizer& optimizer) {
    for (const Parameter<T>* parameter : parameters()) {
      rankops::update_dense<T>(machine_.context,
                               {.table = parameter->value.view(),
                                .state = parameter->state.view(),
                                .grad = parameter->grad.view()},
                               optimizer);
    }
  }

  std::array<Parameter<T>*, 5> parameters() {
    return {&fc_weight, &fc_bias, &attention, &head_weight, &head_bias};
  }

  rankops::Shard own_columns = rankops::shard_of(width, comm_.size(), comm_.rank());
  Parameter<T> fc_weight{machine_, {slots, width, own_columns.size}};
  Parameter<T> fc_bias{machine_, {slots, own_columns.size}};
  Parameter<T> attention{machine_, {attention_at * max_position * max_position, width}};
  Parameter<T> head_weight{machine_, {1, feature_count, 1}};
  Parameter<T> head_bias{machine_, {1, 1}};
  Tensor<T> logits{machine_};

 private:
  /// The first columns of the features, seen as [slots, N, width].
  static View<T> hidden_of(const View<T>& features) {
    return features.sliced(1, 0, history_at)
        .reshaped({features.shape()[0], slots, width})
        .transposed(0, 1);
  }

  Tensor<std::int32_t> rank_offset_{machine_};
  View<const T> clicks_;
  Tensor<double> loss_{machine_, {1}};
  Tensor<T> own_hidden_{machine_}, features_{machine_};
  Tensor<T> grad_hidden_{machine_}, grad_features_{machine_}, grad_logits_{machine_};
};

}  // namespace clicks
