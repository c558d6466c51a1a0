#include "support/allocations.hpp"

#include <cstdlib>
#include <new>

namespace rankops::test {
namespace {

thread_local Shortage* shortage = nullptr;
thread_local long bytes_of_thread = 0;

void* try_allocate(std::size_t bytes, std::align_val_t alignment = std::align_val_t{16}) {
  if (shortage != nullptr && shortage->refuses()) return nullptr;
  ++allocations;
  bytes_of_thread += static_cast<long>(bytes);
  void* memory = nullptr;
  return posix_memalign(&memory, static_cast<std::size_t>(alignment), bytes) == 0 ? memory
                                                                                  : nullptr;
}

void* or_throw(void* memory) {
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}

}  // namespace

std::atomic<long> allocations = 0;

long allocated_bytes() { return bytes_of_thread; }

Shortage::Shortage(long first, bool lasting) : first_(first), lasting_(lasting) { shortage = this; }
Shortage::~Shortage() { shortage = nullptr; }

}  // namespace rankops::test

using rankops::test::or_throw;
using rankops::test::try_allocate;

// NOLINTBEGIN: the replaceable allocation functions, which have to look like this
void* operator new(std::size_t bytes) { return or_throw(try_allocate(bytes)); }
void* operator new(std::size_t bytes, const std::nothrow_t&) noexcept {
  return try_allocate(bytes);
}
void* operator new(std::size_t bytes, std::align_val_t alignment) {
  return or_throw(try_allocate(bytes, alignment));
}
void* operator new(std::size_t bytes, std::align_val_t alignment, const std::nothrow_t&) noexcept {
  return try_allocate(bytes, alignment);
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t) noexcept { std::free(memory); }
void operator delete(void* memory, std::align_val_t) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t, std::align_val_t) noexcept { std::free(memory); }
// NOLINTEND
