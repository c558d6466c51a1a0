// The list of named tensors and tables that a `Checkpoint` and a `Publisher` both are.
#pragma once

#include "rankops/checkpoint/detail/arrays.hpp"

namespace rankops {

struct EntryOptions {
  /// The tensor is this rank's `shard_of` that axis of a whole one. Without it, the tensor is the
  /// same on every rank, and is stored once.
  std::optional<Index> sharded_axis{};
};

namespace detail {

class EntryList {
 public:
  /// Lists a tensor in any layout, whose memory must stay where it is. A const one cannot be
  /// loaded. It is a `ShapeError` if the name is not UTF-8 or clashes with another, if the tensor
  /// is absent, or if it has no such `sharded_axis`.
  template <StoredElement T>
  void add(std::string_view name, const View<T>& tensor, const EntryOptions& options = {}) {
    add(name, borrowed(tensor), options);
  }

  /// The same for an array that makes a `View`. One that owns its memory, such as a vector or an
  /// xtensor array, is viewed anew at each call, so it may be assigned to or resized.
  template <StoredArray Array>
  void add(std::string_view name, Array& array, const EntryOptions& options = {}) {
    add_tensor(entries_, name, borrowed(View(array)), options.sharded_axis,
               locator_of(name, array));
  }

  /// Lists what `through_host` makes of a tensor on a GPU. With `locate`, each call asks that where
  /// the tensor is now.
  void add(std::string_view name, const BorrowedTensor& tensor, const EntryOptions& options = {},
           TensorEntry::Locate locate = {}) {
    add_tensor(entries_, name, tensor, options.sharded_axis, std::move(locate));
  }

  /// Lists a keyed table. A name that is not UTF-8 or clashes with another is a `ShapeError`.
  template <KnownOptimizer Optimizer, StoredElement T>
  void add(std::string_view name, KeyedTable<Optimizer, T>& table) {
    add(name, KeyedAccess::borrow(table));
  }

  /// Lists a table that cannot be loaded.
  template <KnownOptimizer Optimizer, StoredElement T>
  void add(std::string_view name, const KeyedTable<Optimizer, T>& table) {
    add(name, KeyedAccess::borrow(table));
  }

  template <KnownOptimizer Optimizer, StoredElement T>
  void add(std::string_view name, const KeyedTable<Optimizer, T>&& temporary) = delete;

  void add(std::string_view name, const TableRef& table) { add_table(entries_, name, table); }

 protected:
  EntryList() = default;
  explicit EntryList(const EntryRules& rules) : entries_{.rules = rules} {}

  /// With the addresses and shapes that their arrays have now.
  Entries entries_now(const char* op) const {
    Entries now = entries_;
    for (auto& [name, tensor] : now.tensors) {
      if (!tensor.locate) continue;
      static_cast<BorrowedTensor&>(tensor) = tensor.locate(op);
      check_tensor(op, name, tensor, tensor.sharded_axis);
    }
    for (const auto& [name, table] : now.tables) check_table(op, now.rules, name, table);
    return now;
  }

 private:
  Entries entries_;
};

}  // namespace detail
}  // namespace rankops
