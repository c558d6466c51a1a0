// The operators that span ranks: arguments and shape rules.
//
// Rank q's columns of a whole tensor of width W are `shard_of(W, nranks, q)`.
#pragma once

#include "rankops/ops/c_embedding.hpp"

namespace rankops {

/// Every rank gets all ranks' inputs side by side, in rank order.
template <class T = float, MemorySpace Space = Host>
struct CConcatForwardArgs {
  View<const T, Space> input{};  ///< [..., this rank's columns]
  View<T, Space> output{};       ///< [..., W]
};

/// What the ranks' `grad_output`s are. The wrong choice scales gradients silently.
enum class Upstream : std::uint8_t {
  replicated,  ///< each is the whole gradient: all ranks computed the same loss
  partial      ///< they sum to the gradient: each rank computed a part of the loss
};

template <class T = float, MemorySpace Space = Host>
struct CConcatBackwardArgs {
  View<const T, Space> grad_output{};  ///< [..., W]
  Grad<T, Space> grad_input{};         ///< [..., this rank's columns]
  Upstream upstream = Upstream::replicated;
};

/// Takes this rank's columns.
template <class T = float, MemorySpace Space = Host>
struct CSplitForwardArgs {
  View<const T, Space> input{};  ///< [..., W]
  View<T, Space> output{};       ///< [..., this rank's columns]
};

template <class T = float, MemorySpace Space = Host>
struct CSplitBackwardArgs {
  View<const T, Space> grad_output{};  ///< [..., this rank's columns]
  Grad<T, Space> grad_input{};         ///< [..., W]
};

/// Every rank gets the sum of all ranks' inputs.
template <class T = float, MemorySpace Space = Host>
struct AllReduceSumArgs {
  View<const T, Space> input{};  ///< any shape
  View<T, Space> output{};       ///< the same shape; may be the same tensor
};

/// Every rank gets the whole lookup, bit for bit.
template <class T = float, MemorySpace Space = Host>
struct ShardedEmbeddingForwardArgs {
  View<const T, Space> table{};  ///< [shard_of(vocab_size, nranks, rank).size, D], or padded
  IndexView<Space> ids{};        ///< any shape; the same on every rank
  View<T, Space> output{};       ///< [ids..., D]
  Index vocab_size = dynamic;    ///< required
  BadIds bad_ids = BadIds::error;
};

/// The output's shape when all ranks' inputs are equally wide. Check uneven ones against
/// `c_split_shape` of the output.
constexpr Shape c_concat_shape(const Shape& input, Index nranks) {
  using namespace detail;
  constexpr const char* op = "c_concat";
  require(input.ndim() >= 1, op, "input must have at least one axis", "input", input);
  require(nranks >= 1, op, "nranks must be at least 1", "nranks", nranks);
  return with_last(input, times(op, input.back(), nranks));
}

constexpr Shape c_split_shape(const Shape& input, Index nranks, Index rank) {
  using namespace detail;
  constexpr const char* op = "c_split";
  require(input.ndim() >= 1, op, "input must have at least one axis", "input", input);
  require(nranks >= 1, op, "nranks must be at least 1", "nranks", nranks);
  require(rank >= 0 && rank < nranks, op, "rank must lie in [0, nranks)", "rank", rank, "nranks",
          nranks);
  if (input.back() == dynamic) return input;
  return with_last(input, shard_of(input.back(), nranks, rank).size);
}

/// grad_input's shape, for equally wide inputs.
constexpr Shape c_concat_grad_shape(const Shape& input, Index nranks, const Shape& grad_output) {
  const Shape output =
      detail::require_grad_output("c_concat", grad_output, c_concat_shape(input, nranks));
  return detail::with_last(output, input.back());
}

/// grad_input's shape.
constexpr Shape c_split_grad_shape(const Shape& input, Index nranks, Index rank,
                                   const Shape& grad_output) {
  const Shape output =
      detail::require_grad_output("c_split", grad_output, c_split_shape(input, nranks, rank));
  return detail::with_last(output, input.back());
}

namespace detail {

/// `part` is this rank's columns of `whole`.
inline void check_columns(const char* op, const Operand& part, const Operand& whole, int nranks,
                          int rank) {
  check_operands(op, {part, whole});
  const Shape& shape = whole.layout->shape;
  if (shape.ndim() == 0) fail<ShapeError>(op, whole.name, " must have at least one axis (got [])");
  const Shape expected = c_split_shape(shape, nranks, rank);
  if (part.layout->shape != expected) {
    fail<ShapeError>(op, part.name, " must have shape ", expected, ", the columns of ", whole.name,
                     ' ', shape, " that fall to rank ", rank, " of ", nranks, " (got ",
                     part.layout->shape, ')');
  }
}

template <class T, class Space>
void check(const CConcatForwardArgs<T, Space>& args, int nranks, int rank) {
  check_columns("c_concat_forward", {Role::input, "input", args.input},
                {Role::output, "output", args.output}, nranks, rank);
}

template <class T, class Space>
void check(const CConcatBackwardArgs<T, Space>& args, int nranks, int rank) {
  check_columns("c_concat_backward", {Role::output, "grad_input", args.grad_input},
                {Role::input, "grad_output", args.grad_output}, nranks, rank);
}

template <class T, class Space>
void check(const CSplitForwardArgs<T, Space>& args, int nranks, int rank) {
  check_columns("c_split_forward", {Role::output, "output", args.output},
                {Role::input, "input", args.input}, nranks, rank);
}

template <class T, class Space>
void check(const CSplitBackwardArgs<T, Space>& args, int nranks, int rank) {
  check_columns("c_split_backward", {Role::input, "grad_output", args.grad_output},
                {Role::output, "grad_input", args.grad_input}, nranks, rank);
}

template <class T, class Space>
void check(const AllReduceSumArgs<T, Space>& args) {
  constexpr const char* op = "all_reduce_sum";
  const auto& [input, output] = args;
  const bool in_place = input.present() && input.data() == output.data() &&
                        same_list(layout_of(input).strides, layout_of(output).strides);
  if (in_place) {
    check_operands(op, {{Role::output, "output", output}});
  } else {
    check_operands(op, {{Role::input, "input", input}, {Role::output, "output", output}});
  }
  check_shape(op, "output", output, input.shape());
}

/// Returns the rules of the whole table, not of this rank's shard.
template <class T, class Space>
IdRules check(const ShardedEmbeddingForwardArgs<T, Space>& args, int nranks, int rank) {
  constexpr const char* op = "sharded_embedding_forward";
  check_lookup(op, args.table, args.ids, args.output);
  require(args.vocab_size >= 0, op, "vocab_size is required, and must be at least 0", "vocab_size",
          args.vocab_size);
  // Only rows past the vocabulary's end can be padding. Any others would show that the table was
  // split in another way, and so that later ranks' rows belong to other ids.
  const Shard own = shard_of(args.vocab_size, nranks, rank);
  require(lesser(args.table.shape()[0], args.vocab_size - own.start) == own.size, op,
          "table must have shard_of(vocab_size, nranks, rank).size rows, and any more must lie "
          "past the vocabulary's end; for equal shards, pass the padded size as vocab_size",
          "table", args.table.shape(), "rows expected", own.size, "vocab_size", args.vocab_size,
          "nranks", nranks, "rank", rank);
  return id_rules(op, args.vocab_size, 0, args.vocab_size, args.bad_ids);
}

}  // namespace detail
}  // namespace rankops
