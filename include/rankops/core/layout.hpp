// Where a tensor's elements lie, whatever their type and memory space.
#pragma once

#include <optional>
#include <utility>

#include "rankops/core/shape.hpp"

namespace rankops::detail {

/// Normalised: an axis of extent 1, and every axis of an empty tensor, has its row-major stride.
struct Layout {
  Shape shape;
  AxisList strides;
  Index size = 0;
};

constexpr Layout row_major(const Shape& shape) {
  Layout layout{.shape = shape, .strides = shape, .size = 1};
  Index stride = 1;
  for (int axis = shape.ndim() - 1; axis >= 0; --axis) {
    require(shape[axis] >= 0, "View", "every extent must be known", "shape", shape);
    layout.strides[axis] = stride;
    stride = times("View", stride, greater(shape[axis], 1));
    layout.size *= shape[axis];
  }
  return layout;
}

constexpr Layout strided(const Shape& shape, const AxisList& strides) {
  require(strides.ndim() == shape.ndim(), "View", "there must be one stride for each axis", "shape",
          shape, "strides", strides);
  Layout layout = row_major(shape);
  if (layout.size == 0) return layout;
  Index packed = 1;
  Index reach = 0;
  for (int axis = shape.ndim() - 1; axis >= 0; --axis) {
    const Index stride = shape[axis] == 1 ? packed : strides[axis];
    require(stride >= -max_index && product_fits(magnitude(stride), shape[axis]) &&
                magnitude(stride) * (shape[axis] - 1) <= max_index - reach,
            "View", "every offset must fit in 63 bits", "shape", shape, "strides", strides);
    reach += magnitude(stride) * (shape[axis] - 1);
    layout.strides[axis] = stride;
    packed = stride * shape[axis];
  }
  return layout;
}

/// Whether axes [0, end) can be walked with the stride of the last of them.
constexpr bool merges(const Layout& layout, int end) {
  for (int axis = 1; axis < end; ++axis) {
    if (layout.strides[axis - 1] != layout.strides[axis] * layout.shape[axis]) {
      return layout.size == 0;
    }
  }
  return true;
}

constexpr Index last_extent(const Layout& layout) {
  return layout.shape.ndim() == 0 ? 1 : layout.shape.back();
}

constexpr Index last_stride(const Layout& layout) {
  return layout.shape.ndim() == 0 ? 1 : layout.strides.back();
}

constexpr bool is_row_major(const Layout& layout) {
  return last_stride(layout) == 1 && merges(layout, layout.shape.ndim());
}

/// A row is a run along the last axis.
constexpr Index row_count(const Shape& shape) {
  Index rows = 1;
  for (int axis = 0; axis + 1 < shape.ndim(); ++axis) rows *= shape[axis];
  return rows;
}

/// The distance between rows, if it is always the same.
constexpr std::optional<Index> row_stride(const Layout& layout) {
  for (int axis = layout.shape.ndim() - 2; axis >= 0; --axis) {
    if (layout.shape[axis] == 1) continue;
    if (!merges(layout, axis + 1)) return std::nullopt;
    return layout.strides[axis];
  }
  return last_extent(layout) * last_stride(layout);
}

constexpr Index row_offset(const Layout& layout, Index row) {
  Index offset = 0;
  for (int axis = layout.shape.ndim() - 2; axis > 0; --axis) {
    offset += row % layout.shape[axis] * layout.strides[axis];
    row /= layout.shape[axis];
  }
  return offset + row * layout.strides[0];
}

/// Whether two different indices name one element. Exact, also for interleaved axes.
class RepeatSearch {
 public:
  constexpr explicit RepeatSearch(const Layout& layout) {
    for (int axis = 0; axis < layout.shape.ndim(); ++axis) {
      if (layout.shape[axis] < 2) continue;
      int at = count_++;
      const Axis next{.step = magnitude(layout.strides[axis]), .last = layout.shape[axis] - 1};
      for (; at > 0 && axes_[at - 1].step > next.step; --at) axes_[at] = axes_[at - 1];
      axes_[at] = next;
    }
    for (int at = 1; at < count_; ++at) {
      axes_[at].reach_below = axes_[at - 1].reach_below + axes_[at - 1].step * axes_[at - 1].last;
    }
  }

  constexpr bool found() const {
    return count_ > 0 && (axes_[0].step == 0 || cancels(count_ - 1, 0, false));
  }

 private:
  struct Axis {
    Index step = 0;
    Index last = 0;
    Index reach_below = 0;  // how far all axes with smaller steps can move together
  };

  // Whether moves along axes [0, at] can bring `offset` back to zero, with at least one move in
  // all.
  constexpr bool cancels(int at, Index offset, bool moved) const {
    if (at < 0) return moved && offset == 0;
    const Axis& axis = axes_[at];
    const Index low = greater(-axis.last, (-axis.reach_below - offset) / axis.step);
    const Index high = lesser(axis.last, (axis.reach_below - offset) / axis.step);
    for (Index move = low; move <= high; ++move) {
      if (cancels(at - 1, offset + move * axis.step, moved || move != 0)) return true;
    }
    return false;
  }

  Axis axes_[max_ndim];
  int count_ = 0;
};

constexpr bool repeats_elements(const Layout& layout) {
  return !is_row_major(layout) && RepeatSearch(layout).found();
}

/// Whether every element between the lowest and the highest is one of the tensor's, in any order.
constexpr bool has_no_gaps(const Layout& layout) {
  // Each axis must step no further than just past all that the axes of smaller steps reach.
  for (int axis = 0; axis < layout.shape.ndim(); ++axis) {
    const Index step = magnitude(layout.strides[axis]);
    Index reach = 1;
    for (int other = 0; other < layout.shape.ndim(); ++other) {
      const Index its_step = magnitude(layout.strides[other]);
      if (its_step < step) reach += its_step * (layout.shape[other] - 1);
    }
    if (layout.shape[axis] > 1 && step > reach) return false;
  }
  return true;
}

constexpr void require_axis(const char* op, const Shape& shape, int axis) {
  require(axis >= 0 && axis < shape.ndim(), op, "axis must lie in [0, ndim)", "axis", axis, "shape",
          shape);
}

constexpr Layout with_axes_swapped(Layout layout, int a, int b) {
  require_axis("View::transposed", layout.shape, a);
  require_axis("View::transposed", layout.shape, b);
  std::swap(layout.shape[a], layout.shape[b]);
  std::swap(layout.strides[a], layout.strides[b]);
  return layout;
}

constexpr Layout with_axes_reversed(Layout layout) {
  for (int a = 0, b = layout.shape.ndim() - 1; a < b; ++a, --b) {
    layout = with_axes_swapped(layout, a, b);
  }
  return layout;
}

/// The strides that give `from`'s elements, in row-major order, the shape `shape`.
constexpr AxisList reshaped_strides(const Layout& from, const Shape& shape) {
  const Layout packed = row_major(shape);
  require(packed.size == from.size, "View::reshaped", "the number of elements must stay the same",
          "shape", from.shape, "new shape", shape);
  AxisList strides = packed.strides;
  if (from.size == 0) return strides;
  // From the last axis on, cut each new axis out of a run of evenly spaced elements.
  int next = from.shape.ndim() - 1;
  Index run = 1;
  Index step = 1;
  for (int axis = shape.ndim() - 1; axis >= 0; --axis) {
    for (; run % shape[axis] != 0; run *= from.shape[next--]) {
      if (run == 1) step = from.strides[next];
      require(from.shape[next] == 1 || from.strides[next] == step * run, "View::reshaped",
              "the new shape must be possible without a copy", "shape", from.shape, "strides",
              from.strides, "new shape", shape);
    }
    strides[axis] = step;
    step *= shape[axis];
    run /= shape[axis];
  }
  return strides;
}

/// How many of start, start + step, ... come before `stop`.
constexpr Index slice_extent(const Shape& shape, int axis, Index start, Index stop, Index step) {
  require_axis("View::sliced", shape, axis);
  require(step > 0 ? 0 <= start && start <= stop && stop <= shape[axis]
                   : step < 0 && -1 <= stop && stop <= start && start < shape[axis],
          "View::sliced",
          "the slice must lie within the axis, and step must lead from start to stop", "extent",
          shape[axis], "start", start, "stop", stop, "step", step);
  return start == stop ? 0 : 1 + magnitude((magnitude(stop - start) - 1) / step);
}

}  // namespace rankops::detail
