// Tensors and tables without their types, so that the code for files is no template.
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

struct BorrowedTable {
  std::string_view optimizer;
  ElementType type;
  ElementType state_type;
  const void* table = nullptr;
  bool writable = false;
  // These ask at each call, because the user may assign another table to the one that was added.
  KeyedRows& (*rows_of)(const void* table) = nullptr;
  Shape (*state_shape)(Index rows, Index width) = nullptr;

  KeyedRows& rows() const { return rows_of(table); }
  Index width() const { return rows().options().width; }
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

template <KnownOptimizer Optimizer, StoredElement T, class Table>
  requires std::same_as<const Table, const KeyedTable<Optimizer, T>>
BorrowedTable borrowed(Table& table) {
  return {.optimizer = StepRule<Optimizer, float>::name,
          .type = element_type_of<T>,
          .state_type = element_type_of<SumType<T>>,
          .table = &table,
          .writable = !std::is_const_v<Table>,
          .rows_of = [](const void* erased) -> KeyedRows& {
            return const_cast<KeyedRows&>(KeyedAccess::rows(*static_cast<const Table*>(erased)));
          },
          .state_shape = [](Index rows,
                            Index width) { return state_shape(Optimizer{}, {rows, width}); }};
}

}  // namespace rankops::detail
