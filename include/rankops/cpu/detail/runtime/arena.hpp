// Scratch memory that stops allocating once it has seen a call of a size.
#pragma once

#include <cstddef>
#include <initializer_list>
#include <new>
#include <utility>

#include "rankops/cpu/detail/runtime/pages.hpp"

#if defined(RANKOPS_DETAIL_GUARD_SCRATCH)
#include <sanitizer/asan_interface.h>
#endif

namespace rankops::detail {

/// A bump allocator. What does not fit gets a block of its own, and when all is released the main
/// block grows to the most that was ever in use.
class Arena {
 public:
  Arena() = default;
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;

  ~Arena() {
    free_all(main_);
    free_all(overflow_);
    free_all(retired_);
  }

  Index used() const { return used_; }
  Index capacity() const { return capacity_; }

  /// Never null, and aligned to a cache line.
  void* take(Index bytes) {
    if (bytes > max_index / 2 - used_) throw std::bad_alloc();
    const Index size = round_up(greater(bytes, 1) + guard_bytes, line);
    const bool fits = used_ + size <= capacity_;
    if (!fits) overflow_ = new (::operator new(to_size(line + size), alignment)) Block{overflow_};
    std::byte* const memory = fits ? main_->data() + used_ : overflow_->data();
    guard(memory, bytes, size);
    used_ += size;
    peak_ = greater(peak_, used_);
    return memory;
  }

  /// Gives back all that was taken since `used()` was `mark`.
  void release(Index mark) noexcept {
    used_ = mark;
    if (used_ > 0 || overflow_ == nullptr) return;
    free_all(overflow_);
    free_all(main_);
    void* const memory = ::operator new(to_size(line + peak_), alignment, std::nothrow);
    if (memory != nullptr) main_ = new (memory) Block{nullptr};
    peak_ = capacity_ = memory != nullptr ? peak_ : 0;
    if (capacity_ < 2 * Pages::huge) return;
    // A call on many tables is then a tenth faster. The heap may have touched these pages.
    give_back(main_->data(), main_->data() + capacity_);
    ask_for_huge_pages(main_->data(), main_->data() + capacity_);
  }

  /// Never uses again the memory that was handed out. It stays alive until the arena ends, or, if
  /// `for_ever`, until the process does.
  void retire(bool for_ever) noexcept {
    if (for_ever) main_ = overflow_ = nullptr;
    for (Block** list : {&main_, &overflow_}) {
      while (Block* const block = *list) {
        *list = std::exchange(block->next, retired_);
        retired_ = block;
      }
    }
    capacity_ = 0;
  }

 private:
  static constexpr Index line = 64;
  static constexpr std::align_val_t alignment{line};

  // Our own ASan build makes all that follows a piece of scratch an error to touch. A user's
  // cannot: files without ASan may share the context.
#if defined(RANKOPS_DETAIL_GUARD_SCRATCH)
  static constexpr Index guard_bytes = line;
  static void guard(std::byte* piece, Index usable, Index size) {
    ASAN_POISON_MEMORY_REGION(piece, to_size(size));
    ASAN_UNPOISON_MEMORY_REGION(piece, to_size(usable));
  }
#else
  static constexpr Index guard_bytes = 0;
  static void guard(std::byte* /*piece*/, Index /*usable*/, Index /*size*/) {}
#endif

  struct Block {
    Block* next;
    std::byte* data() { return reinterpret_cast<std::byte*>(this) + line; }
  };

  static void free_all(Block*& list) noexcept {
    while (list != nullptr) ::operator delete(std::exchange(list, list->next), alignment);
  }

  Block* main_ = nullptr;
  Block* overflow_ = nullptr;
  Block* retired_ = nullptr;
  Index capacity_ = 0;
  Index used_ = 0;
  Index peak_ = 0;
};

}  // namespace rankops::detail
