// Where the model runs: on the CPU. cuda_machine.cuh has the same names.
#pragma once

#include <cstring>
#include <memory>
#include <rankops/rankops.hpp>

#define CLICKS_ON_MACHINE

namespace clicks {

struct Machine {
  using Context = rankops::Cpu;
  using Space = rankops::Host;

  static std::shared_ptr<void> allocate(std::size_t bytes) {
    return std::make_shared<std::max_align_t[]>(bytes / sizeof(std::max_align_t) + 1);
  }

  static void copy(void* to, const void* from, std::size_t bytes) {
    if (bytes > 0) std::memcpy(to, from, bytes);
  }

  /// Calls step(i) for each i below `count`.
  template <std::invocable<rankops::Index> Step>
  static void for_each(rankops::Index count, const Step& step) {
    for (rankops::Index at = 0; at < count; ++at) step(at);
  }

  Context context;
};

}  // namespace clicks
