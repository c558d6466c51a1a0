// How a call, a checkpoint or a feed borrows a keyed table of any type.
#pragma once

#include <memory>

#include "rankops/cpu/detail/store/keyed_store.hpp"

namespace rankops::detail {

/// It follows the variable, to which the user may assign another table.
class TableRef {
 public:
  explicit TableRef(const std::unique_ptr<KeyedStore>& store) : store_(&store) {}
  explicit TableRef(std::unique_ptr<KeyedStore>& store) : store_(&store), is_writable_(true) {}

  const KeyedStore& operator*() const { return **store_; }
  const KeyedStore* operator->() const { return store_->get(); }

  /// Null if the table was given as const.
  KeyedStore* writable() const { return is_writable_ ? store_->get() : nullptr; }

 private:
  const std::unique_ptr<KeyedStore>* store_;
  bool is_writable_ = false;
};

}  // namespace rankops::detail
