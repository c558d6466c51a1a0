// unzip, which spreads packed segments over rows: arguments and rules.
#pragma once

#include "rankops/core/element.hpp"
#include "rankops/ops/operands.hpp"

namespace rankops {

/// Row form: the c-th non-empty segment gets input[c], and an empty one zeros.
/// Padded form, for a flat input: row i is input[lod[i] .. lod[i + 1]), then zeros.
template <class T = float, MemorySpace Space = Host>
struct UnzipForwardArgs {
  View<const T, Space> input{};  ///< [M, W], or flat
  IndexView<Space> lod{};        ///< [K], offsets in elements
  View<T, Space> output{};       ///< [K − 1, W], or [K − 1, len]
  bool truncate = false;         ///< padded form: cut segments longer than len
};

template <class T = float, MemorySpace Space = Host>
struct UnzipBackwardArgs {
  IndexView<Space> lod{};              ///< [K]
  View<const T, Space> grad_output{};  ///< [K − 1, W], or [K − 1, len]
  Grad<T, Space> grad_input{};         ///< [M, W], or flat: its shape selects the form
  bool truncate = false;
};

/// The output's shape. `len` is its width, which only a flat input leaves open.
constexpr Shape unzip_shape(const Shape& input, const Shape& lod, Index len = dynamic) {
  using namespace detail;
  constexpr const char* op = "unzip";
  require(input.ndim() == 1 || input.ndim() == 2, op, "input must be flat, or have shape [M, W]",
          "input", input);
  require(lod.ndim() == 1 && lod[0] != 0, op, "lod must have one axis and at least one offset",
          "lod", lod);
  require(len >= dynamic, op, "len must be at least 0", "len", len);
  const Index width = input.ndim() == 2 ? input[1] : dynamic;
  require(matches(width, len), op, "len must equal the width of an input with rows", "len", len,
          "input", input);
  return {lod[0] == dynamic ? dynamic : lod[0] - 1, known(width, len)};
}

/// grad_input's shape.
constexpr Shape unzip_grad_shape(const Shape& input, const Shape& lod, const Shape& grad_output) {
  const Shape output = detail::require_grad_output("unzip", grad_output, unzip_shape(input, lod));
  return input.ndim() == 2 ? detail::with_last(input, output[1]) : input;
}

namespace detail {

enum class LodFault : std::uint8_t {
  none,
  negative,
  too_large,
  decreasing,
  wrong_length,
  too_many_rows,
  past_the_input,
  too_long
};

/// What a valid lod looks like in one call.
struct LodRules {
  Index segments = 0;  // K − 1
  Index width = 0;     // W or len
  Index elements = 0;  // of the input
  bool has_rows = false;
  bool truncate = false;

  /// The fault of the offset `end`, given the one before it and lod[0]. For lod[0] itself, pass it
  /// three times. Assumes that no earlier offset has a fault.
  RANKOPS_HOST_DEVICE constexpr LodFault fault(Index first, Index begin, Index end) const {
    if (end < 0) return LodFault::negative;
    if (end == max_index) return LodFault::too_large;  // where unsigned offsets saturate
    if (end < begin) return LodFault::decreasing;
    if (has_rows) {
      if (end != begin && end - begin != width) return LodFault::wrong_length;
      return end - first > elements ? LodFault::too_many_rows : LodFault::none;
    }
    if (end > elements) return LodFault::past_the_input;
    return end - begin > width && !truncate ? LodFault::too_long : LodFault::none;
  }
};

/// Refuses lod[at], which is `end` and follows `begin`.
[[noreturn]] inline void refuse_lod(const char* op, const LodRules& rules, LodFault fault, Index at,
                                    Index begin, IndexValue end) {
  const auto refuse_if = [&](LodFault kind, auto... why) {
    if (fault == kind) fail<IndexError>(op, "lod[", at, "] is ", end, why...);
  };
  refuse_if(LodFault::negative, ", but offsets must not be negative");
  refuse_if(LodFault::too_large, ", but offsets must lie below 2^63 - 1");
  refuse_if(LodFault::decreasing, " after ", begin, ", but offsets must not decrease");
  refuse_if(LodFault::wrong_length, " after ", begin,
            ", but a segment must be empty or as long as a row, ", rules.width,
            ": offsets count elements, not rows");
  refuse_if(LodFault::too_many_rows,
            ", but there must be no more non-empty segments than the input's ",
            rules.elements / greater(rules.width, 1), " rows");
  refuse_if(LodFault::past_the_input, ", but offsets must lie within the input's ", rules.elements,
            " elements");
  fail<IndexError>(op, "lod[", at, "] is ", end, " after ", begin,
                   ", but a segment must not be longer than len ", rules.width,
                   " unless truncate is set");
}

constexpr LodRules lod_rules(const Layout& packed, const Shape& rows, bool truncate) {
  return {.segments = rows[0],
          .width = rows[1],
          .elements = packed.size,
          .has_rows = packed.shape.ndim() == 2,
          .truncate = truncate};
}

template <class T, class Space>
LodRules check(const UnzipForwardArgs<T, Space>& args) {
  constexpr const char* op = "unzip_forward";
  const auto& [input, lod, output, truncate] = args;
  check_operands(
      op,
      {{Role::input, "input", input}, {Role::input, "lod", lod}, {Role::output, "output", output}});
  const Shape expected = unzip_shape(input.shape(), lod.shape());
  check_shape(op, "output", output, known(expected, {0, last_extent(layout_of(output))}));
  return lod_rules(layout_of(input), output.shape(), truncate);
}

template <class T, class Space>
LodRules check(const UnzipBackwardArgs<T, Space>& args) {
  const auto& [lod, grad_output, grad_input, truncate] = args;
  check_operands("unzip_backward", {{Role::input, "lod", lod},
                                    {Role::input, "grad_output", grad_output},
                                    {Role::output, "grad_input", grad_input}});
  unzip_grad_shape(grad_input.view().shape(), lod.shape(), grad_output.shape());
  return lod_rules(layout_of(grad_input.view()), grad_output.shape(), truncate);
}

}  // namespace detail
}  // namespace rankops
