#include <memory>
#include <numeric>
#include <rankops/cuda/embedding_bag.cuh>
#include <vector>

#include "gpu_bags.hpp"

using namespace rankops;

namespace {

void check_status(cudaError_t status) {
  if (status != cudaSuccess) throw CudaError(cudaGetErrorString(status));
}

/// Device memory that is used again from batch to batch.
template <class T>
class Buffer {
 public:
  Buffer(Cuda& gpu, Index count) : gpu_(gpu) {
    void* memory = nullptr;
    check_status(cudaMalloc(&memory, bytes(count)));
    memory_.reset(memory, cudaFree);
  }

  DeviceView<T> view(const Shape& shape) const { return {static_cast<T*>(memory_.get()), shape}; }

  DeviceView<T> upload(const View<const T>& from) const {
    check_status(cudaMemcpyAsync(memory_.get(), from.data(), bytes(from.size()),
                                 cudaMemcpyHostToDevice, gpu_.stream()));
    return view(from.shape());
  }

  void download(const View<T>& to) const {
    check_status(cudaMemcpyAsync(to.data(), memory_.get(), bytes(to.size()), cudaMemcpyDeviceToHost,
                                 gpu_.stream()));
    gpu_.synchronize();
  }

 private:
  static std::size_t bytes(Index count) { return static_cast<std::size_t>(count) * sizeof(T); }

  Cuda& gpu_;
  std::shared_ptr<void> memory_;
};

class Step {
 public:
  Step(Index most_keys, Index width) : most_keys_(most_keys), width_(width) {}

  float operator()(View<const float> host_rows, View<const Index> host_ids,
                   View<const Index> host_offsets, View<float> host_grad_rows) {
    const Shape bags{host_offsets.size() - 1, width_};
    const auto rows = rows_.upload(host_rows);  // only the batch's distinct rows cross the bus
    const auto ids = ids_.upload(host_ids);
    const auto offsets = offsets_.upload(host_offsets);
    embedding_bag_forward(
        gpu_, {.table = rows, .ids = ids, .offsets = offsets, .output = bags_.view(bags)});
    const float loss = replace_bags_by_their_gradient(bags);
    embedding_bag_backward(gpu_, {.ids = ids,
                                  .offsets = offsets,
                                  .grad_output = bags_.view(bags),
                                  .grad_table = grad_rows_.view(rows.shape())});
    grad_rows_.download(host_grad_rows);  // waits, so that the push may follow
    return loss;
  }

 private:
  // Stands for the rest of a model, which would stay on the GPU.
  float replace_bags_by_their_gradient(const Shape& bags) {
    errors_.resize(static_cast<std::size_t>(bags[0] * bags[1]));
    bags_.download({errors_.data(), bags});
    for (float& error : errors_) error -= 1;
    bags_.upload({errors_.data(), bags});
    return std::inner_product(errors_.begin(), errors_.end(), errors_.begin(), 0.F) / 2;
  }

  Index most_keys_;
  Index width_;
  Cuda gpu_{cudaStreamPerThread};
  Buffer<Index> ids_{gpu_, most_keys_}, offsets_{gpu_, most_keys_ + 1};
  Buffer<float> rows_{gpu_, most_keys_* width_}, grad_rows_{gpu_, most_keys_* width_};
  Buffer<float> bags_{gpu_, most_keys_* width_};
  std::vector<float> errors_;
};

}  // namespace

GpuBags make_gpu_bags(Index most_keys, Index width) {
  return [step = std::make_shared<Step>(most_keys, width)](auto... views) {
    return (*step)(views...);
  };
}
