// The back end for CPU tensors, on PyTorch's own threads.
#pragma once

#include <rankops/cpu/context.hpp>

#include "back_end.hpp"

namespace rankops_torch {

inline void on_torch_threads(Index count, const std::function<void(Index)>& task) {
  torch::stable::parallel_for(0, count, 1, [&](Index begin, Index end) {
    for (Index at = begin; at < end; ++at) task(at);
  });
}

struct OnCpu {
  using Space = rankops::Host;
  using Float16 = rankops::Float16;
  using BFloat16 = rankops::BFloat16;

  explicit OnCpu(const Tensor& /*first*/) {}

  /// A context serves one caller at a time, so each thread has its own.
  static rankops::Cpu& context() {
    thread_local rankops::Cpu cpu;
    const auto threads = static_cast<int>(torch::stable::get_num_threads());
    if (cpu.threads() != threads) {
      // With an executor, one thread would stand for every core.
      cpu =
          rankops::Cpu({.threads = threads, .executor = threads > 1 ? on_torch_threads : nullptr});
    }
    return cpu;
  }

  /// The call itself has thrown.
  static void report_faults() {}
};

template <class T>
using HostTensors = Tensors<T, rankops::Host>;

}  // namespace rankops_torch
