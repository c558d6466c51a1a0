// The operators for CUDA tensors, on PyTorch's current stream.
#include <torch/csrc/stable/accelerator.h>

#include <map>
#include <mutex>
#include <rankops/cuda/cuda.cuh>

#include "bags.hpp"
#include "operators.hpp"
#include "report_faults.cuh"
#include "steps.hpp"

namespace rankops_torch {
namespace {

/// PyTorch's cache may hold the whole card, so scratch comes from there.
constexpr rankops::DeviceAllocator torch_allocator{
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

/// As in pool.cpp, for plain tables.
std::tuple<Tensor, Tensor> pool(const TensorList& tables, const TensorList& ids,
                                const TensorList& offsets,
                                const std::vector<std::optional<Tensor>>& weights,
                                const std::vector<Index>& settings,
                                const std::vector<Index>& /*group*/) {
  std::vector<Lookup> lookups = lookups_of(tables, ids, offsets, weights, settings);
  const Tensor output = new_output(lookups);
  for (std::size_t place = 0; place < lookups.size(); ++place) {
    for_table(lookups, place, [&] { PlainBags<OnCuda>::pool(lookups[place], output); });
  }
  return {output, new_handle(std::make_unique<std::vector<Lookup>>(std::move(lookups)))};
}

TensorList pool_backward(const Tensor& handle, const Tensor& grad_output,
                         const std::vector<bool>& wanted) {
  const auto& lookups = held_by<std::vector<Lookup>>(handle);
  TensorList list;
  for (std::size_t place = 0; const Lookup& lookup : lookups) {
    Gradients gradients =
        new_gradients(lookup, wanted.at(place), wanted.at(lookups.size() + place));
    PlainBags<OnCuda>::differentiate(lookup, grad_output, gradients);
    list_gradients(lookup, gradients, list);
    ++place;
  }
  return list;
}

/// As in step.cpp, for ordinary parameters. Each checks its own gradient as it is stepped.
void step(const std::string& optimizer, const std::vector<double>& settings,
          const TensorList& weights, const TensorList& states, const TensorList& grads,
          const std::vector<Index>& numbers, const TensorList& /*tables*/,
          const TensorList& /*keyed_grads*/, const std::vector<Index>& /*keyed_numbers*/,
          const std::vector<Index>& /*group*/) {
  for (const ParameterStep& each :
       steps_of(optimizers_of(optimizer, settings), weights, states, grads, numbers)) {
    for_place("parameter", each.place, [&] { each.take<OnCuda>(); });
  }
}

STABLE_TORCH_LIBRARY_IMPL(rankops, CUDA, library) {
  Operators<OnCuda>::register_in(library);
  library.impl("_pool", TORCH_BOX(&pool));
  library.impl("_pool_backward", TORCH_BOX(&pool_backward));
  library.impl("_step", TORCH_BOX(&step));
}

STABLE_TORCH_LIBRARY_IMPL(rankops, SparseCUDA, library) { library.impl("_step", TORCH_BOX(&step)); }

}  // namespace
}  // namespace rankops_torch
