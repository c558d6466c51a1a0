// rank_attention, in which items of one page influence each other: arguments and rules.
#pragma once

#include <concepts>

#include "rankops/core/element.hpp"
#include "rankops/ops/operands.hpp"

namespace rankops {

/// output[i] = Σ input[j] · B(r, f) over row i's peers (f, j), where r is row i's own position and
/// B(r, f) is the D rows of `rank_param` from row ((r − 1)·R + f − 1)·D on. U is T or SumType<T>.
template <class T = float, MemorySpace Space = Host, class U = T>
struct RankAttentionForwardArgs {
  View<const U, Space> input{};              ///< [N, D]
  IndexView<Space> rank_offset{};            ///< [N, 2R + 1]: r, then R peers (f, j)
  View<const T, Space> rank_param{};         ///< [R·R·D, O]
  View<U, Space> output{};                   ///< [N, O]
  View<U, Space> input_help{};               ///< [N′ >= N, R·D], optional: each peer's input[j]
  View<U, Space> ins_rank{};                 ///< [N′ >= N, 1], optional: r
  Index max_rank = dynamic;                  ///< R; checked when given
  Activation activation = Activation::none;  ///< applied to the sum
  View<U, Space> pre_activation{};           ///< [N, O], optional: the sums before the activation
};

template <class T = float, MemorySpace Space = Host>
struct RankAttentionBackwardArgs {
  View<const T, Space> input{};        ///< [N, D]
  IndexView<Space> rank_offset{};      ///< [N, 2R + 1]
  View<const T, Space> rank_param{};   ///< [R·R·D, O]
  View<const T, Space> grad_output{};  ///< [N, O]
  Grad<T, Space> grad_input{};         ///< [N, D], optional
  Grad<T, Space> grad_rank_param{};    ///< [R·R·D, O], optional
  Index max_rank = dynamic;            ///< R; checked when given
  Activation activation = Activation::none;
  View<const T, Space> output{};          ///< [N, O], the forward pass's; for relu and sigmoid
  View<const T, Space> pre_activation{};  ///< [N, O], the forward pass's; for gelu and silu
};

template <MemorySpace Space>
struct BasicBuildRankOffsetArgs {
  IndexView<Space> page{};                  ///< [N]; the rows of one page are consecutive
  IndexView<Space> position{};              ///< [N], from 1
  View<std::int32_t, Space> rank_offset{};  ///< [N, 2R + 1], written
};

using BuildRankOffsetArgs = BasicBuildRankOffsetArgs<Host>;

struct RankAttentionShapes {
  Shape output{};
  Shape input_help{};
  Shape ins_rank{};

  constexpr bool operator==(const RankAttentionShapes&) const = default;
};

struct RankAttentionGradShapes {
  Shape grad_input{};
  Shape grad_rank_param{};

  constexpr bool operator==(const RankAttentionGradShapes&) const = default;
};

namespace detail {

struct RankAttentionSizes {
  Index rows = 0;      // N
  Index inputs = 0;    // D
  Index outputs = 0;   // O
  Index max_rank = 0;  // R
};

/// Decodes peers [first, end) of the row of rank_offset whose columns are value_at(column), and
/// calls visit(k, block, peer) for each that counts. Returns the first column that breaks a
/// rule, or −1. The own position is checked even without peers; what does not count is not read.
template <std::invocable<Index> ValueAt, std::invocable<Index, Index, Index> Visit>
[[gnu::always_inline]] RANKOPS_HOST_DEVICE inline Index decode_peers(
    const RankAttentionSizes& sizes, Index first, Index end, const ValueAt& value_at,
    const Visit& visit) {
  const Index own = value_at(0);
  if (own < 1) return -1;
  if (own > sizes.max_rank) return 0;
  for (Index k = first; k < end; ++k) {
    const Index position = value_at(2 * k + 1);
    if (position < 1) continue;
    if (position > sizes.max_rank) return 2 * k + 1;
    const Index peer = value_at(2 * k + 2);
    if (!is_below(peer, sizes.rows)) return 2 * k + 2;
    visit(k, (own - 1) * sizes.max_rank + position - 1, peer);
  }
  return -1;
}

/// R. One spare column is ignored.
constexpr Index max_rank_of(const char* op, const Shape& rank_offset) {
  require(rank_offset.ndim() == 2 && rank_offset[1] != 0, op,
          "rank_offset must have shape [N, 2R + 1]", "rank_offset", rank_offset);
  return rank_offset[1] == dynamic ? dynamic : (rank_offset[1] - 1) / 2;
}

constexpr RankAttentionSizes rank_attention_sizes(const Shape& input, const Shape& rank_offset,
                                                  const Shape& rank_param, Index max_rank) {
  constexpr const char* op = "rank_attention";
  require(input.ndim() == 2, op, "input must have 2 axes, [N, D]", "input", input);
  require(rank_param.ndim() == 2, op, "rank_param must have 2 axes, [R*R*D, O]", "rank_param",
          rank_param);
  const Index peers = max_rank_of(op, rank_offset);
  require(matches(input[0], rank_offset[0]), op, "rank_offset must have one row for each of input",
          "input", input, "rank_offset", rank_offset);
  require(max_rank >= dynamic && matches(max_rank, peers), op,
          "max_rank must equal (rank_offset's columns - 1) / 2", "max_rank", max_rank,
          "rank_offset", rank_offset);
  const Index r = known(peers, max_rank);
  require(matches(rank_param[0], times(op, times(op, r, r), input[1])), op,
          "rank_param must have R*R*D rows", "rank_param", rank_param, "R", r, "D", input[1]);
  return {.rows = known(input[0], rank_offset[0]),
          .inputs = input[1],
          .outputs = rank_param[1],
          .max_rank = r};
}

}  // namespace detail

/// The optional outputs get max(N, `max_size`) rows.
constexpr RankAttentionShapes rank_attention_shape(const Shape& input, const Shape& rank_offset,
                                                   const Shape& rank_param,
                                                   Index max_rank = dynamic, Index max_size = 0) {
  using namespace detail;
  constexpr const char* op = "rank_attention";
  const RankAttentionSizes sizes = rank_attention_sizes(input, rank_offset, rank_param, max_rank);
  require(max_size >= dynamic, op, "max_size must be at least 0", "max_size", max_size);
  const Index padded =
      sizes.rows == dynamic || max_size == dynamic ? dynamic : greater(sizes.rows, max_size);
  return {.output = {sizes.rows, sizes.outputs},
          .input_help = {padded, times(op, sizes.max_rank, sizes.inputs)},
          .ins_rank = {padded, 1}};
}

constexpr RankAttentionGradShapes rank_attention_grad_shape(const Shape& input,
                                                            const Shape& rank_offset,
                                                            const Shape& rank_param,
                                                            const Shape& grad_output,
                                                            Index max_rank = dynamic) {
  const Shape output = detail::require_grad_output(
      "rank_attention", grad_output,
      rank_attention_shape(input, rank_offset, rank_param, max_rank).output);
  return {.grad_input = {output[0], input[1]}, .grad_rank_param = {rank_param[0], output[1]}};
}

namespace detail {

template <class T, class Space>
void check_padded(const char* op, const char* name, const View<T, Space>& view,
                  const Shape& least) {
  if (!view.present()) return;
  if (!matches(view.shape(), {dynamic, least[1]}) || view.shape()[0] < least[0]) {
    fail<ShapeError>(op, name, " must have shape ", least, ", or more rows (got ", view.shape(),
                     ')');
  }
}

template <class T, class Space, class U>
RankAttentionSizes check(const RankAttentionForwardArgs<T, Space, U>& args) {
  constexpr const char* op = "rank_attention_forward";
  const auto& [input, rank_offset, rank_param, output, input_help, ins_rank, max_rank, activation,
               pre_activation] = args;
  check_activation(op, activation);
  check_operands(op, {{Role::input, "input", input},
                      {Role::input, "rank_offset", rank_offset},
                      {Role::input, "rank_param", rank_param},
                      {Role::output, "output", output},
                      {Role::optional_output, "input_help", input_help},
                      {Role::optional_output, "ins_rank", ins_rank},
                      {Role::optional_output, "pre_activation", pre_activation}});
  const RankAttentionShapes shapes =
      rank_attention_shape(input.shape(), rank_offset.shape(), rank_param.shape(), max_rank);
  check_shape(op, "output", output, shapes.output);
  check_shape(op, "pre_activation", pre_activation, shapes.output);
  check_padded(op, "input_help", input_help, shapes.input_help);
  check_padded(op, "ins_rank", ins_rank, shapes.ins_rank);
  return rank_attention_sizes(input.shape(), rank_offset.shape(), rank_param.shape(), max_rank);
}

template <class T, class Space>
RankAttentionSizes check(const RankAttentionBackwardArgs<T, Space>& args) {
  constexpr const char* op = "rank_attention_backward";
  const auto& [input, rank_offset, rank_param, grad_output, grad_input, grad_param, max_rank,
               activation, output, pre_activation] = args;
  check_activation(op, activation);
  check_operands(op, {{Role::input, "input", input},
                      {Role::input, "rank_offset", rank_offset},
                      {Role::input, "rank_param", rank_param},
                      {Role::input, "grad_output", grad_output},
                      {role_of(Kept::output, activation), "output", output},
                      {role_of(Kept::pre_activation, activation), "pre_activation", pre_activation},
                      {Role::optional_output, "grad_input", grad_input},
                      {Role::optional_output, "grad_rank_param", grad_param}});
  const RankAttentionGradShapes shapes = rank_attention_grad_shape(
      input.shape(), rank_offset.shape(), rank_param.shape(), grad_output.shape(), max_rank);
  check_shape(op, "output", output, grad_output.shape());
  check_shape(op, "pre_activation", pre_activation, grad_output.shape());
  check_shape(op, "grad_input", grad_input.view(), shapes.grad_input);
  check_shape(op, "grad_rank_param", grad_param.view(), shapes.grad_rank_param);
  return rank_attention_sizes(input.shape(), rank_offset.shape(), rank_param.shape(), max_rank);
}

/// Returns R.
template <class Space>
Index check(const BasicBuildRankOffsetArgs<Space>& args) {
  constexpr const char* op = "build_rank_offset";
  const auto& [page, position, rank_offset] = args;
  check_operands(op, {{Role::input, "page", page},
                      {Role::input, "position", position},
                      {Role::output, "rank_offset", rank_offset}});
  require(page.ndim() == 1 && position.shape() == page.shape(), op,
          "page and position must both have shape [N]", "page", page.shape(), "position",
          position.shape());
  const Index max_rank = max_rank_of(op, rank_offset.shape());
  require(rank_offset.shape()[0] == page.size(), op, "rank_offset must have one row for each item",
          "rank_offset", rank_offset.shape(), "page", page.shape());
  require(greater(page.size(), max_rank) <= std::numeric_limits<std::int32_t>::max(), op,
          "rows and positions must fit in rank_offset's 32 bits", "rank_offset",
          rank_offset.shape());
  return max_rank;
}

/// Refuses rank_offset[row, column]: column 0 is the row's own position, odd columns are peers'
/// positions, and the rest are peers' rows.
[[noreturn]] inline void refuse_rank_offset(const char* op, Index row, Index column,
                                            IndexValue value, const RankAttentionSizes& sizes) {
  if (column > 0 && column % 2 == 0) {
    fail<IndexError>(op, "rank_offset[", row, ", ", column, "] is the peer row ", value,
                     ", but must lie in [0, ", sizes.rows, ')');
  }
  fail<IndexError>(op, "rank_offset[", row, ", ", column, "] is the position ", value,
                   ", but must not exceed max_rank ", sizes.max_rank);
}

}  // namespace detail
}  // namespace rankops
