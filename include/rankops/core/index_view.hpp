// Tensors of ids and offsets, whose integer type is only known at run time.
#pragma once

#include <concepts>
#include <ostream>

#include "rankops/core/element_type.hpp"
#include "rankops/core/view.hpp"

namespace rankops {

namespace detail {

/// The one type of index whose values an `Index` cannot all hold.
RANKOPS_HOST_DEVICE constexpr bool is_uint64(ElementType type) {
  return type.kind == ElementKind::unsigned_int && type.bits == 64;
}

/// One element of an IndexView, exactly as the user gave it.
struct IndexValue {
  Index bits = 0;
  ElementType type{ElementKind::signed_int, 64};
};

}  // namespace detail

/// Read-only 32- or 64-bit integers, signed or not. Default-constructed it is absent. `Space` is
/// `Host` by default.
template <MemorySpace Space>
class IndexView {
 public:
  constexpr IndexView() = default;

  template <IndexElement T>
  constexpr IndexView(const View<T, Space>& view)
      : data_(view.data()),
        layout_(detail::layout_of(view)),
        type_(detail::element_type_of<T>),
        present_(view.present()) {}

  template <detail::ViewSource X>
    requires std::same_as<Space, Host> && IndexElement<detail::ElementOf<X>>
  constexpr IndexView(X&& source) : IndexView(View<detail::ElementOf<X>>(source)) {}

  template <detail::FlatSource X>
    requires std::same_as<Space, Host> && IndexElement<detail::ElementOf<X>>
  constexpr IndexView(X&& range, const Shape& shape)
      : IndexView(View<detail::ElementOf<X>>(range, shape)) {}

  /// Row-major.
  template <IndexElement T>
  constexpr IndexView(const T* data, const Shape& shape)
      : IndexView(View<const T, Space>(data, shape)) {}

  template <IndexElement T>
  constexpr IndexView(const T* data, const Shape& shape, const detail::AxisList& strides)
      : IndexView(View<const T, Space>(data, shape, strides)) {}

  constexpr bool present() const { return present_; }
  constexpr const void* data() const { return data_; }
  constexpr const Shape& shape() const { return layout_.shape; }
  constexpr int ndim() const { return layout_.shape.ndim(); }
  constexpr Index size() const { return layout_.size; }
  constexpr Index stride(std::integral auto axis) const { return layout_.strides[axis]; }

 private:
  friend detail::ViewAccess;

  const void* data_ = nullptr;
  detail::Layout layout_;
  detail::ElementType type_ = detail::element_type_of<Index>;
  bool present_ = false;
};

namespace detail::inline RANKOPS_ISA {

template <class Space>
constexpr ElementType index_type(const IndexView<Space>& view) {
  return ViewAccess::index_type(view);
}

/// The value that rules are checked on. Unsigned values past 2⁶³ stay too large for every rule,
/// where a cast would turn them into a harmless-looking negative number.
RANKOPS_HOST_DEVICE constexpr Index saturated(IndexValue value) {
  return is_uint64(value.type) && value.bits < 0 ? max_index : value.bits;
}

inline std::ostream& operator<<(std::ostream& out, IndexValue value) {
  if (is_uint64(value.type)) return out << static_cast<std::uint64_t>(value.bits);
  return out << value.bits;
}

}  // namespace detail
}  // namespace rankops
