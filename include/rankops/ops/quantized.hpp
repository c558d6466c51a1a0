// Tables of 8-bit and 4-bit rows, for serving: arguments and rules.
#pragma once

#include "rankops/ops/embedding_bag.hpp"
#include "rankops/ops/row_format.hpp"

namespace rankops {

/// Each row gets its own scale and bias, from its least and its greatest element.
template <class T = float, MemorySpace Space = Host>
struct QuantizeRowsArgs {
  View<const T, Space> table{};        ///< [V, D]
  View<std::uint8_t, Space> output{};  ///< [V, quantized_row_bytes(D, bits)]
  int bits = 8;                        ///< 8, or 4 for an even D
};

/// An element is its row's scale times its code, plus its row's bias.
template <class T = float, MemorySpace Space = Host>
struct DequantizeRowsArgs {
  View<const std::uint8_t, Space> table{};  ///< [V, quantized_row_bytes(D, bits)]
  View<T, Space> output{};                  ///< [V, D]
  int bits = 8;
};

/// As `EmbeddingBagForwardArgs`, for a quantised table. Without `offsets`, each id is a bag.
template <class T = float, MemorySpace Space = Host>
struct QuantizedBagForwardArgs {
  View<const std::uint8_t, Space> table{};  ///< [V, quantized_row_bytes(D, bits)]
  IndexView<Space> ids{};                   ///< [n]
  IndexView<Space> offsets{};               ///< [B + 1], optional
  View<const T, Space> weights{};           ///< [n], optional
  View<T, Space> output{};                  ///< [bags..., D]
  int bits = 8;
  Pooling pooling = Pooling::sum;
  Index start_index = 0;
  Index vocab_size = dynamic;
  BadIds bad_ids = BadIds::error;
  IndexView<Space> features{};  ///< [F, 2], optional
  std::optional<Index> padding_id{};
};

namespace detail {

constexpr Index checked_row_bytes(const char* op, Index width, int bits) {
  require(bits == 8 || bits == 4, op, "bits must be 8 or 4", "bits", bits);
  require(width >= 0 && width <= max_index - RowFormat<8>::trailer_bytes, op,
          "the width must be at least 0, and a row's bytes must fit in 63 bits", "width", width);
  require(bits == 8 || width % 2 == 0, op, "4 bits need an even width", "width", width);
  Index bytes = 0;
  with_bits(bits, [&]<int Bits>() {
    bytes = RowFormat<Bits>::byte_of(width) + RowFormat<Bits>::trailer_bytes;
  });
  return bytes;
}

}  // namespace detail

/// The bytes of one quantised row: width + 8 for 8 bits, and width / 2 + 4 for 4 bits.
constexpr Index quantized_row_bytes(Index width, int bits) {
  return detail::checked_row_bytes("quantized_row_bytes", width, bits);
}

namespace detail {

/// `table` holds quantised rows of the width of `output`.
constexpr void require_quantized(const char* op, const Shape& table, const Shape& output,
                                 int bits) {
  require(table.ndim() == 2, op, "table must have 2 axes, [V, bytes of a row]", "table", table);
  require(output.ndim() >= 2, op, "output must have at least 2 axes, the last of which is D",
          "output", output);
  const Index bytes = checked_row_bytes(op, output.back(), bits);
  require(table[1] == bytes, op,
          "a row of table must have quantized_row_bytes(D, bits) bytes, for the output's width D",
          "table", table, "D", output.back(), "bits", bits, "bytes", bytes);
}

template <class T, class Space>
void check(const QuantizeRowsArgs<T, Space>& args) {
  constexpr const char* op = "quantize_rows";
  check_operands(op, {{Role::input, "table", args.table}, {Role::output, "output", args.output}});
  const Shape& table = args.table.shape();
  require(table.ndim() == 2, op, "table must have 2 axes, [V, D]", "table", table);
  check_shape(op, "output", args.output, {table[0], checked_row_bytes(op, table[1], args.bits)});
}

template <class T, class Space>
void check(const DequantizeRowsArgs<T, Space>& args) {
  constexpr const char* op = "dequantize_rows";
  check_operands(op, {{Role::input, "table", args.table}, {Role::output, "output", args.output}});
  require_quantized(op, args.table.shape(), args.output.shape(), args.bits);
  check_shape(op, "output", args.output, {args.table.shape()[0], args.output.shape().back()});
}

template <class T, class Space>
BagRules check(const QuantizedBagForwardArgs<T, Space>& args, bool strict) {
  constexpr const char* op = "quantized_bag_forward";
  check_operands(op, {{Role::input, "table", args.table},
                      {Role::input, "ids", args.ids},
                      {Role::optional_input, "offsets", args.offsets},
                      {Role::optional_input, "weights", args.weights},
                      {Role::output, "output", args.output},
                      {Role::optional_input, "features", args.features}});
  const Shape& output = args.output.shape();
  require_quantized(op, args.table.shape(), output, args.bits);
  const Index rows = args.table.shape()[0];
  const Shape offsets = args.offsets.present() ? args.offsets.shape() : Shape{args.ids.size() + 1};
  const Shape plain =
      pooled_shape(op, {rows, output.back()}, args.ids.shape(), offsets, weights_shape(args));
  require(holds_bags(output, plain), op,
          args.offsets.present()
              ? "output must have one row for each bag, and offsets need B + 1 entries"
              : "without offsets, output must have one row for each id",
          "output", output, "[B, D]", plain);
  return bag_rules(op, id_rules(op, rows, args, strict), args, strict);
}

/// For a row with these extremes, whose encoding does not fit.
[[noreturn]] inline void refuse_row(Index row, float least, float most, int bits) {
  fail<ValueError>("quantize_rows", "row ", row, " of table runs from ", least, " to ", most,
                   ", but its elements must be finite, and its scale and bias must fit in ",
                   bits == 8 ? "a float" : "fp16, which ends at 65504");
}

}  // namespace detail
}  // namespace rankops
