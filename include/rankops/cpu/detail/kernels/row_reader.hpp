// How the pooling kernel reads a table's rows into lanes: as they are, or decoded from codes.
#pragma once

#include "rankops/cpu/detail/kernels/codes.hpp"
#include "rankops/cpu/detail/kernels/gather.hpp"

namespace rankops::detail {

/// A byte of a quantised row.
template <int Bits>
struct Quantized {
  std::uint8_t byte;
};

inline namespace RANKOPS_ISA {

static_assert(most_summed_vectors * cache_line <= zero_row_bytes);

/// The bytes of a row of this many columns.
template <class S>
constexpr Index bytes_across(const S* /*type*/, Index columns) {
  return columns * bytes_of<S>;
}

template <int Bits>
constexpr Index bytes_across(const Quantized<Bits>* /*type*/, Index columns) {
  return RowFormat<Bits>::byte_of(columns) + RowFormat<Bits>::trailer_bytes;
}

/// Reads `Vectors` vectors from column `first` on, in a table that has rows. A row is known by the
/// address of that column, and a missing one by `zero_row`. Only `Partial` rows are shorter than a
/// vector.
template <class L, int Vectors, bool Partial, class S>
class RowReader {
  static constexpr Index most_bytes = Vectors * L::width * bytes_of<S>;

 public:
  static constexpr bool is_quantized = false;
  static constexpr int lines = static_cast<int>(ceil_div(most_bytes, cache_line));
  static constexpr bool may_fill_lines = !Partial && most_bytes % cache_line == 0;

  /// Where a column lies in a row of adjacent elements.
  static constexpr Index byte_of(Index column) { return column * bytes_of<S>; }

  RowReader(const Matrix<const S>& table, Index /*all_columns*/, Index first, Index columns)
      : rows(byte_rows(table.data != nullptr ? table.at(0, first) : nullptr, table.row_stride)),
        bytes(Partial ? most_bytes : columns * bytes_of<S>),  // masked lanes are fetched too
        columns_(columns) {}

  /// The vector that starts `offset` columns after `first`.
  [[gnu::always_inline]] typename L::Vector load(const std::byte* row, Index offset) const {
    const auto* const from = reinterpret_cast<const S*>(row);
    return Partial ? L::load_first(from, columns_) : L::load(from + offset);
  }

  AdjacentRows<const std::byte> rows;
  Index bytes;  // from a row's address to the end of what is read

 private:
  Index columns_;
};

/// Loads the codes as they are. The kernel applies their scale and bias.
template <class L, int Vectors, bool Partial, int Bits>
class RowReader<L, Vectors, Partial, Quantized<Bits>> {
  using Format = RowFormat<Bits>;
  using Codes = CodeLanes<L, Bits>;

 public:
  static constexpr bool is_quantized = true;
  static constexpr int lines = static_cast<int>(
      ceil_div(Format::byte_of(Vectors * L::width) + Format::trailer_bytes, cache_line));
  static constexpr bool may_fill_lines = false;

  static constexpr Index byte_of(Index column) { return Format::byte_of(column); }

  RowReader(const Matrix<const Quantized<Bits>>& table, Index all_columns, Index first,
            Index columns)
      : rows(byte_rows(table.data != nullptr ? table.at(0, Format::byte_of(first)) : nullptr,
                       table.row_stride)),
        bytes((Format::byte_of(all_columns) - Format::byte_of(first)) * table.column_stride +
              Format::trailer_bytes),
        first_(first),
        columns_(columns),
        byte_stride_(table.column_stride) {}

  [[gnu::always_inline]] typename L::Vector load(const std::byte* row, Index offset) const {
    const auto* const codes = reinterpret_cast<const std::uint8_t*>(row);
    if constexpr (Partial && L::width > 1) {
      return Codes::load_row(codes, columns_);
    } else {
      return Codes::load(codes + Format::byte_of(offset), first_ + offset);
    }
  }

  /// Zeros for a row that is not `held`, whose trailer might lie past the end of `zero_row`.
  [[gnu::always_inline]] RowScale scale_of(const std::byte* row, bool held) const {
    const Index if_held = -static_cast<Index>(held);
    const std::byte* const trailer = row + ((bytes - Format::trailer_bytes) & if_held);
    return Codes::scale_at(reinterpret_cast<const std::uint8_t*>(trailer), byte_stride_ & if_held);
  }

  AdjacentRows<const std::byte> rows;
  Index bytes;

 private:
  Index first_;
  Index columns_;
  Index byte_stride_;
};

}  // namespace
}  // namespace rankops::detail
