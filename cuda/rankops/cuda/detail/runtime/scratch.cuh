// Device memory that a context owns, and the pool from which calls borrow it.
#pragma once

#include <memory>
#include <vector>

#include "rankops/core/index.hpp"
#include "rankops/cuda/detail/runtime/status.cuh"

namespace rankops {

/// Takes the place of `cudaMalloc` and `cudaFree`, where a framework's cache holds the card. Memory
/// is asked for on the context's device, and is used on its stream.
struct DeviceAllocator {
  void* (*allocate)(std::size_t bytes) = nullptr;  ///< aligned to 256 bytes; throws if it fails
  void (*release)(void* memory) = nullptr;
};

}  // namespace rankops

namespace rankops::detail::on_gpu {

struct FreeOnDevice {
  void operator()(void* memory) const {
    if (release != nullptr) return release(memory);
    static_cast<void>(cudaFree(memory));
  }

  void (*release)(void* memory) = nullptr;
};

using DeviceMemory = std::unique_ptr<void, FreeOnDevice>;

/// Aligned to 256 bytes.
inline DeviceMemory allocate(const char* op, const DeviceAllocator& allocator, Index bytes) {
  if (allocator.allocate != nullptr) {
    return DeviceMemory(allocator.allocate(to_size(bytes)), FreeOnDevice{allocator.release});
  }
  void* memory = nullptr;
  check_status(op, "cudaMalloc", cudaMalloc(&memory, to_size(bytes)));
  return DeviceMemory(memory);
}

/// All borrowers use one stream, so a buffer can be lent again while kernels that use it are still
/// queued. Nothing is freed before the pool is: captured graphs keep pointers into it.
class ScratchPool {
 public:
  /// Lends the smallest free buffer that fits, so a call that has run once allocates no more.
  void* lend(const char* op, Index bytes, const void* borrower) {
    if (bytes == 0) return nullptr;
    Buffer* best = nullptr;
    Index outgrown = 0;
    for (Buffer& buffer : buffers_) {
      if (buffer.borrower != nullptr) continue;
      if (buffer.bytes < bytes) {
        outgrown = greater(outgrown, buffer.bytes);
      } else if (best == nullptr || buffer.bytes < best->bytes) {
        best = &buffer;
      }
    }
    if (best == nullptr) {
      // Doubling bounds what a slowly growing batch leaves behind.
      const Index size = greater(bytes, 2 * outgrown);
      buffers_.push_back({.memory = allocate(op, allocator, size), .bytes = size});
      best = &buffers_.back();
    }
    best->borrower = borrower;
    return best->memory.get();
  }

  void take_back(const void* borrower) {
    for (Buffer& buffer : buffers_) {
      if (buffer.borrower == borrower) buffer.borrower = nullptr;
    }
  }

  DeviceAllocator allocator;  // of all the context's memory

 private:
  struct Buffer {
    DeviceMemory memory;
    Index bytes = 0;
    const void* borrower = nullptr;
  };

  std::vector<Buffer> buffers_;
};

}  // namespace rankops::detail::on_gpu
