// What the back ends in host memory share. Other back ends offer the same members.
#pragma once

#include <cstddef>
#include <cstring>
#include <new>

#include "rankops/rankops.hpp"

namespace rankops::test {

class HostBackend {
 public:
  using Space = Host;
  using Fp16 = Float16;
  using Bf16 = BFloat16;

  /// Whether a bad index leaves every output as it was.
  static constexpr bool refuses_before_writing = true;

  /// The operators' memory, which tests reach only through `copy`.
  static void* allocate(std::size_t bytes) { return ::operator new(bytes); }
  static void release(void* memory) { ::operator delete(memory); }
  static void copy(void* to, const void* from, std::size_t bytes) { std::memcpy(to, from, bytes); }

  explicit HostBackend(const CpuOptions& options = {}) : cpu_(options) {}

  /// Calls operation(context), and returns when its results can be read and its errors are thrown.
  template <class Operation>
  void run(const Operation& operation) {
    operation(cpu_);
  }

 private:
  Cpu cpu_;
};

}  // namespace rankops::test
