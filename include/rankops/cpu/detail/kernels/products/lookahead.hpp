// Fetches the operands of a product's next step while the tiles of this one are computed.
//
// A step starts by copying its operands, or by walking down their columns. Either would wait for
// memory with the arithmetic idle, and then compute with memory idle.
#pragma once

#include "rankops/cpu/detail/kernels/memory.hpp"

namespace rankops::detail::inline RANKOPS_ISA {

/// What a pass over B prefetches: from so many bytes after its start, and `step` more for each
/// vector.
struct Ahead {
  Index bytes;
  Index step;
};

class Lookahead {
 public:
  /// For up to two operands, in the order in which they will be needed.
  template <class S>
  [[gnu::always_inline]] void add(const AdjacentRows<const S>& rows, Index count, Index columns) {
    if (columns == 0) return;
    const bool one_run = rows.is_one_run(columns);
    Operand& operand = operands_[count_++];
    operand.rows = byte_rows(rows.data, rows.stride);
    operand.rows.index = rows.index;
    operand.count = one_run ? 1 : count;
    operand.bytes = (one_run ? count : 1) * columns * bytes_of<S>;
    if (may_straddle(operand.rows.data, operand.rows.stride)) operand.bytes += cache_line - 1;
    pieces_ += operand.count * ceil_div(operand.bytes, piece);
  }

  bool is_full() const { return count_ == 2; }

  /// Spreads the operands evenly over so many calls of `step`. Returns whether there is any work.
  bool spread_over(Index steps) {
    pieces_ = steps == 0 ? 0 : lesser(ceil_div(pieces_, steps), most_pieces_ahead);
    return pieces_ > 0;
  }

  [[gnu::always_inline]] void step() {
    for (Index pieces = pieces_; pieces > 0; --pieces, next_ += piece) {
      if (next_ >= end_ && !start_row()) return;
      prefetch_past<2>(row_start_, next_);
      prefetch_past<2>(row_start_, next_ + cache_line);
    }
  }

 private:
  static constexpr Index piece = 2 * cache_line;

  struct Operand {
    AdjacentRows<const std::byte> rows;
    Index count;
    Index bytes;
  };

  [[gnu::always_inline]] bool start_row() {
    if (row_ == operands_[operand_].count) {
      if (operand_ + 1 == count_) {
        pieces_ = 0;
        return false;
      }
      ++operand_;
      row_ = 0;
    }
    row_start_ = operands_[operand_].rows[row_++];
    next_ = 0;
    end_ = operands_[operand_].bytes;
    return true;
  }

  Operand operands_[2];
  int count_ = 0;
  int operand_ = 0;
  Index row_ = 0;
  const std::byte* row_start_ = nullptr;
  Index next_ = 0;  // in bytes from there
  Index end_ = 0;
  Index pieces_ = 0;  // in all, and after `spread_over` for each step
};

}  // namespace rankops::detail
