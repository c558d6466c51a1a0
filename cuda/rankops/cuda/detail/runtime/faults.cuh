// How a kernel tells `Cuda::synchronize` of a bad index or value.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "rankops/core/index.hpp"

// Before sm_70, lanes of a warp that wait for a lock keep its holder from running.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 700
#error "rankops needs sm_70 or later: set CMAKE_CUDA_ARCHITECTURES, or pass -arch=sm_80 to nvcc"
#endif

namespace rankops::detail::on_gpu {

/// The first fault since the last `synchronize`, in device memory; all zeros when there is none.
/// It holds all that the message needs, so faults in a replayed graph are reported too.
struct FaultLog {
  static constexpr unsigned position_bits = 40;
  static constexpr Index last_position = (Index{1} << position_bits) - 1;
  static constexpr std::uint64_t last_check = (1U << (64 - position_bits)) - 2;

  using Refuse = void (*)(const char* op, const void* details);

  unsigned long long priority;  // highest for the earliest check, and in it the first position
  int lock;
  Refuse refuse;
  const char* op;
  Index details[10];

  __host__ __device__ bool has_fault() const { return priority != 0; }
};

/// What a kernel saw, with a member that throws it in the CPU's words.
template <class F>
concept Fault = std::is_trivially_copyable_v<F> && sizeof(F) <= sizeof(FaultLog::details) &&
                requires(const F& fault, const char* op) { fault.refuse(op); };

/// Where one check of one call reports. The device stores the host's pointers, and never
/// follows them.
template <Fault F>
class FaultSink {
 public:
  /// `check` counts the checks that were queued before this one.
  FaultSink(FaultLog* log, const char* op, std::uint64_t check)
      : log_(log), op_(op), check_(check) {}

  __device__ void report(Index position, const F& fault) const {
    const unsigned long long priority =
        ~((check_ << FaultLog::position_bits) | to_size(lesser(position, FaultLog::last_position)));
    if (atomicMax(&log_->priority, priority) >= priority) return;
    while (atomicCAS(&log_->lock, 0, 1) != 0) {
    }
    __threadfence();
    // An earlier position may have been found, and written, while this thread waited.
    if (atomicMax(&log_->priority, priority) == priority) {
      log_->refuse = refuse_;
      log_->op = op_;
      *reinterpret_cast<F*>(log_->details) = fault;
    }
    __threadfence();
    atomicExch(&log_->lock, 0);
  }

 private:
  static void refuse(const char* op, const void* details) {
    F fault;
    std::memcpy(&fault, details, sizeof fault);
    fault.refuse(op);
  }

  FaultLog* log_;
  const char* op_;
  std::uint64_t check_;
  FaultLog::Refuse refuse_ = &refuse;
};

}  // namespace rankops::detail::on_gpu
