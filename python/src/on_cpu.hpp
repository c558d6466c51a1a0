// The back end for CPU tensors, on PyTorch's own threads.
#pragma once

#include <atomic>
#include <exception>
#include <numeric>
#include <rankops/cpu/context.hpp>

#include "back_end.hpp"

namespace rankops_torch {

inline void on_torch_threads(Index count, const std::function<void(Index)>& task) {
  torch::stable::parallel_for(0, count, 1, [&](Index begin, Index end) {
    for (Index at = begin; at < end; ++at) task(at);
  });
}

template <bool Strict>
struct CpuBackEnd {
  using Space = rankops::Host;
  using Float16 = rankops::Float16;
  using BFloat16 = rankops::BFloat16;

  explicit CpuBackEnd(const Tensor& /*first*/) {}

  /// A context serves one caller at a time, so each thread has its own.
  static rankops::Cpu& context() {
    thread_local rankops::Cpu cpu({.strict = Strict});
    const auto threads = static_cast<int>(torch::stable::get_num_threads());
    if (cpu.threads() != threads) {
      // With an executor, one thread would stand for every core.
      cpu = rankops::Cpu({.threads = threads,
                          .executor = threads > 1 ? on_torch_threads : nullptr,
                          .strict = Strict});
    }
    return cpu;
  }

  /// The call itself has thrown.
  static void report_faults() {}
};

using OnCpu = CpuBackEnd<true>;

/// For gradients that have been checked already, or that may hold anything.
using OnLaxCpu = CpuBackEnd<false>;

template <class T>
using HostTensors = Tensors<T, rankops::Host>;

/// Calls task(place) for each table of a call, where `elements` says how many each one moves. A
/// large table uses all threads by itself. Many small ones are shared among the threads instead.
inline void for_each_table(const std::vector<Index>& elements,
                           const std::function<void(std::size_t)>& task) {
  constexpr Index least_shared_elements = Index{1} << 15U;  // fewer are not worth waking a thread
  const Index threads = torch::stable::get_num_threads();
  const Index total = std::reduce(elements.begin(), elements.end());
  if (threads == 1 || total < least_shared_elements || std::ranges::max(elements) > total / 4) {
    for (std::size_t place = 0; place < elements.size(); ++place) task(place);
    return;
  }
  std::vector<std::exception_ptr> errors(elements.size());  // PyTorch's loop would lose their text
  std::atomic<std::size_t> next = 0;
  on_torch_threads(threads, [&](Index /*thread*/) {
    for (std::size_t place = 0; (place = next++) < elements.size();) {
      try {
        task(place);
      } catch (...) {
        errors[place] = std::current_exception();
      }
    }
  });
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

}  // namespace rankops_torch
