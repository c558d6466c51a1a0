// What a view can be made from: xtensor's arrays, mdspans and contiguous ranges.
#pragma once

#include <concepts>
#include <span>  // for the range concepts, which take much longer to compile from <ranges>
#include <type_traits>

#include "rankops/core/layout.hpp"

namespace rankops {

/// Memory spaces: a view of one does not convert to a view of the other.
struct Host {};
struct Device {};

template <class S>
concept MemorySpace = std::same_as<S, Host> || std::same_as<S, Device>;

template <class T, MemorySpace Space = Host>
class View;

template <MemorySpace Space = Host>
class IndexView;

template <class T, MemorySpace Space = Host>
class Grad;

/// A 32- or 64-bit integer, signed or not.
template <class T>
concept IndexElement = std::integral<T> && (sizeof(T) == 4 || sizeof(T) == 8);

namespace detail {

/// The storage of `xt::flatten`: iterators, which are pointers only for some operands.
template <class S>
concept IteratorStorage =
    requires { typename S::temporary_type; } && !requires { typename S::destructor_type; };

/// An xtensor container, adaptor or view with strided memory of its own. Views that lack it still
/// declare `data()`, and fail inside it, so the storage is asked first.
template <class X>
concept StridedArray = requires(X& x) {
  requires !IteratorStorage<std::remove_cvref_t<decltype(x.storage())>>;
  { x.storage().data() } -> std::convertible_to<const void*>;
  { x.data() } -> std::convertible_to<const void*>;
  x.data_offset();
  { x.shape() } -> IntegerRange;
  { x.strides() } -> IntegerRange;
};

/// An mdspan whose accessor works on what it reads, as that of `std::linalg::scaled` does.
template <class X>
concept ComputesElements = !std::is_reference_v<typename X::reference>;

template <class X>
concept MdspanLike = !ComputesElements<std::remove_cvref_t<X>> && requires(X& x) {
  requires std::is_pointer_v<std::remove_cvref_t<decltype(x.data_handle())>>;
  { x.rank() } -> std::convertible_to<Index>;
  { x.extent(0) } -> std::convertible_to<Index>;
  { x.stride(0) } -> std::convertible_to<Index>;
};

template <class X>
concept HasShape = requires(X& x) { x.shape(); };

/// Elements side by side that say nothing of their axes. A `Shape` is not meant as data.
template <class X>
concept FlatRange =
    !HasShape<X> && !MdspanLike<X> && !std::derived_from<std::remove_cvref_t<X>, AxisList> &&
    std::ranges::contiguous_range<X> && std::ranges::sized_range<X>;

template <class X>
concept Container = StridedArray<X> || MdspanLike<X> || FlatRange<X>;

/// Element [0, ..., 0].
template <Container X>
constexpr auto* origin_of(X& source) {
  if constexpr (StridedArray<X>) {
    const bool empty = row_major(Shape(source.shape())).size == 0;
    return empty ? source.data() : source.data() + source.data_offset();
  } else if constexpr (MdspanLike<X>) {
    return source.data_handle();
  } else {
    return std::ranges::data(source);
  }
}

template <MdspanLike X>
constexpr Layout mdspan_layout(X& source) {
  Shape shape;
  AxisList strides;
  // With no axes, `stride` does not compile.
  if constexpr (!requires { requires X::rank() == 0; }) {
    for (decltype(+source.rank()) axis = 0; axis < source.rank(); ++axis) {
      shape.push_back(static_cast<Index>(source.extent(axis)));
    }
    if constexpr (requires { source.is_strided(); }) {
      require(source.is_strided(), "View", "an mdspan's layout must be strided", "shape", shape);
    }
    for (decltype(+source.rank()) axis = 0; axis < source.rank(); ++axis) {
      strides.push_back(static_cast<Index>(source.stride(axis)));
    }
  }
  return strided(shape, strides);
}

template <Container X>
constexpr Layout source_layout(X& source) {
  if constexpr (StridedArray<X>) {
    // Converted explicitly: the lists of `xt::row` offer a conversion of their own to every range.
    return strided(Shape(source.shape()), AxisList(source.strides()));
  } else if constexpr (MdspanLike<X>) {
    return mdspan_layout(source);
  } else {
    return row_major({std::ranges::size(source)});
  }
}

template <Container X>
using ElementOf = std::remove_pointer_t<decltype(origin_of(std::declval<X&>()))>;

/// A user's type that says itself which view it is.
template <class X, class T = ElementOf<X>>
concept ConvertsItself = requires(X& x) { x.operator View<T>(); } || requires(X& x) {
  x.operator View<const T>();
} || requires(X& x) { x.operator IndexView<>(); };

/// A range whose memory would be gone at the end of the statement. Here and below, X is what a
/// forwarding reference deduces.
template <class X>
concept OwningTemporary = FlatRange<X> && !ConvertsItself<X> && !std::ranges::borrowed_range<X>;

/// What converts to a view.
template <class X>
concept ViewSource = StridedArray<X> || (Container<X> && !ConvertsItself<X> && !OwningTemporary<X>);

/// What makes a view together with a shape. There a built-in array is a pointer, of any length.
template <class X>
concept FlatSource = FlatRange<X> && ViewSource<X> && !std::is_array_v<std::remove_reference_t<X>>;

/// The same type, or with const added.
template <class From, class To>
concept ViewableAs = std::same_as<To, From> || std::same_as<To, const From>;

}  // namespace detail
}  // namespace rankops
