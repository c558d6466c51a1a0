// Tensors without their types, so that the code for files is no template.
#pragma once

#include <functional>
#include <type_traits>

#include "rankops/checkpoint/detail/dtypes.hpp"
#include "rankops/core/view.hpp"
#include "rankops/cpu/keyed_table.hpp"

namespace rankops::detail {

struct BorrowedTensor {
  /// Copies between some of the tensor's elements and a packed array on the host.
  using Transfer = std::function<void(std::byte* first, const Layout& piece, std::byte* packed)>;

  ElementType type;
  std::byte* data = nullptr;
  Layout layout;
  bool present = false;
  bool writable = false;
  Transfer download;  // both are empty for host memory
  Transfer upload;
};

template <StoredElement T, MemorySpace Space>
BorrowedTensor borrowed(const View<T, Space>& view) {
  return {.type = element_type_of<T>,
          .data = reinterpret_cast<std::byte*>(const_cast<std::remove_const_t<T>*>(view.data())),
          .layout = layout_of(view),
          .present = view.present(),
          .writable = !std::is_const_v<T>,
          .download = {},
          .upload = {}};
}

}  // namespace rankops::detail
