// embedding_bag, the pooled lookup in one shard of a table: arguments and rules.
#pragma once

#include <optional>

#include "rankops/ops/bag_rules.hpp"
#include "rankops/ops/c_embedding.hpp"

namespace rankops {

/// Bag b is the sum of the rows of ids[offsets[b] .. offsets[b + 1]), each times its weight.
/// The B bags fill the output's leading axes in row-major order: [B, D], [S, N, D], ...
///
/// With `features`, the bags are F equal groups, and an id of group f lies in [0, features[f, 1])
/// and stands for features[f, 0] + id. An id equal to `padding_id` is skipped. U is T or
/// SumType<T>.
template <class T = float, MemorySpace Space = Host, class U = T>
struct EmbeddingBagForwardArgs {
  View<const T, Space> table{};    ///< [V, D]
  IndexView<Space> ids{};          ///< [n]
  IndexView<Space> offsets{};      ///< [B + 1]
  View<const U, Space> weights{};  ///< [n], optional
  View<U, Space> output{};         ///< [bags..., D]
  Pooling pooling = Pooling::sum;
  Index start_index = 0;
  Index vocab_size = dynamic;
  BadIds bad_ids = BadIds::error;
  IndexView<Space> features{};  ///< [F, 2], optional
  std::optional<Index> padding_id{};
};

template <class T = float, MemorySpace Space = Host>
struct EmbeddingBagBackwardArgs {
  View<const T, Space> table{};        ///< [V, D], required only for grad_weights
  IndexView<Space> ids{};              ///< [n]
  IndexView<Space> offsets{};          ///< [B + 1]
  View<const T, Space> weights{};      ///< [n], optional
  View<const T, Space> grad_output{};  ///< [bags..., D]
  Grad<T, Space> grad_table{};         ///< [V, D], optional
  Grad<T, Space> grad_weights{};       ///< [n], optional
  Pooling pooling = Pooling::sum;
  Index start_index = 0;
  Index vocab_size = dynamic;
  BadIds bad_ids = BadIds::error;
  IndexView<Space> features{};  ///< [F, 2], optional
  std::optional<Index> padding_id{};
};

template <class T = float, MemorySpace Space = Host>
struct EmbeddingBagBackwardSparseArgs {
  View<const T, Space> table{};        ///< [V, D], required only for grad_weights
  IndexView<Space> ids{};              ///< [n]
  IndexView<Space> offsets{};          ///< [B + 1]
  View<const T, Space> weights{};      ///< [n], optional
  View<const T, Space> grad_output{};  ///< [bags..., D]
  View<Index, Space> rows{};           ///< [C], written: the touched rows ascending, then −1
  View<T, Space> grad_rows{};          ///< [C, D], written as far as rows are touched
  Grad<T, Space> grad_weights{};       ///< [n], optional
  Index table_rows = dynamic;          ///< V, required without `table`; C >= min(n, V)
  Pooling pooling = Pooling::sum;
  Index start_index = 0;
  Index vocab_size = dynamic;
  BadIds bad_ids = BadIds::error;
  View<Index, Space> count{};   ///< one element, optional, written: how many rows are touched
  IndexView<Space> features{};  ///< [F, 2], optional
  std::optional<Index> padding_id{};
};

struct EmbeddingBagGradShapes {
  Shape grad_table{};
  Shape grad_weights{};

  constexpr bool operator==(const EmbeddingBagGradShapes&) const = default;
};

namespace detail {

constexpr Shape pooled_shape(const char* op, const Shape& table, const Shape& ids,
                             const Shape& offsets, const Shape& weights) {
  require(table.ndim() == 2, op, "table must have 2 axes, [V, D]", "table", table);
  require(ids.ndim() == 1, op, "ids must have one axis", "ids", ids);
  require(offsets.ndim() == 1 && offsets[0] != 0, op, "offsets must have shape [B + 1]", "offsets",
          offsets);
  require(matches(weights, ids), op, "weights must have one entry for each id", "weights", weights,
          "ids", ids);
  return {offsets[0] == dynamic ? dynamic : offsets[0] - 1, table[1]};
}

/// Whether `shape` is [bags..., D] for the plain output [B, D].
constexpr bool holds_bags(const Shape& shape, const Shape& plain) {
  if (shape.ndim() < 2) return false;
  Index bags = 1;
  for (int axis = 0; axis + 1 < shape.ndim(); ++axis) {
    bags = times("embedding_bag", bags, shape[axis]);
  }
  return matches(bags, plain[0]) && matches(shape.back(), plain[1]);
}

}  // namespace detail

/// The output's plain shape, [B, D].
constexpr Shape embedding_bag_shape(const Shape& table, const Shape& ids, const Shape& offsets,
                                    const Shape& weights = {dynamic}) {
  return detail::pooled_shape("embedding_bag", table, ids, offsets, weights);
}

constexpr EmbeddingBagGradShapes embedding_bag_grad_shape(const Shape& table, const Shape& ids,
                                                          const Shape& offsets,
                                                          const Shape& weights,
                                                          const Shape& grad_output) {
  using namespace detail;
  const Shape output = embedding_bag_shape(table, ids, offsets, weights);
  require(holds_bags(grad_output, output), "embedding_bag",
          "grad_output must have one row of width D for each bag, and offsets need B + 1 entries",
          "grad_output", grad_output, "[B, D]", output);
  return {.grad_table = {table[0], known(table[1], grad_output.back())},
          .grad_weights = known(ids, weights)};
}

constexpr EmbeddingBagGradShapes embedding_bag_grad_shape(const Shape& table, const Shape& ids,
                                                          const Shape& offsets,
                                                          const Shape& grad_output) {
  return embedding_bag_grad_shape(table, ids, offsets, {dynamic}, grad_output);
}

namespace detail {

template <class Args>
Shape weights_shape(const Args& args) {
  return args.weights.present() ? args.weights.shape() : Shape{dynamic};
}

template <class T, class Space, class U>
BagRules check(const EmbeddingBagForwardArgs<T, Space, U>& args, bool strict) {
  constexpr const char* op = "embedding_bag_forward";
  check_operands(op, {{Role::input, "table", args.table},
                      {Role::input, "ids", args.ids},
                      {Role::input, "offsets", args.offsets},
                      {Role::optional_input, "weights", args.weights},
                      {Role::output, "output", args.output},
                      {Role::optional_input, "features", args.features}});
  const Shape plain = embedding_bag_shape(args.table.shape(), args.ids.shape(),
                                          args.offsets.shape(), weights_shape(args));
  require(holds_bags(args.output.shape(), plain), op,
          "output must have one row of width D for each bag, and offsets need B + 1 entries",
          "output", args.output.shape(), "[B, D]", plain);
  return bag_rules(op, id_rules(op, args.table.shape()[0], args, strict), args, strict);
}

/// The rules that both backward forms share. Returns the table's shape, which is `table` when
/// the table itself is absent.
template <class Args>
Shape check_bag_gradients(const char* op, const Args& args, const Shape& table) {
  const EmbeddingBagGradShapes shapes =
      embedding_bag_grad_shape(args.table.present() ? args.table.shape() : table, args.ids.shape(),
                               args.offsets.shape(), weights_shape(args), args.grad_output.shape());
  check_shape(op, "grad_weights", args.grad_weights.view(), shapes.grad_weights);
  return shapes.grad_table;
}

template <class Args>
Role table_role(const Args& args) {
  return args.grad_weights.present() ? Role::input : Role::optional_input;
}

template <class T, class Space>
BagRules check(const EmbeddingBagBackwardArgs<T, Space>& args, bool strict) {
  constexpr const char* op = "embedding_bag_backward";
  check_operands(op, {{table_role(args), "table", args.table},
                      {Role::input, "ids", args.ids},
                      {Role::input, "offsets", args.offsets},
                      {Role::optional_input, "weights", args.weights},
                      {Role::input, "grad_output", args.grad_output},
                      {Role::optional_output, "grad_table", args.grad_table},
                      {Role::optional_output, "grad_weights", args.grad_weights},
                      {Role::optional_input, "features", args.features}});
  const View<T, Space>& grad_table = args.grad_table.view();
  const Shape table =
      check_bag_gradients(op, args, grad_table.present() ? grad_table.shape() : Shape{0, dynamic});
  check_shape(op, "grad_table", grad_table, table);
  const bool knows_table = args.table.present() || grad_table.present();
  return bag_rules(op, id_rules(op, table[0], args, strict && knows_table), args, strict);
}

template <class T, class Space>
BagRules check(const EmbeddingBagBackwardSparseArgs<T, Space>& args, bool strict) {
  constexpr const char* op = "embedding_bag_backward_sparse";
  check_operands(op, {{table_role(args), "table", args.table},
                      {Role::input, "ids", args.ids},
                      {Role::input, "offsets", args.offsets},
                      {Role::optional_input, "weights", args.weights},
                      {Role::input, "grad_output", args.grad_output},
                      {Role::output, "rows", args.rows},
                      {Role::output, "grad_rows", args.grad_rows},
                      {Role::optional_output, "grad_weights", args.grad_weights},
                      {Role::optional_output, "count", args.count},
                      {Role::optional_input, "features", args.features}});
  if (!args.table.present()) require_table_rows(op, args.table_rows);
  const Shape table = check_bag_gradients(op, args, {greater(args.table_rows, 0), dynamic});
  require(matches(args.table_rows, table[0]), op, "table_rows must equal the table's rows",
          "table_rows", args.table_rows, "table", table);
  require_sparse_outputs(op, args.rows.shape(), args.grad_rows.shape(), args.ids.size(), table[0],
                         table[1]);
  require_count(op, args.count.present(), layout_of(args.count));
  return bag_rules(op, id_rules(op, table[0], args, strict), args, strict);
}

}  // namespace detail
}  // namespace rankops
