// Where a gradient goes, and whether it replaces what is there.
#pragma once

#include <concepts>

#include "rankops/core/view.hpp"

namespace rankops {

namespace detail {
struct Accumulate {};
}  // namespace detail

/// Absent: not computed. From a view, or what makes one: overwritten. From `add_to`: added to.
/// `Space` is `Host` by default.
template <class T, MemorySpace Space>
class Grad {
 public:
  constexpr Grad() = default;

  constexpr Grad(const View<T, Space>& view) : view_(view) {}

  constexpr Grad(T* data, const Shape& shape) : view_(data, shape) {}

  constexpr Grad(T* data, const Shape& shape, const detail::AxisList& strides)
      : view_(data, shape, strides) {}

  template <detail::ViewSource X>
    requires std::constructible_from<View<T, Space>, X>
  constexpr Grad(X&& source) : view_(source) {}

  template <detail::FlatSource X>
    requires std::constructible_from<View<T, Space>, X>
  constexpr Grad(X&& range, const Shape& shape) : view_(range, shape) {}

  constexpr Grad(const View<T, Space>& view, detail::Accumulate /*tag*/)
      : view_(view), accumulates_(true) {}

  constexpr bool present() const { return view_.present(); }
  constexpr bool accumulates() const { return accumulates_; }
  constexpr const View<T, Space>& view() const { return view_; }

 private:
  View<T, Space> view_;
  bool accumulates_ = false;
};

/// The gradient is added to what `target` holds.
template <class T, MemorySpace Space>
  requires(!std::is_const_v<T>)
constexpr Grad<T, Space> add_to(const View<T, Space>& target) {
  return {target, detail::Accumulate{}};
}

template <detail::ViewSource X>
  requires(!std::is_const_v<detail::ElementOf<X>>)
constexpr Grad<detail::ElementOf<X>> add_to(X&& target) {
  return add_to(View<detail::ElementOf<X>>(target));
}

/// Row-major. A `ShapeError` unless the range has exactly the shape's number of elements.
template <detail::FlatSource X>
  requires(!std::is_const_v<detail::ElementOf<X>>)
constexpr Grad<detail::ElementOf<X>> add_to(X&& range, const Shape& shape) {
  return add_to(View<detail::ElementOf<X>>(range, shape));
}

}  // namespace rankops
