// The back end for CUDA tensors, on PyTorch's current stream.
#pragma once

#include <torch/csrc/stable/accelerator.h>

#include <map>
#include <mutex>
#include <rankops/cuda/cuda.cuh>

#include "back_end.hpp"
#include "report_faults.cuh"

namespace rankops_torch {

/// PyTorch's cache may hold the whole card, so scratch comes from there.
inline constexpr rankops::DeviceAllocator torch_allocator{
    .allocate =
        [](std::size_t bytes) {
          void* memory = nullptr;
          if (aoti_torch_cuda_caching_allocator_raw_alloc(bytes, &memory) == AOTI_TORCH_SUCCESS) {
            return memory;
          }
          throw rankops::CudaError("rankops: out of memory for " + std::to_string(bytes) +
                                   " bytes of scratch");
        },
    .release = [](void* memory) { aoti_torch_cuda_caching_allocator_raw_delete(memory); }};

/// A context's scratch memory is only safe in the order of one stream, so each stream has its own,
/// and the threads that use the stream take turns.
struct StreamContext {
  explicit StreamContext(cudaStream_t stream) : gpu(stream, {.allocator = torch_allocator}) {}

  std::mutex turn;
  rankops::Cuda gpu;
};

inline StreamContext& current_context(int device) {
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device, &stream));
  // Never destroyed: at the process's exit, CUDA may be gone first.
  static auto& contexts = *new std::map<std::pair<int, void*>, StreamContext>;
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  return contexts.try_emplace({device, stream}, static_cast<cudaStream_t>(stream)).first->second;
}

class OnCuda {
 public:
  using Space = rankops::Device;
  using Float16 = __half;
  using BFloat16 = __nv_bfloat16;

  explicit OnCuda(const Tensor& first)
      : device_(first.device()),
        guard_(device_of(first)),
        held_(current_context(device_of(first))),
        turn_(held_.turn) {}

  const Device& device() const { return device_; }
  rankops::Cuda& context() { return held_.gpu; }

  void report_faults() { rankops_torch::report_faults(held_.gpu); }

 private:
  static int device_of(const Tensor& first) {
    if (first.is_cuda()) return first.get_device_index();
    throw rankops::ShapeError("rankops: the first argument must be on the device of the others");
  }

  Device device_;
  torch::stable::accelerator::DeviceGuard guard_;
  StreamContext& held_;
  std::lock_guard<std::mutex> turn_;
};

}  // namespace rankops_torch
