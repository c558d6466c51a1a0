// The description of a batch of matrix products, C[g] = A[g] · B[g] for each group g.
//
// A group is a slot of batch_fc, or a weight block of rank_attention. One axis, the rows of C or
// the depth of the sum, is cut into pieces, and may differ in length from group to group.
#pragma once

#include "rankops/cuda/detail/tensors/rows.cuh"

namespace rankops::detail::on_gpu::inline RANKOPS_ISA {

/// Products load and store four neighbours at a time.
inline constexpr int quad = 4;

template <class T>
using Quad = Pack<T, quad>;

struct Range {
  Index begin;
  Index end;
};

/// One matrix for each group, made of lines: its rows, or its columns.
template <class T>
struct Lines {
  T* data = nullptr;
  Index group_stride = 0;
  Index line_stride = 0;
  Index step = 1;              // within a line
  const Index* map = nullptr;  // line i is stored as line map[i]; null for line i itself

  /// Whether a quad that starts at a multiple of four can be accessed at once.
  __device__ bool has_quads() const {
    const auto misaligned = reinterpret_cast<std::uintptr_t>(data) % alignof(Quad<T>);
    return step == 1 && ((group_stride | line_stride) & (quad - 1)) == 0 && misaligned == 0;
  }

  __device__ T* address(Index group, Index line, Index at) const {
    return data + group * group_stride + (map != nullptr ? map[line] : line) * line_stride +
           at * step;
  }

  Lines transposed() const { return {data, group_stride, step, line_stride}; }
};

/// The matrices of a view [G, rows, columns], row by row.
template <class T>
Lines<Stored<T>> matrices_of(const DeviceView<T>& view) {
  return {stored(view.data()), view.stride(0), view.stride(1), view.stride(2)};
}

/// A or B. Its outer axis is the one that C has too.
template <class T>
struct Factor {
  Lines<const T> lines;
  bool lines_by_depth = false;  // each line has one depth, and runs along the outer axis

  /// The same matrix, with its lines running the way in which memory does.
  Factor along_memory() const {
    if (lines.map != nullptr || magnitude(lines.step) <= magnitude(lines.line_stride)) return *this;
    return {lines.transposed(), !lines_by_depth};
  }
};

/// C, row by row. Sums go either to `lines`, rounded, or to `unrounded`.
template <class T>
struct Result {
  Lines<T> lines{};
  bool adds = false;
  Lines<const T> bias{};  // one line for each group, or no data
  Lines<SumType<T>> unrounded{};

  __device__ void store(Index group, Index row, Index column, SumType<T> sum) const {
    if (bias.data != nullptr) sum += widen(*bias.address(group, 0, column));
    deliver(*lines.address(group, row, column), sum, adds);
  }
};

struct Piece {
  Index group;
  Range range;  // may be empty
};

/// The cut axis of every group, in pieces of `length` at most, numbered group by group.
struct Pieces {
  Index groups = 0;
  Index extent = 0;               // of each group; with `starts`, a bound on all of them together
  const Index* starts = nullptr;  // group g spans [starts[g], starts[g + 1])
  Index length = 1;

  Index usual_extent() const { return starts != nullptr ? ceil_div(extent, groups) : extent; }

  Pieces of_length(Index piece_length) const { return {groups, extent, starts, piece_length}; }

  /// Only the device knows `starts`. One spare number for each group makes room for its last, short
  /// piece, so pieces can be numbered without a scan or a wait.
  __host__ __device__ Index count() const {
    return starts != nullptr ? extent / length + groups : groups * ceil_div(extent, length);
  }

  __device__ Index first_of(Index group) const {
    return starts != nullptr ? starts[group] / length + group : group * ceil_div(extent, length);
  }

  __device__ Range range_of(Index group) const {
    return starts != nullptr ? Range{starts[group], starts[group + 1]} : Range{0, extent};
  }

  __device__ Piece operator[](Index piece) const {
    const auto has_begun = [&](Index group) {
      return starts[group] < (piece - group + 1) * length;
    };
    const Index group = starts != nullptr ? partition_point(groups, has_begun) - 1
                                          : piece / ceil_div(extent, length);
    const Range whole = range_of(group);
    const Index begin = whole.begin + (piece - first_of(group)) * length;
    return {group, {begin, lesser(begin + length, whole.end)}};
  }
};

template <class T>
struct Product {
  Factor<T> a;
  Factor<T> b;
  Result<T> c;
  Pieces pieces;
  bool cuts_depth = false;  // else the rows are cut
  Index uncut = 0;          // the extent of the other of those two axes
  Index columns = 0;

  Index usual_rows() const { return cuts_depth ? uncut : pieces.usual_extent(); }
  Index usual_depth() const { return cuts_depth ? pieces.usual_extent() : uncut; }
};

}  // namespace rankops::detail::on_gpu::inline RANKOPS_ISA
