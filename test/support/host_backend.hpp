// What the back ends in host memory share. Other back ends offer the same members.
#pragma once

#include <cstddef>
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

  /// Memory that both the operators and the test can touch.
  static void* allocate(std::size_t bytes) { return ::operator new(bytes); }
  static void release(void* memory) { ::operator delete(memory); }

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
