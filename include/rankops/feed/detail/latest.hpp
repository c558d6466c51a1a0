// Hands the newest of a series of objects from one thread to many, which never wait and never free
// one.
#pragma once

#include <atomic>
#include <list>
#include <memory>
#include <thread>

namespace rankops::detail {

/// It holds each object until nobody else does. A reader counts itself on one of two *sides* while
/// it copies the pointer, and the writer waits for one side at a time, which new readers then
/// avoid. This is Ramalhete and Correia's Left-Right.
template <class T>
class Latest {
 public:
  /// One object, made ready for `set`.
  using Offer = std::list<std::shared_ptr<const T>>;

  /// For any thread. Null before the first `set`.
  std::shared_ptr<const T> get() const noexcept {
    std::atomic<int>& readers = readers_[side_];
    ++readers;
    const std::shared_ptr<const T>* const newest = newest_;
    std::shared_ptr<const T> copy = newest != nullptr ? *newest : nullptr;
    --readers;
    return copy;
  }

  void set(Offer& offer) noexcept {
    held_.splice(held_.end(), offer);
    newest_ = &held_.back();
    const int side = side_;
    wait_for(1 - side);
    side_ = 1 - side;
    wait_for(side);
  }

  /// For the writer. Destroys the older objects that nobody holds.
  void free_unused() noexcept {
    held_.remove_if([this](const auto& held) { return &held != newest_ && held.use_count() == 1; });
  }

 private:
  void wait_for(int side) const noexcept {
    while (readers_[side] != 0) std::this_thread::yield();
  }

  Offer held_;
  std::atomic<const std::shared_ptr<const T>*> newest_ = nullptr;
  std::atomic<int> side_ = 0;
  mutable std::atomic<int> readers_[2] = {0, 0};
};

}  // namespace rankops::detail
