// Small tensors in device memory, and graphs, for the tests that only CUDA has.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "cuda_backend.hpp"

namespace rankops::test {

/// The element at each index of a row-major tensor.
template <class T, std::invocable<Index> ValueAt>
std::vector<T> tabulated(Index size, const ValueAt& value_at) {
  std::vector<T> values;
  for (Index at = 0; at < size; ++at) values.push_back(static_cast<T>(value_at(at)));
  return values;
}

/// A row-major tensor that is its own view.
template <class T>
class OnDevice : public DeviceView<T> {
 public:
  OnDevice(const Shape& shape, const std::vector<T>& values)
      : DeviceView<T>(static_cast<T*>(Backend::allocate(values.size() * sizeof(T))), shape),
        memory_(this->data(), Backend::release) {
    Backend::copy(this->data(), values.data(), values.size() * sizeof(T));
  }

  template <std::invocable<Index> ValueAt>
  OnDevice(const Shape& shape, const ValueAt& value_at)
      : OnDevice(shape, tabulated<T>(DeviceView<T>(nullptr, shape).size(), value_at)) {}

  /// For an output: no result in these tests is 99.
  explicit OnDevice(const Shape& shape) : OnDevice(shape, [](Index /*at*/) { return 99.F; }) {}

  void set(Index at, T value) const { Backend::copy(this->data() + at, &value, sizeof value); }

  /// 16-bit floats come as floats.
  std::vector<SumType<T>> values() const {
    std::vector<T> copy(static_cast<std::size_t>(this->size()));
    Backend::copy(copy.data(), this->data(), copy.size() * sizeof(T));
    return std::vector<SumType<T>>(copy.begin(), copy.end());
  }

 private:
  std::shared_ptr<T> memory_;
};

/// −1, 0 or 1 without a short period, so that sums are exact in any order.
inline float trit(Index at) { return static_cast<float>((detail::id_hash(at, 0) >> 8U) % 3) - 1; }

inline float zero(Index /*at*/) { return 0; }

/// Captures a step, and replays it when it is called.
class Graph {
 public:
  template <std::invocable<Cuda&> Step>
  Graph(Cuda& gpu, const Step& step) {
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t replay = nullptr;
    succeed(cudaStreamBeginCapture(gpu.stream(), cudaStreamCaptureModeGlobal));
    step(gpu);
    succeed(cudaStreamEndCapture(gpu.stream(), &graph));
    succeed(cudaGraphInstantiate(&replay, graph));
    succeed(cudaGraphDestroy(graph));
    replay_.reset(replay, cudaGraphExecDestroy);
  }

  void operator()(Cuda& gpu) const { succeed(cudaGraphLaunch(replay_.get(), gpu.stream())); }

 private:
  std::shared_ptr<CUgraphExec_st> replay_;
};

inline detail::on_gpu::Tuning& tuning_of(Backend& backend) {
  return detail::on_gpu::ContextAccess::resources(backend.gpu()).tuning;
}

}  // namespace rankops::test
