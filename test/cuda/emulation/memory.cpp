// Device memory. Under AddressSanitizer, only a stream's work may touch it.
#include <cuda_runtime.h>
#include <sanitizer/asan_interface.h>

#include <cstdlib>
#include <map>
#include <mutex>

#pragma weak __asan_poison_memory_region
#pragma weak __asan_unpoison_memory_region

namespace emulation {
namespace {

std::mutex mutex;
std::map<const char*, std::size_t> allocations;
int streams_at_work = 0;

/// Only the start of a large allocation, which keeps this quick.
void hide(const char* memory, std::size_t bytes, bool hidden) {
  const auto mark = hidden ? __asan_poison_memory_region : __asan_unpoison_memory_region;
  if (mark != nullptr) mark(memory, std::min(bytes, std::size_t{1} << 16U));
}

void hide_all(bool hidden) {
  for (const auto& [memory, bytes] : allocations) hide(memory, bytes, hidden);
}

}  // namespace

DeviceAccess::DeviceAccess() {
  const std::scoped_lock lock(mutex);
  if (streams_at_work++ == 0) hide_all(false);
}

DeviceAccess::~DeviceAccess() {
  const std::scoped_lock lock(mutex);
  if (--streams_at_work == 0) hide_all(true);
}

// Exactly as large as asked for, so that AddressSanitizer sees an overrun, and full of NaNs.
void* allocate(std::size_t bytes) {
  constexpr std::size_t capacity = std::size_t{1} << 32U;
  void* memory = nullptr;
  if (state().allocations_left-- == 0) return nullptr;
  if (bytes > capacity || posix_memalign(&memory, 256, bytes) != 0) return nullptr;
  std::memset(memory, 0xFF, bytes);
  ++state().allocations;
  const std::scoped_lock lock(mutex);
  allocations[static_cast<char*>(memory)] = bytes;
  hide(static_cast<char*>(memory), bytes, streams_at_work == 0);
  return memory;
}

void release(void* memory) {
  const std::scoped_lock lock(mutex);
  if (const auto node = allocations.extract(static_cast<char*>(memory))) {
    hide(node.key(), node.mapped(), false);
  }
  std::free(memory);
}

bool is_on_device(const void* address) {
  const auto* const byte = static_cast<const char*>(address);
  const std::scoped_lock lock(mutex);
  auto found = allocations.upper_bound(byte);
  if (found == allocations.begin()) return false;
  --found;
  return std::less()(byte, found->first + found->second);
}

}  // namespace emulation
