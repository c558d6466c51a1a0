// Follows an array that was added to a checkpoint, whose memory may move afterwards: xtensor
// replaces it even in `w -= step`.
#pragma once

#include "rankops/checkpoint/detail/entries.hpp"

namespace rankops::detail {

template <class T>
inline constexpr bool is_view = false;
template <class T, class Space>
inline constexpr bool is_view<View<T, Space>> = true;

template <class Array>
concept StoredArray = !is_view<std::remove_const_t<Array>> && requires(Array& array) {
  requires StoredElement<typename decltype(View(array))::element_type>;
};

/// A view or an adaptor of xtensor's, or the storage of an adaptor of a pointer.
template <class X>
concept XtensorBorrower = requires(X& x) { x.expression(); } || requires {
  typename X::container_closure_type;
} || requires { typename X::destructor_type; };

/// Like a span or a shared pointer: its copies reach the same elements, and so does a const one.
template <class X>
concept SharesElements =
    std::copy_constructible<X> && std::same_as<ElementOf<X>, ElementOf<const X>>;

/// A type with no destructor holds its elements inside itself or not at all, so they never move.
template <class X>
concept OwnsMovableMemory = Container<X> && !std::is_trivially_destructible_v<X> &&
                            !XtensorBorrower<X> && !SharesElements<X>;

/// An xtensor view or adaptor of such a container.
template <class X>
concept BorrowsMovableMemory = XtensorBorrower<X> && requires(X& x) {
  requires std::is_lvalue_reference_v<decltype(x.storage())>;
  requires OwnsMovableMemory<std::remove_cvref_t<decltype(x.storage())>>;
};

/// Returns what finds the array's elements at each save and load, or nothing if they stay where
/// they are. It refers only to the owner of the memory, so a view may be gone by then.
template <StoredArray Array>
TensorEntry::Locate locator_of(std::string_view name, Array& array) {
  if constexpr (OwnsMovableMemory<std::remove_const_t<Array>>) {
    return [&array](const char* /*op*/) { return borrowed(View(array)); };
  } else if constexpr (BorrowsMovableMemory<std::remove_const_t<Array>>) {
    auto& storage = array.storage();
    const View view(array);
    return [&storage, view, entry = std::string(name), size = storage.size(),
            offset = view.data() - storage.data()](const char* op) {
      if (storage.size() != size) {
        refuse_entry(op, entry, "is a view of an array that was resized after it was added");
      }
      return borrowed(
          decltype(view)(storage.data() + offset, view.shape(), layout_of(view).strides));
    };
  } else {
    return {};
  }
}

}  // namespace rankops::detail
