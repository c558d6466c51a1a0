// Copies, conversions and zeroing of whole tensors in any layout.
#pragma once

#include <cstring>

#include "rankops/core/view.hpp"
#include "rankops/cpu/detail/runtime/run_kernel.hpp"
#include "rankops/cpu/detail/runtime/workspace.hpp"

namespace rankops::detail {

/// Whether an output of this size is written past the cache.
constexpr bool is_streamed(Index bytes) { return bytes >= least_streamed_bytes; }

template <class T>
using StoredAs = std::conditional_t<std::is_const_v<T>, const Stored<std::remove_const_t<T>>,
                                    Stored<std::remove_const_t<T>>>;

template <class T>
StoredAs<T>* stored(T* data) {
  return reinterpret_cast<StoredAs<T>*>(data);
}

/// For a view with evenly spaced rows.
template <class T>
Matrix<StoredAs<T>> matrix_of(const View<T>& view) {
  const Layout& layout = layout_of(view);
  return {stored(view.data()), row_stride(layout).value_or(0), last_stride(layout)};
}

/// Cuts two layouts of one shape into blocks that are matrices in both, and calls
/// block(offset in a, offset in b, rows, columns, row stride in a, row stride in b) in parallel.
template <class Block>
void for_blocks(Workspace& work, const Layout& a, const Layout& b, Index element_bytes,
                const Block& block) {
  if (a.size == 0) return;
  if (is_row_major(a) && is_row_major(b)) {
    work.for_ranges(a.size, cycles_to_move(1, a.size * element_bytes),
                    [&](Range run) { block(run.begin, run.begin, 1, run.size(), 0, 0); });
    return;
  }
  const Index columns = last_extent(a);
  const Index rows = row_count(a.shape);
  const std::optional<Index> a_even = row_stride(a);
  const std::optional<Index> b_even = row_stride(b);
  const bool even = a_even && b_even;
  const int inner = a.shape.ndim() - 2;
  const Index even_rows = even ? rows : a.shape[inner];
  const Index a_stride = even ? *a_even : a.strides[inner];
  const Index b_stride = even ? *b_even : b.strides[inner];
  work.for_ranges(rows, cycles_to_move(rows, columns * element_bytes), [&](Range range) {
    for (Index row = range.begin; row < range.end;) {
      const Index count = lesser(even_rows - row % even_rows, range.end - row);
      block(row_offset(a, row), row_offset(b, row), count, columns, a_stride, b_stride);
      row += count;
    }
  });
}

/// Element by element, in squares that keep a transposing copy in cache.
template <class T>
void copy_strided(Matrix<const T> from, Matrix<T> to, Index rows, Index columns) {
  constexpr Index side = transposed_side;
  for (Index top = 0; top < rows; top += side) {
    for (Index left = 0; left < columns; left += side) {
      for (Index row = top; row < lesser(top + side, rows); ++row) {
        for (Index column = left; column < lesser(left + side, columns); ++column) {
          std::memcpy(static_cast<void*>(to.at(row, column)), from.at(row, column), sizeof(T));
        }
      }
    }
  }
}

/// Bit for bit, on the calling thread.
template <class T>
void copy_matrix(Matrix<const T> from, Matrix<T> to, Index rows, Index columns,
                 bool streaming = false) {
  if (rows == 0 || columns == 0) return;
  if (from.column_stride != 1 || to.column_stride != 1) {
    copy_strided(from, to, rows, columns);
  } else if (rows == 1 || (from.row_stride == columns && to.row_stride == columns)) {
    std::memcpy(static_cast<void*>(to.data), from.data, to_size(rows * columns) * sizeof(T));
  } else {
    run_kernel(GatherRows{.count = rows,
                          .bytes = columns * bytes_of<T>,
                          .source = byte_rows(from.data, from.row_stride),
                          .target = byte_rows(to.data, to.row_stride),
                          .streaming = streaming});
  }
}

/// to = from, or to += from, for tensors of one shape. Equal types are copied bit for bit.
template <class From, class To>
void copy_view(Workspace& work, const View<const From>& from, const View<To>& to,
               bool accumulate = false) {
  const Layout& source_layout = layout_of(from);
  const Layout& target_layout = layout_of(to);
  const auto block = [&](Index from_at, Index to_at, Index rows, Index columns, Index from_stride,
                         Index to_stride) {
    const Matrix<const Stored<From>> source{stored(from.data()) + from_at, from_stride,
                                            last_stride(source_layout)};
    const Matrix<Stored<To>> target{stored(to.data()) + to_at, to_stride,
                                    last_stride(target_layout)};
    if constexpr (std::same_as<From, To>) {
      if (!accumulate) {
        return copy_matrix(source, target, rows, columns, is_streamed(to.size() * bytes_of<To>));
      }
    }
    if constexpr (SummableElement<To>) {
      run_kernel(Convert<Stored<From>, Stored<To>>{rows, columns, source, target, accumulate});
    }
  };
  for_blocks(work, source_layout, target_layout, bytes_of<To>, block);
}

/// On the calling thread.
template <class T>
void zero_matrix(Matrix<T> matrix, Index rows, Index columns) {
  const auto zero = [](void* data, Index count) {
    std::memset(data, 0, to_size(count) * sizeof(T));
  };
  if (rows == 0 || columns == 0) return;
  if (matrix.column_stride == 1 && matrix.row_stride == columns) {
    zero(matrix.data, rows * columns);
  } else if (matrix.column_stride == 1) {
    for (Index row = 0; row < rows; ++row) zero(matrix.at(row), columns);
  } else {
    for (Index row = 0; row < rows; ++row) {
      for (Index column = 0; column < columns; ++column) zero(matrix.at(row, column), 1);
    }
  }
}

template <class T>
void zero_view(Workspace& work, const View<T>& view) {
  const Layout& layout = layout_of(view);
  for_blocks(work, layout, layout, bytes_of<T>,
             [&](Index at, Index, Index rows, Index columns, Index stride, Index) {
               zero_matrix<T>({view.data() + at, stride, last_stride(layout)}, rows, columns);
             });
}

}  // namespace rankops::detail
