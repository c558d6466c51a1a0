// Memory that outlives a call, and is read at random.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <new>
#include <utility>

#include "rankops/core/index.hpp"

namespace rankops::detail {

/// Tells the system how the whole pages in [begin, end) will be used.
inline void advise(std::byte* begin, std::byte* end, int advice) noexcept {
  const Index page = sysconf(_SC_PAGESIZE);
  const auto address = static_cast<Index>(reinterpret_cast<std::uintptr_t>(begin));
  const Index first = round_up(address, page) - address;
  const Index last = (address + (end - begin)) / page * page - address;
  if (first < last) madvise(begin + first, to_size(last - first), advice);
}

/// Returns those pages to the system. They stay usable, and lose their contents.
inline void give_back(std::byte* begin, std::byte* end) noexcept {
  advise(begin, end, MADV_DONTNEED);
}

/// Only a hint, which counts for the pages that have not been touched yet.
inline void ask_for_huge_pages([[maybe_unused]] std::byte* begin,
                               [[maybe_unused]] std::byte* end) noexcept {
#if defined(MADV_HUGEPAGE)
  advise(begin, end, MADV_HUGEPAGE);
#endif
}

/// Owns uninitialised bytes that start on a cache line. Large ones are mapped, because the heap
/// would keep them after they are freed. From `huge` bytes on they ask for huge pages, without
/// which random reads mostly wait for page walks.
class Pages {
 public:
  static constexpr Index huge = Index{2} << 20U;

  Pages() = default;

  explicit Pages(Index bytes)
      : data_(bytes < least_mapped ? ::operator new(to_size(bytes), line) : map(bytes)),
        bytes_(bytes) {}

  Pages(Pages&& other) noexcept
      : data_(std::exchange(other.data_, nullptr)), bytes_(std::exchange(other.bytes_, 0)) {}

  Pages& operator=(Pages&& other) noexcept {
    Pages taken(std::move(other));
    std::swap(data_, taken.data_);
    std::swap(bytes_, taken.bytes_);
    return *this;
  }

  ~Pages() {
    if (bytes_ >= least_mapped) {
      munmap(data_, to_size(bytes_));
    } else if (data_ != nullptr) {
      ::operator delete(data_, line);
    }
  }

  template <class T = std::byte>
  T* data() const {
    return static_cast<T*>(data_);
  }

  Index bytes() const { return bytes_; }

  /// Returns the whole pages among the bytes [begin, end) to the system.
  void give_back(Index begin, Index end) noexcept {
    detail::give_back(data() + begin, data() + end);
  }

 private:
  static constexpr std::align_val_t line{64};
  static constexpr Index least_mapped = Index{64} << 10U;

  // To start on a huge page, it maps one more, and cuts off both ends.
  static void* map(Index bytes) {
    const std::size_t page = to_size(sysconf(_SC_PAGESIZE));
    const std::size_t needed = (to_size(bytes) + page - 1) / page * page;
    const std::size_t extra = bytes >= huge ? to_size(huge) : 0;
    void* const mapped =
        mmap(nullptr, needed + extra, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED) throw std::bad_alloc();
    if (extra == 0) return mapped;
    const std::size_t skipped = -reinterpret_cast<std::uintptr_t>(mapped) % extra;
    std::byte* const start = static_cast<std::byte*>(mapped) + skipped;
    if (skipped > 0) munmap(mapped, skipped);
    munmap(start + needed, extra - skipped);
    ask_for_huge_pages(start, start + needed);
    return start;
  }

  void* data_ = nullptr;
  Index bytes_ = 0;
};

}  // namespace rankops::detail
