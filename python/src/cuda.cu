// The operators for CUDA tensors, on PyTorch's current stream.
#include <torch/csrc/stable/accelerator.h>

#include <map>
#include <mutex>
#include <rankops/cuda/cuda.cuh>

#include "bags.hpp"
#include "operators.hpp"
#include "report_faults.cuh"

namespace rankops_torch {
namespace {

/// A context's scratch memory is only safe in the order of one stream, so each stream has its own,
/// and the threads that use the stream take turns.
struct StreamContext {
  explicit StreamContext(cudaStream_t stream) : gpu(stream) {}

  std::mutex turn;
  rankops::Cuda gpu;
};

StreamContext& current_context(int device) {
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
      : device_(device_of(first)), held_(current_context(device_of(first))), turn_(held_.turn) {}

  rankops::Cuda& context() { return held_.gpu; }

  void report_faults() { rankops_torch::report_faults(held_.gpu); }

 private:
  static int device_of(const Tensor& first) {
    if (first.is_cuda()) return first.get_device_index();
    throw rankops::ShapeError("rankops: the first argument must be on the device of the others");
  }

  torch::stable::accelerator::DeviceGuard device_;
  StreamContext& held_;
  std::lock_guard<std::mutex> turn_;
};

STABLE_TORCH_LIBRARY_IMPL(rankops, CUDA, library) {
  Operators<OnCuda>::register_in(library);
  BagOperators<OnCuda>::register_in(library);
}

}  // namespace
}  // namespace rankops_torch
