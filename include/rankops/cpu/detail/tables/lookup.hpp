// Copies the rows of ids out of a table.
#pragma once

#include "rankops/cpu/detail/tables/resolve.hpp"
#include "rankops/cpu/detail/tensors/copy.hpp"

namespace rankops::detail {

/// output[i] = table[rules.row_of(ids[i])], or zeros. A table is never staged, whatever its layout:
/// the cost must not depend on its size. The output's elements are adjacent.
template <class S>
void look_up(Workspace& work, Matrix<const S> table, const Index* ids, Index count,
             const IdRules& rules, Index columns, Matrix<S> output) {
  if (columns == 0) return;
  const Index row_bytes = columns * bytes_of<S>;
  work.for_ranges(count, 2 * cycles_to_move(count, row_bytes), [&](Range range) {
    if (table.column_stride == 1) {
      run_kernel(GatherRows{.count = range.size(),
                            .bytes = row_bytes,
                            .source = byte_rows(table.data, table.row_stride),
                            .target = byte_rows(output.at(range.begin), output.row_stride),
                            .ids = ids + range.begin,
                            .rules = rules,
                            .scattered = true,
                            .streaming = is_streamed(count * row_bytes)});
      return;
    }
    for (Index at = range.begin; at < range.end; ++at) {
      if (const Index row = rules.row_of(ids[at]); row >= 0) {
        copy_strided(table.from(row, 0), output.from(at, 0), 1, columns);
      } else {
        zero_matrix(output.from(at, 0), 1, columns);
      }
    }
  });
}

/// Whether the shard holds each of these ids, which have passed their check.
inline bool holds_all(const IdRules& rules, const Index* ids, Range positions) {
  if (rules.start == 0 && rules.rows == rules.vocab_size) return true;
  bool outside = false;
  run_kernel(AnyOutside{positions.size(), ids + positions.begin, rules.start,
                        rules.start + rules.rows - 1, &outside});
  return !outside;
}

/// The same into another type, as bags of one id. Without `ids`, output[i] = table[i].
template <class S, class To>
void convert_rows(Workspace& work, Matrix<const S> table, const Index* ids, Index count,
                  const IdRules& rules, Index columns, Matrix<To> output) {
  if (columns == 0) return;
  work.for_ranges(count, 2 * cycles_to_move(count, columns * bytes_of<To>), [&](Range range) {
    in_index_blocks(range, [&](Range block) {
      const bool picked = ids != nullptr;
      const PickedRows<S> source{.table = picked ? table : table.from(block.begin, 0),
                                 .ids = picked ? ids + block.begin : counting.values,
                                 .rules = rules,
                                 .all_held = !picked || holds_all(rules, ids, block),
                                 .known = picked ? range.end - block.begin : block.size()};
      run_kernel(PoolRows<S, To>{.segments = block.size(),
                                 .columns = columns,
                                 .source = source,
                                 .starts = counting.values,
                                 .target = output.from(block.begin, 0),
                                 .zero = -0.F});
    });
  });
}

template <HalfBits S>
void look_up(Workspace& work, Matrix<const S> table, const Index* ids, Index count,
             const IdRules& rules, Index columns, Matrix<float> output) {
  convert_rows(work, table, ids, count, rules, columns, output);
}

}  // namespace rankops::detail
