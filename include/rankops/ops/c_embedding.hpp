// c_embedding, the lookup in one shard of a table: arguments and shape rules.
#pragma once

#include "rankops/core/element.hpp"
#include "rankops/ops/id_rules.hpp"

namespace rankops {

/// An id inside the shard gives its row, and any other zeros. U is T or SumType<T>.
template <class T = float, MemorySpace Space = Host, class U = T>
struct CEmbeddingForwardArgs {
  View<const T, Space> table{};  ///< [V, D], the rows of ids start_index .. start_index + V − 1
  IndexView<Space> ids{};        ///< any shape
  View<U, Space> output{};       ///< [ids..., D]
  Index start_index = 0;
  Index vocab_size = dynamic;  ///< of the whole table, if this is a shard
  BadIds bad_ids = BadIds::error;
};

template <class T = float, MemorySpace Space = Host>
struct CEmbeddingBackwardArgs {
  IndexView<Space> ids{};              ///< any shape
  View<const T, Space> grad_output{};  ///< [ids..., D]
  Grad<T, Space> grad_table{};         ///< [V, D]; with add_to the cost does not depend on V
  Index start_index = 0;
  Index vocab_size = dynamic;
  BadIds bad_ids = BadIds::error;
};

template <class T = float, MemorySpace Space = Host>
struct CEmbeddingBackwardSparseArgs {
  IndexView<Space> ids{};              ///< any shape
  View<const T, Space> grad_output{};  ///< [ids..., D]
  View<Index, Space> rows{};           ///< [C], written: the touched rows ascending, then −1
  View<T, Space> grad_rows{};          ///< [C, D], written as far as rows are touched
  Index table_rows = dynamic;          ///< V, required; C >= min(number of ids, V)
  Index start_index = 0;
  Index vocab_size = dynamic;
  BadIds bad_ids = BadIds::error;
  View<Index, Space> count{};  ///< one element, optional, written: how many rows are touched
};

/// The output's shape, [ids..., D].
constexpr Shape c_embedding_shape(const Shape& table, const Shape& ids) {
  constexpr const char* op = "c_embedding";
  detail::require(table.ndim() == 2, op, "table must have 2 axes, [V, D]", "table", table);
  detail::require(ids.ndim() < max_ndim, op, "ids must have at most 8 axes", "ids", ids);
  Shape output = ids;
  output.push_back(table[1]);
  return output;
}

/// grad_table's shape.
constexpr Shape c_embedding_grad_shape(const Shape& table, const Shape& ids,
                                       const Shape& grad_output) {
  const Shape output =
      detail::require_grad_output("c_embedding", grad_output, c_embedding_shape(table, ids));
  return {table[0], output.back()};
}

namespace detail {

template <class T, class Space, class U>
void check_lookup(const char* op, const View<const T, Space>& table, const IndexView<Space>& ids,
                  const View<U, Space>& output) {
  check_operands(
      op,
      {{Role::input, "table", table}, {Role::input, "ids", ids}, {Role::output, "output", output}});
  check_shape(op, "output", output, c_embedding_shape(table.shape(), ids.shape()));
}

constexpr void require_count(const char* op, bool present, const Layout& count) {
  require(!present || count.size == 1, op, "count must have one element", "count", count.shape);
}

template <class T, class Space, class U>
IdRules check(const CEmbeddingForwardArgs<T, Space, U>& args, bool strict) {
  constexpr const char* op = "c_embedding_forward";
  check_lookup(op, args.table, args.ids, args.output);
  return id_rules(op, args.table.shape()[0], args, strict);
}

template <class T, class Space>
IdRules check(const CEmbeddingBackwardArgs<T, Space>& args, bool strict) {
  constexpr const char* op = "c_embedding_backward";
  check_operands(op, {{Role::input, "ids", args.ids},
                      {Role::input, "grad_output", args.grad_output},
                      {Role::output, "grad_table", args.grad_table}});
  const Shape table = c_embedding_grad_shape(args.grad_table.view().shape(), args.ids.shape(),
                                             args.grad_output.shape());
  return id_rules(op, table[0], args, strict);
}

template <class T, class Space>
IdRules check(const CEmbeddingBackwardSparseArgs<T, Space>& args, bool strict) {
  constexpr const char* op = "c_embedding_backward_sparse";
  check_operands(op, {{Role::input, "ids", args.ids},
                      {Role::input, "grad_output", args.grad_output},
                      {Role::output, "rows", args.rows},
                      {Role::output, "grad_rows", args.grad_rows},
                      {Role::optional_output, "count", args.count}});
  require_table_rows(op, args.table_rows);
  const Shape table = c_embedding_grad_shape({args.table_rows, dynamic}, args.ids.shape(),
                                             args.grad_output.shape());
  require_sparse_outputs(op, args.rows.shape(), args.grad_rows.shape(), args.ids.size(), table[0],
                         table[1]);
  require_count(op, args.count.present(), layout_of(args.count));
  return id_rules(op, table[0], args, strict);
}

}  // namespace detail
}  // namespace rankops
