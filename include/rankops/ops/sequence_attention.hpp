// Attention within sequences that lie one after another, without padding: arguments and shape
// rules.
#pragma once

#include <cmath>
#include <optional>

#include "rankops/core/element.hpp"
#include "rankops/ops/packed_fc.hpp"

namespace rankops {

/// How the scores, scale · query · key, become the weights of the values.
enum class Weighting : std::uint8_t {
  softmax,
  silu  ///< each weight is the SiLU of its score, as in HSTU
};

/// Queries stand at the end of their keys: of q queries and k keys, query i has the position
/// k − q + i, which may be negative.
template <class T = float, MemorySpace Space = Host>
struct SequenceAttentionForwardArgs {
  View<const T, Space> query{};      ///< [Nq, H, D]
  View<const T, Space> key{};        ///< [Nk, H, D]
  View<const T, Space> value{};      ///< [Nk, H, E]
  IndexView<Space> query_offsets{};  ///< [B + 1], from 0 to Nq
  IndexView<Space> key_offsets{};    ///< [B + 1], from 0 to Nk; the queries' if absent
  /// [B], optional. The last so many keys of a sequence are each seen only by the query at their
  /// own position.
  IndexView<Space> candidates{};
  View<T, Space> output{};             ///< [Nq, H, E]
  View<SumType<T>, Space> log_sums{};  ///< [Nq, H], optional; for the backward pass of a softmax
  bool causal = false;                 ///< a query sees no key after its own position
  Weighting weighting = Weighting::softmax;
  std::optional<double> scale{};             ///< 1 / √D if not given
  Precision precision = Precision::float32;  ///< `bfloat16` allows factors to be rounded to bf16
};

template <class T = float, MemorySpace Space = Host>
struct SequenceAttentionBackwardArgs {
  View<const T, Space> query{};
  View<const T, Space> key{};
  View<const T, Space> value{};
  IndexView<Space> query_offsets{};
  IndexView<Space> key_offsets{};
  IndexView<Space> candidates{};
  View<const T, Space> output{};             ///< of the forward pass; a softmax needs it
  View<const SumType<T>, Space> log_sums{};  ///< likewise
  View<const T, Space> grad_output{};        ///< [Nq, H, E]
  Grad<T, Space> grad_query{};               ///< [Nq, H, D], optional
  Grad<T, Space> grad_key{};                 ///< [Nk, H, D], optional
  Grad<T, Space> grad_value{};               ///< [Nk, H, E], optional
  bool causal = false;
  Weighting weighting = Weighting::softmax;
  std::optional<double> scale{};
};

namespace detail {

constexpr Shape attended_shape(const char* op, const Shape& query, const Shape& key,
                               const Shape& value) {
  require(query.ndim() == 3, op, "query must have 3 axes, [Nq, H, D]", "query", query);
  require(key.ndim() == 3 && matches(key[1], query[1]) && matches(key[2], query[2]), op,
          "key must have shape [Nk, H, D], with the heads and the width of query", "key", key,
          "query", query);
  const Index heads = known(query[1], key[1]);
  require(value.ndim() == 3 && matches(value[0], key[0]) && matches(value[1], heads), op,
          "value must have shape [Nk, H, E], with the rows and the heads of key", "value", value,
          "key", key);
  return {query[0], known(heads, value[1]), value[2]};
}

}  // namespace detail

/// The output's shape, [Nq, H, E]. That of `log_sums` is its first two axes.
constexpr Shape sequence_attention_shape(const Shape& query, const Shape& key, const Shape& value) {
  return detail::attended_shape("sequence_attention", query, key, value);
}

namespace detail {

/// The rules that both passes share. Returns the output's shape.
template <class Args>
Shape check_sequences(const char* op, const Args& args) {
  const Shape output = attended_shape(op, args.query.shape(), args.key.shape(), args.value.shape());
  const Shape& offsets = args.query_offsets.shape();
  require(offsets.ndim() == 1 && offsets[0] > 0, op, "query_offsets must have shape [B + 1]",
          "query_offsets", offsets);
  if (args.key_offsets.present()) {
    require(args.key_offsets.shape() == offsets, op,
            "key_offsets must have the shape of query_offsets", "key_offsets",
            args.key_offsets.shape(), "query_offsets", offsets);
  } else {
    require(args.key.shape()[0] == output[0], op,
            "without key_offsets, key must have as many rows as query", "key", args.key.shape(),
            "query", args.query.shape());
  }
  require(!args.candidates.present() || args.candidates.shape() == Shape{offsets[0] - 1}, op,
          "candidates must have shape [B], with one entry fewer than query_offsets", "candidates",
          args.candidates.shape(), "query_offsets", offsets);
  check_shape(op, "output", args.output, output);
  check_shape(op, "log_sums", args.log_sums, {output[0], output[1]});
  require(args.weighting <= Weighting::silu, op, "weighting must be one of Weighting's enumerators",
          "weighting", static_cast<int>(args.weighting));
  using Real = std::remove_cvref_t<decltype(*args.log_sums.data())>;
  const double scale = args.scale.value_or(1);
  require(std::abs(scale) <= RealLimits<Real>::largest, op, "scale must be finite", "scale", scale);
  return output;
}

template <class Args>
double scale_of(const Args& args) {
  return args.scale.value_or(1 / std::sqrt(static_cast<double>(greater(args.query.shape()[2], 1))));
}

template <class T, class Space>
void check(const char* op, const SequenceAttentionForwardArgs<T, Space>& args) {
  check_operands(op, {{Role::input, "query", args.query},
                      {Role::input, "key", args.key},
                      {Role::input, "value", args.value},
                      {Role::input, "query_offsets", args.query_offsets},
                      {Role::optional_input, "key_offsets", args.key_offsets},
                      {Role::optional_input, "candidates", args.candidates},
                      {Role::output, "output", args.output},
                      {Role::optional_output, "log_sums", args.log_sums}});
  check_sequences(op, args);
  require(args.precision == Precision::float32 || args.precision == Precision::bfloat16, op,
          "precision must be Precision::float32 or Precision::bfloat16", "precision",
          static_cast<int>(args.precision));
}

template <class T, class Space>
void check(const char* op, const SequenceAttentionBackwardArgs<T, Space>& args) {
  const Role kept = args.weighting == Weighting::softmax ? Role::input : Role::optional_input;
  check_operands(op, {{Role::input, "query", args.query},
                      {Role::input, "key", args.key},
                      {Role::input, "value", args.value},
                      {Role::input, "query_offsets", args.query_offsets},
                      {Role::optional_input, "key_offsets", args.key_offsets},
                      {Role::optional_input, "candidates", args.candidates},
                      {kept, "output", args.output},
                      {kept, "log_sums", args.log_sums},
                      {Role::input, "grad_output", args.grad_output},
                      {Role::optional_output, "grad_query", args.grad_query},
                      {Role::optional_output, "grad_key", args.grad_key},
                      {Role::optional_output, "grad_value", args.grad_value}});
  check_shape(op, "grad_output", args.grad_output, check_sequences(op, args));
  check_shape(op, "grad_query", args.grad_query.view(), args.query.shape());
  check_shape(op, "grad_key", args.grad_key.view(), args.key.shape());
  check_shape(op, "grad_value", args.grad_value.view(), args.value.shape());
}

}  // namespace detail
}  // namespace rankops
