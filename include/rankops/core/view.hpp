// Borrowed, strided memory.
#pragma once

#include <concepts>
#include <type_traits>

#include "rankops/core/sources.hpp"

namespace rankops {

namespace detail {
struct ViewAccess;
}  // namespace detail

/// A tensor in memory that someone else owns. Default-constructed it is *absent*, which differs
/// from empty. `Space` is `Host` by default.
template <class T, MemorySpace Space>
class View {
 public:
  using element_type = T;

  constexpr View() = default;

  /// Row-major.
  constexpr View(T* data, const Shape& shape)
      : data_(data), layout_(detail::row_major(shape)), present_(true) {}

  /// `data` points at element [0, ..., 0]. Strides count elements, and may have any sign.
  constexpr View(T* data, const Shape& shape, const detail::AxisList& strides)
      : data_(data), layout_(detail::strided(shape, strides)), present_(true) {}

  template <detail::ViewableAs<T> U>
  constexpr View(const View<U, Space>& other)
      : data_(other.data_), layout_(other.layout_), present_(other.present_) {}

  /// From an xtensor array or an mdspan, with its axes; from any other contiguous range, with one.
  template <detail::ViewSource X>
    requires std::same_as<Space, Host> && detail::ViewableAs<detail::ElementOf<X>, T>
  constexpr View(X&& source)
      : data_(detail::origin_of(source)), layout_(detail::source_layout(source)), present_(true) {}

  /// Row-major. A `ShapeError` unless the range has exactly the shape's number of elements.
  template <detail::FlatSource X>
    requires std::same_as<Space, Host> && detail::ViewableAs<detail::ElementOf<X>, T>
  constexpr View(X&& range, const Shape& shape) : View(std::ranges::data(range), shape) {
    detail::require(size() == std::ranges::ssize(range), "View",
                    "the range must have as many elements as the shape", "size",
                    std::ranges::size(range), "shape", shape);
  }

  constexpr bool present() const { return present_; }
  constexpr T* data() const { return data_; }
  constexpr const Shape& shape() const { return layout_.shape; }
  constexpr int ndim() const { return layout_.shape.ndim(); }
  constexpr Index size() const { return layout_.size; }

  /// An axis of extent 1 reports the stride that it would have if it were packed.
  constexpr Index stride(std::integral auto axis) const { return layout_.strides[axis]; }

  /// The same elements in row-major order. A `ShapeError` if that would need a copy.
  constexpr View reshaped(const Shape& shape) const {
    require_present("View::reshaped");
    return {data_, shape, detail::reshaped_strides(layout_, shape)};
  }

  /// All axes in reverse order.
  constexpr View transposed() const {
    require_present("View::transposed");
    const detail::Layout layout = detail::with_axes_reversed(layout_);
    return {data_, layout.shape, layout.strides};
  }

  /// Two axes swapped.
  constexpr View transposed(int axis, int other_axis) const {
    require_present("View::transposed");
    const detail::Layout layout = detail::with_axes_swapped(layout_, axis, other_axis);
    return {data_, layout.shape, layout.strides};
  }

  /// Indices start, start + step, ... before `stop`. `sliced(axis, n - 1, -1, -1)` reverses.
  constexpr View sliced(int axis, Index start, Index stop, Index step = 1) const {
    require_present("View::sliced");
    const Index extent = detail::slice_extent(shape(), axis, start, stop, step);
    detail::Layout layout = layout_;
    layout.shape[axis] = extent;
    if (extent > 1) layout.strides[axis] *= step;
    const bool empty = size() == 0 || extent == 0;
    return {empty ? data_ : data_ + start * stride(axis), layout.shape, layout.strides};
  }

 private:
  template <class, MemorySpace>
  friend class View;
  friend detail::ViewAccess;

  constexpr void require_present(const char* op) const {
    if (!present_) detail::fail<ShapeError>(op, "the view is absent");
  }

  T* data_ = nullptr;
  detail::Layout layout_;
  bool present_ = false;
};

template <detail::Container X>
View(X&&) -> View<detail::ElementOf<X>>;

template <detail::FlatRange X>
View(X&&, const Shape&) -> View<detail::ElementOf<X>>;

template <class T>
using DeviceView = View<T, Device>;

namespace detail {

struct ViewAccess {
  template <class AnyView>
  static constexpr const Layout& layout(const AnyView& view) {
    return view.layout_;
  }

  template <class AnyIndexView>
  static constexpr auto index_type(const AnyIndexView& view) {
    return view.type_;
  }
};

template <class AnyView>
constexpr const Layout& layout_of(const AnyView& view) {
  return ViewAccess::layout(view);
}

}  // namespace detail
}  // namespace rankops
