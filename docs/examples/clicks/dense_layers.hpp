// The click model from its embeddings to its loss, with the backward pass chained by hand.
//
// Each rank holds its shard of the FC's output columns. The rest is replicated, and all ranks of
// the communicator see the same batch.
#pragma once

#include <numeric>

#include "tensors.hpp"

namespace clicks {

inline constexpr Index slots = 2;  // query and document
inline constexpr Index width = 8;

// A row of features: both slots' outputs, the history, a constant 1, and then the attention.
inline constexpr Index history_at = slots * width;
inline constexpr Index attention_at = history_at + 3;
inline constexpr Index feature_count = attention_at + width;

/// Zeroes `target` wherever some columns of the features are not positive: a ReLU when the target
/// is the features, and its backward pass when it is their gradient.
template <class T>
struct Relu {
  const T* features;
  T* target;
  Index first_column;
  Index columns;

  CLICKS_ON_MACHINE void operator()(Index cell) const {
    const Index at = cell / columns * feature_count + first_column + cell % columns;
    target[at] = features[at] > 0 ? target[at] : 0;
  }
};

template <class T>
struct SetConstant {
  T* features;

  CLICKS_ON_MACHINE void operator()(Index row) const {
    features[row * feature_count + attention_at - 1] = 1;
  }
};

/// Each row's binary cross-entropy, and the gradient of their sum times `share`.
template <class T>
struct CrossEntropy {
  const T* logits;
  const T* clicks;
  T share;
  double* losses;
  T* grad_logits;

  CLICKS_ON_MACHINE void operator()(Index row) const {
    const double logit = logits[row];
    losses[row] =
        std::fmax(logit, 0.0) + std::log1p(std::exp(-std::fabs(logit))) - logit * clicks[row];
    grad_logits[row] = static_cast<T>(1 / (1 + std::exp(-logit)) - clicks[row]) * share;
  }
};

template <class T, rankops::Communicator<Machine::Context> Comm>
class DenseLayers {
 private:
  Machine& machine_;
  Comm& comm_;

 public:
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
    using namespace rankops;
    auto& context = machine_.context;
    const Index n = items.count;
    const auto features = features_.resized({n, feature_count});
    const auto own_hidden = own_hidden_.resized({slots, n, own_columns.size});
    const auto rank_offset = rank_offset_.resized({n, 2 * max_position + 1});

    batch_fc_forward<T>(context, {.input = embedded,
                                  .weight = fc_weight.value.view(),
                                  .bias = fc_bias.value.view(),
                                  .output = own_hidden});
    c_concat_forward<T>(context, comm_, {.input = own_hidden, .output = hidden_of(features)});
    relu(features, 0, history_at);

    unzip_forward<T>(context, {.input = items.history,
                               .lod = items.history_lod,
                               .output = features.sliced(1, history_at, history_at + 2)});
    machine_.for_each(n, SetConstant<T>{features.data()});

    build_rank_offset(context,
                      {.page = items.page, .position = items.position, .rank_offset = rank_offset});
    rank_attention_forward<T>(context, {.input = features.sliced(1, 0, attention_at),
                                        .rank_offset = rank_offset,
                                        .rank_param = attention.value.view(),
                                        .output = features.sliced(1, attention_at, feature_count)});
    relu(features, attention_at, feature_count);

    batch_fc_forward<T>(context, {.input = features.reshaped({1, n, feature_count}),
                                  .weight = head_weight.value.view(),
                                  .bias = head_bias.value.view(),
                                  .output = logits.resized({1, n, 1})});
    machine_.for_each(
        n, CrossEntropy<T>{logits.view().data(), items.click.data(), 1 / static_cast<T>(batch_rows),
                           losses_.resized({n}).data(), grad_logits_.resized({1, n, 1}).data()});
    const std::vector<double> losses = losses_.values();
    return std::accumulate(losses.begin(), losses.end(), 0.0);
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

    relu(grad_features, attention_at, feature_count);
    rank_attention_backward<T>(context,
                               {.input = features.sliced(1, 0, attention_at),
                                .rank_offset = rank_offset_.view(),
                                .rank_param = attention.value.view(),
                                .grad_output = grad_features.sliced(1, attention_at, feature_count),
                                .grad_input = add_to(grad_features.sliced(1, 0, attention_at)),
                                .grad_rank_param = attention.grad.view()});

    // Every rank computed the same loss, so the upstream gradient is replicated.
    relu(grad_features, 0, history_at);
    const auto grad_hidden = grad_hidden_.resized(own_hidden_.view().shape());
    c_concat_backward<T>(context, comm_,
                         {.grad_output = hidden_of(grad_features), .grad_input = grad_hidden});
    batch_fc_backward<T>(context, {.input = embedded,
                                   .weight = fc_weight.value.view(),
                                   .grad_output = grad_hidden,
                                   .grad_input = grad_embedded,
                                   .grad_weight = fc_weight.grad.view(),
                                   .grad_bias = fc_bias.grad.view()});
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

  void relu(const View<T>& target, Index begin, Index end) {
    machine_.for_each(target.shape()[0] * (end - begin),
                      Relu<T>{features_.view().data(), target.data(), begin, end - begin});
  }

  Tensor<std::int32_t> rank_offset_{machine_};
  Tensor<double> losses_{machine_};
  Tensor<T> own_hidden_{machine_}, features_{machine_};
  Tensor<T> grad_hidden_{machine_}, grad_features_{machine_}, grad_logits_{machine_};
};

}  // namespace clicks
