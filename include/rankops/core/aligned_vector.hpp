// Storage for tensors that starts on a cache line.
#pragma once

#include <cstddef>
#include <new>
#include <vector>

namespace rankops {

// A namespace of its own, so that argument-dependent lookup does not lead from a user's vector to
// our private functions.
namespace detail::aligned {

template <class T>
struct Allocator {
  using value_type = T;
  static constexpr std::align_val_t alignment{alignof(T) > 64 ? alignof(T) : 64};

  Allocator() = default;

  template <class U>
  constexpr Allocator(const Allocator<U>& /*other*/) noexcept {}

  /// The vector keeps `count` so low that the bytes do not overflow.
  T* allocate(std::size_t count) {
    return static_cast<T*>(::operator new(count * sizeof(T), alignment));
  }

  void deallocate(T* data, std::size_t /*count*/) noexcept { ::operator delete(data, alignment); }

  constexpr bool operator==(const Allocator&) const = default;
};

}  // namespace detail::aligned

/// A `std::vector` that starts on a cache line, so that rows of 64 bytes, or of a multiple, lie on
/// as few lines as they can.
template <class T>
using AlignedVector = std::vector<T, detail::aligned::Allocator<T>>;

}  // namespace rankops
