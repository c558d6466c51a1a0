// The description of a batch of matrix products, C[g] = A[g] · B[g] for each group g.
//
// A group is a slot of batch_fc, or a weight block of rank_attention. One axis, the rows of C or
// the depth of the sum, is cut into pieces, and may differ in length from group to group.
#pragma once

#include "rankops/cuda/detail/tensors/rows.cuh"
#include "rankops/ops/activation.hpp"

namespace rankops::detail::on_gpu {

/// Products load and store four neighbours at a time.
inline constexpr int quad = 4;

template <class T>
using Quad = Pack<T, quad>;

/// One matrix for each group, made of lines: its rows, or its columns.
template <class T>
struct Lines {
  T* data = nullptr;
  Index group_stride = 0;
  Index line_stride = 0;
  Index step = 1;              // within a line
  const Index* map = nullptr;  // line i is stored as line map[i]; null for line i itself

  /// Whether N neighbours that start at a multiple of N can be accessed at once.
  template <int N>
  __device__ bool has_packs() const {
    constexpr std::size_t alignment = alignof(Pack<std::remove_const_t<T>, N>);
    const auto strides = to_size(group_stride | line_stride) * sizeof(T);
    return step == 1 && (reinterpret_cast<std::uintptr_t>(data) | strides) % alignment == 0;
  }

  __device__ T* address(Index group, Index line, Index at) const {
    return data + group * group_stride + (map != nullptr ? map[line] : line) * line_stride +
           at * step;
  }

  /// The starts of the first lines of `lines` that lie `apart`, and null for those past its end.
  /// All loads from the map start before the first is used.
  template <std::size_t Count>
  __device__ void locate(T* (&starts)[Count], Index group, Range lines, int apart) const {
    Index numbers[Count];
#pragma unroll
    for (int at = 0; at < int{Count}; ++at) {
      numbers[at] = lines.begin + at * apart;
      if (map != nullptr && numbers[at] < lines.end) numbers[at] = map[numbers[at]];
    }
#pragma unroll
    for (int at = 0; at < int{Count}; ++at) {
      const bool exists = lines.begin + at * apart < lines.end;
      starts[at] = exists ? data + group * group_stride + numbers[at] * line_stride : nullptr;
    }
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

  /// The same matrix with these lines. Lines that go through a map must be the right ones already.
  Factor with_lines_by_depth(bool by_depth) const {
    return by_depth == lines_by_depth ? *this : Factor{lines.transposed(), by_depth};
  }

  /// The same matrix, with its lines running the way in which memory does.
  Factor along_memory() const {
    const bool stays =
        lines.map != nullptr || magnitude(lines.step) <= magnitude(lines.line_stride);
    return with_lines_by_depth(stays == lines_by_depth);
  }
};

template <class Sum, int N>
__device__ Pack<Sum, N> rectified_if(bool rectifies, Pack<Sum, N> sums) {
  if (!rectifies) return sums;
  for (int lane = 0; lane < N; ++lane) sums[lane] = ReluRule::value<OneLane<Sum>>(sums[lane]);
  return sums;
}

/// One row of C.
template <class Out>
class ResultRow {
 public:
  __device__ ResultRow(const Lines<Out>& lines, Index group, Index row, bool adds, bool rectifies)
      : first_(lines.address(group, row, 0)),
        step_(lines.step),
        has_quads_(lines.template has_packs<quad>()),
        adds_(adds),
        rectifies_(rectifies) {}

  /// Writes the first four of `columns`, or all if they are fewer.
  __device__ void store(Range columns, Quad<SumType<Out>> sums) const {
    const Index count = columns.end - columns.begin;
    sums = rectified_if(rectifies_, sums);
    if (count >= quad && has_quads_) {
      deliver(*reinterpret_cast<Quad<Out>*>(first_ + columns.begin), sums, adds_);
      return;
    }
#pragma unroll 1
    for (int lane = 0; lane < quad && lane < count; ++lane) {
      deliver(first_[(columns.begin + lane) * step_], sums[0], adds_);
      sums = {{sums[1], sums[2], sums[3], 0}};
    }
  }

 private:
  Out* first_;
  Index step_;
  bool has_quads_;
  bool adds_;
  bool rectifies_;
};

/// C, row by row. Sums go either to `lines`, rounded, or to `unrounded`, which only 16-bit T have.
template <class T>
struct Result {
  Lines<T> lines{};
  bool adds = false;
  Lines<const T> bias{};  // one line for each group, or no data
  Lines<SumType<T>> unrounded{};
  bool rectifies = false;  // after the bias

  static Result of_sums(const Lines<SumType<T>>& sums) {
    if constexpr (HalfElement<T>) {
      return {{}, false, {}, sums};
    } else {
      return {sums};
    }
  }

  __host__ __device__ bool present() const { return lines.data != nullptr; }

  /// The bias of the first four of `columns`, and zero where there is none.
  __device__ Quad<SumType<T>> bias_at(Index group, Range columns) const {
    Quad<SumType<T>> values{};
#pragma unroll
    for (int lane = 0; lane < quad; ++lane) {
      if (bias.data == nullptr || columns.begin + lane >= columns.end) continue;
      values[lane] =
          widen(bias.data[group * bias.group_stride + (columns.begin + lane) * bias.step]);
    }
    return values;
  }

  /// Calls use(row) with a `ResultRow` of the right type.
  template <class Use>
  __device__ void with_row(Index group, Index at, const Use& use) const {
    if (HalfElement<T> && unrounded.data != nullptr) {
      use(ResultRow<SumType<T>>(unrounded, group, at, adds, rectifies));
    } else {
      use(ResultRow<T>(lines, group, at, adds, rectifies));
    }
  }

  /// One element of `lines`, with its bias and ReLU.
  __device__ void store(Index group, Index at, Index column, SumType<T> sum) const {
    Quad<SumType<T>> biased = bias_at(group, {column, column + 1});
    biased[0] += sum;
    deliver(*lines.address(group, at, column), rectified_if(rectifies, biased)[0], adds);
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

  /// Only the device knows `starts`. One spare number for each group makes room for its last, short
  /// piece, so pieces can be numbered without a scan or a wait.
  __host__ __device__ Index count() const {
    return starts != nullptr ? extent / length + groups : groups * ceil_div(extent, length);
  }

  /// Sets the `length`, to a multiple of `step`, with which all jobs end soonest. They run in waves
  /// of `resident` jobs, and each costs as much as `overhead` more of the length would.
  void cut(Index jobs_in_a_piece, Index resident, Index step, Index overhead) {
    const Index spare = starts != nullptr ? 1 : 0;
    Index least_time = INT64_MAX;
    for (Index waves = 1; waves <= most_planned_waves; ++waves) {
      const Index cuts = greater(waves * resident / (groups * jobs_in_a_piece) - spare, 1);
      const Index tried = round_up(greater(ceil_div(usual_extent(), cuts), 1), step);
      const Index jobs = groups * jobs_in_a_piece * (ceil_div(usual_extent(), tried) + spare);
      const Index time = ceil_div(jobs, resident) * (tried + overhead);
      if (time >= least_time) continue;
      least_time = time;
      length = tried;
    }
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
  Result<T> column_sums{};  // B summed over the depth; only if that is cut, and B has no map

  Index usual_rows() const { return cuts_depth ? uncut : pieces.usual_extent(); }
  Index usual_depth() const { return cuts_depth ? pieces.usual_extent() : uncut; }
};

/// How a product falls into jobs. Jobs that share rows of A are neighbours, and meet in the cache.
struct Tiling {
  Index down;  // tiles in one piece
  Index across;
  Index jobs;
};

/// What one block or one warp does at a time.
struct Job {
  Index group;
  Index result_group;
  Range rows;
  Range columns;
  Range depth;
};

/// A piece of the depth gives a partial sum, which goes to the result group of its own number.
template <class Tile, class T>
__device__ Job job_of(const Product<T>& product, const Tiling& tiling, Index number) {
  const auto range = [](Index tile, Index size, Index end) {
    return Range{tile * size, lesser((tile + 1) * size, end)};
  };
  const Range columns = range(number % tiling.across, Tile::width, product.columns);
  const Index strip = number / tiling.across;
  const Index piece_number = strip / tiling.down;
  const Piece piece = product.pieces[piece_number];
  if (!product.cuts_depth) {
    return {piece.group, piece.group, piece.range, columns, {0, product.uncut}};
  }
  const bool is_spare = piece.range.begin >= piece.range.end;
  const Range rows = range(strip % tiling.down, Tile::height, is_spare ? 0 : product.uncut);
  return {piece.group, piece_number, rows, columns, piece.range};
}

}  // namespace rankops::detail::on_gpu
