// Copies the rows of ids out of a table.
#pragma once

#include "rankops/cpu/detail/tensors/copy.hpp"

namespace rankops::detail::inline RANKOPS_ISA {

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

}  // namespace rankops::detail::inline RANKOPS_ISA
