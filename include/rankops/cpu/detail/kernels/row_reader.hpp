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

/// Reads the columns from `first` on, in a table that has rows. A row is known by the address of
/// that column, and a missing one by `zero_row`. Only `Partial` rows are shorter than a vector.
template <class L, bool Partial, class S>
class RowReader {
 public:
  RowReader(const Matrix<const S>& table, Index /*all_columns*/, Index first, Index columns)
      : rows(byte_rows(table.data != nullptr ? table.at(0, first) : nullptr, table.row_stride)),
        columns_(columns),
        straddles_(may_straddle(rows.data, rows.stride)) {}

  template <int Vectors>
  [[gnu::always_inline]] void prefetch(const std::byte* row) const {
    constexpr int lines = static_cast<int>(ceil_div(Vectors * L::width * bytes_of<S>, cache_line));
    // Masked lanes are fetched too.
    prefetch_lines<lines>(row, (Partial ? L::width : columns_) * bytes_of<S>, straddles_);
  }

  /// A function from an offset in columns to the vector that starts there.
  [[gnu::always_inline]] auto open(const std::byte* row) const {
    return [this, from = reinterpret_cast<const S*>(row)](Index offset)
               __attribute__((always_inline)) {
                 return Partial ? L::load_first(from, columns_) : L::load(from + offset);
               };
  }

  AdjacentRows<const std::byte> rows;

 private:
  Index columns_;
  bool straddles_;
};

template <class L, bool Partial, int Bits>
class RowReader<L, Partial, Quantized<Bits>> {
  using Format = RowFormat<Bits>;
  using Codes = CodeLanes<L, Bits>;

 public:
  RowReader(const Matrix<const Quantized<Bits>>& table, Index all_columns, Index first,
            Index columns)
      : rows(byte_rows(table.data != nullptr ? table.at(0, Format::byte_of(first)) : nullptr,
                       table.row_stride)),
        first_(first),
        columns_(columns),
        byte_stride_(table.column_stride),
        to_trailer_((Format::byte_of(all_columns) - Format::byte_of(first)) * byte_stride_) {}

  template <int Vectors>
  [[gnu::always_inline]] void prefetch(const std::byte* row) const {
    constexpr Index bytes = Format::byte_of(Vectors * L::width) + Format::trailer_bytes;
    prefetch_lines<ceil_div(bytes, cache_line)>(row, bytes, false);
    prefetch_past(row, to_trailer_ + Format::trailer_bytes - 1);
  }

  [[gnu::always_inline]] auto open(const std::byte* row) const {
    const auto* const codes = reinterpret_cast<const std::uint8_t*>(row);
    const bool missing = row == zero_row;
    const RowScale its =
        Codes::scale_at(codes + (missing ? 0 : to_trailer_), missing ? 0 : byte_stride_);
    return [this, codes, scale = L::splat(its.scale), bias = L::splat(its.bias)](Index offset)
               __attribute__((always_inline)) {
                 if constexpr (Partial && L::width > 1) {
                   return L::multiply_add(scale, Codes::load_row(codes, columns_), bias);
                 } else {
                   const std::uint8_t* const from = codes + Format::byte_of(offset);
                   return L::multiply_add(scale, Codes::load(from, first_ + offset), bias);
                 }
               };
  }

  AdjacentRows<const std::byte> rows;

 private:
  Index first_;
  Index columns_;
  Index byte_stride_;
  Index to_trailer_;
};

}  // namespace
}  // namespace rankops::detail
