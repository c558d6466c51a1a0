// Which ids a shard of a table holds, and which are errors: shared by every lookup.
#pragma once

#include <utility>

#include "rankops/ops/operands.hpp"

namespace rankops {

/// What an id outside [0, vocab_size) means.
enum class BadIds : std::uint8_t {
  error,  ///< an `IndexError`
  zero    ///< a row of zeros with no gradient, as for padding
};

namespace detail {

struct IdRules {
  Index start = 0;             // the id of the shard's first row
  Index rows = 0;              // how many of the shard's rows have an id in the vocabulary
  Index vocab_size = dynamic;  // ids must lie below it; dynamic when no id is an error

  RANKOPS_HOST_DEVICE constexpr bool holds(Index id) const {
    return to_size(id) - to_size(start) < to_size(rows);
  }

  /// The shard's row for `id`, or −1.
  RANKOPS_HOST_DEVICE constexpr Index row_of(Index id) const { return holds(id) ? id - start : -1; }

  RANKOPS_HOST_DEVICE constexpr bool refuses(Index id) const {
    return vocab_size != dynamic && !is_below(id, vocab_size);
  }
};

constexpr void require_start_index(const char* op, Index start_index, Index table_rows) {
  require(start_index >= 0 && start_index <= max_index - table_rows, op,
          "start_index must be at least 0, and the shard's ids must fit in 63 bits", "start_index",
          start_index, "table rows", table_rows);
}

constexpr IdRules id_rules(const char* op, Index table_rows, Index start_index, Index vocab_size,
                           BadIds bad_ids) {
  require_start_index(op, start_index, table_rows);
  require(vocab_size >= dynamic, op, "vocab_size must be at least 0, or dynamic", "vocab_size",
          vocab_size);
  if (vocab_size == dynamic) return {.start = start_index, .rows = table_rows};
  return {.start = start_index,
          .rows = lesser(table_rows, greater(vocab_size - start_index, 0)),
          .vocab_size = bad_ids == BadIds::error ? vocab_size : dynamic};
}

/// With `strict`, a table is the whole vocabulary, unless `vocab_size` or `BadIds::zero` says that
/// there are other ids.
template <class Args>
constexpr IdRules id_rules(const char* op, Index table_rows, const Args& args, bool strict) {
  const bool whole = strict && args.vocab_size == dynamic && args.bad_ids == BadIds::error;
  require(!whole || args.start_index == 0, op,
          "a shard needs vocab_size, or else BadIds::zero, which reads all other ids as zeros",
          "start_index", args.start_index);
  return id_rules(op, table_rows, args.start_index, whole ? table_rows : args.vocab_size,
                  args.bad_ids);
}

/// `position` counts in row-major order.
[[noreturn]] inline void refuse_id(const char* op, IndexValue id, Index position,
                                   Index vocab_size) {
  fail<IndexError>(op, "ids holds id ", id, " at position ", position,
                   ", but ids must lie in [0, vocab_size) = [0, ", vocab_size,
                   "); a shard needs the vocab_size of the whole table, and padding needs "
                   "BadIds::zero or a bag's padding_id");
}

/// Padding is compared with ids after both are widened to 64 bits, so 32-bit ids cannot match
/// every value. `name` is that of the option.
template <class Space>
void require_possible_padding(const char* op, const char* name, Index padding,
                              const IndexView<Space>& ids) {
  const ElementType type = index_type(ids);
  if ((type == element_type_of<std::int32_t> && !std::in_range<std::int32_t>(padding)) ||
      (type == element_type_of<std::uint32_t> && !std::in_range<std::uint32_t>(padding))) {
    fail<ShapeError>(op, name, " is ", padding, ", which integers of the type ", type,
                     " cannot hold, so it would match nothing");
  }
}

/// The rules of a sparse gradient's two outputs.
constexpr void require_sparse_outputs(const char* op, const Shape& rows, const Shape& grad_rows,
                                      Index ids, Index table_rows, Index width) {
  require(rows.ndim() == 1 && rows[0] >= lesser(ids, table_rows), op,
          "rows must have shape [C], with C at least min(number of ids, table_rows)", "rows", rows,
          "ids", ids, "table_rows", table_rows);
  require(grad_rows == Shape{rows[0], width}, op, "grad_rows must have shape [C, D]", "grad_rows",
          grad_rows, "C", rows[0], "D", width);
}

constexpr void require_table_rows(const char* op, Index table_rows) {
  require(table_rows >= 0, op, "table_rows is required, and must be at least 0", "table_rows",
          table_rows);
}

}  // namespace detail
}  // namespace rankops
