// Memory that outlives a call, and is read at random.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>
#include <new>
#include <utility>

#include "rankops/core/index.hpp"

namespace rankops::detail {

/// Owns uninitialised bytes that start on a cache line. From `huge` bytes on they ask for huge
/// pages, without which random reads mostly wait for page walks.
class Pages {
 public:
  static constexpr Index huge = Index{2} << 20U;

  Pages() = default;

  explicit Pages(Index bytes)
      : data_(::operator new(to_size(bytes), alignment(bytes))), bytes_(bytes) {
#if defined(MADV_HUGEPAGE)
    if (bytes >= huge) madvise(data_, to_size(bytes / huge * huge), MADV_HUGEPAGE);  // only a hint
#endif
  }

  Pages(Pages&& other) noexcept
      : data_(std::exchange(other.data_, nullptr)), bytes_(std::exchange(other.bytes_, 0)) {}

  Pages& operator=(Pages&& other) noexcept {
    Pages taken(std::move(other));
    std::swap(data_, taken.data_);
    std::swap(bytes_, taken.bytes_);
    return *this;
  }

  ~Pages() {
    if (data_ != nullptr) ::operator delete(data_, alignment(bytes_));
  }

  template <class T = std::byte>
  T* data() const {
    return static_cast<T*>(data_);
  }

  Index bytes() const { return bytes_; }

  /// Returns the whole pages among the bytes [begin, end) to the system, which freeing them need
  /// not do. They stay usable, and lose their contents.
  void give_back(Index begin, Index end) noexcept {
    const Index page = sysconf(_SC_PAGESIZE);
    const auto address = static_cast<Index>(reinterpret_cast<std::uintptr_t>(data_));
    begin = round_up(address + begin, page) - address;
    end = (address + end) / page * page - address;
    if (begin < end) madvise(data() + begin, to_size(end - begin), MADV_DONTNEED);
  }

 private:
  static std::align_val_t alignment(Index bytes) {
    return std::align_val_t{to_size(bytes >= huge ? huge : 64)};
  }

  void* data_ = nullptr;
  Index bytes_ = 0;
};

}  // namespace rankops::detail
