// Hands the newest of a series of objects from one thread to many, which never wait and never free
// one.
#pragma once

#include <atomic>
#include <list>
#include <memory>

#include "rankops/feed/detail/readers.hpp"

namespace rankops::detail {

/// It holds each object until nobody else does.
template <class T>
class Latest {
 public:
  /// One object, made ready for `set`.
  using Offer = std::list<std::shared_ptr<const T>>;

  /// For any thread. Null before the first `set`.
  std::shared_ptr<const T> get() const noexcept {
    const Occupancy::Stay stay = readers_.enter();
    const std::shared_ptr<const T>* const newest = newest_;
    return newest != nullptr ? *newest : nullptr;
  }

  void set(Offer& offer) noexcept {
    held_.splice(held_.end(), offer);
    newest_ = &held_.back();
    readers_.wait();
  }

  /// For the writer. Destroys the older objects that nobody holds.
  void free_unused() noexcept {
    held_.remove_if([this](const auto& held) { return &held != newest_ && held.use_count() == 1; });
  }

 private:
  Offer held_;
  std::atomic<const std::shared_ptr<const T>*> newest_ = nullptr;
  mutable Readers readers_;
};

}  // namespace rankops::detail
