// One training step on a GPU, captured in a CUDA graph and replayed: pooled lookups feed batch_fc,
// and Adam updates only the rows that were used, at a rate that falls from replay to replay.
#include <iostream>
#include <memory>
#include <numeric>
#include <vector>

#include "rankops/cuda/cuda.cuh"

using namespace rankops;

namespace {

void check(cudaError_t status) {
  if (status != cudaSuccess) throw CudaError(cudaGetErrorString(status));
}

/// Owns the example's tensors, and copies to and from them on the context's stream.
class Tensors {
 public:
  explicit Tensors(Cuda& gpu) : gpu_(gpu) {}

  /// Element i is value_at(i).
  template <class T, std::invocable<Index> ValueAt>
  DeviceView<T> make(const Shape& shape, const ValueAt& value_at) {
    std::vector<T> values;
    for (Index at = 0; at < DeviceView<T>(nullptr, shape).size(); ++at) {
      values.push_back(value_at(at));
    }
    void* memory = nullptr;
    check(cudaMalloc(&memory, values.size() * sizeof(T)));
    owned_.emplace_back(memory, cudaFree);
    const DeviceView<T> view(static_cast<T*>(memory), shape);
    upload(view, values);
    return view;
  }

  template <class T>
  DeviceView<T> filled(const Shape& shape, T value = {}) {
    return make<T>(shape, [&](Index /*at*/) { return value; });
  }

  template <class T>
  void upload(const DeviceView<T>& to, const std::vector<T>& values) {
    check(cudaMemcpyAsync(to.data(), values.data(), values.size() * sizeof(T),
                          cudaMemcpyHostToDevice, gpu_.stream()));
  }

  std::vector<float> download(const DeviceView<float>& from) {
    std::vector<float> values(static_cast<std::size_t>(from.size()));
    check(cudaMemcpyAsync(values.data(), from.data(), values.size() * sizeof(float),
                          cudaMemcpyDeviceToHost, gpu_.stream()));
    gpu_.synchronize();  // throws an IndexError if a kernel met a bad id
    return values;
  }

 private:
  Cuda& gpu_;
  std::vector<std::shared_ptr<void>> owned_;
};

bool train(Cuda& gpu) {
  constexpr Index vocabulary = 1000, slots = 3, batch = 16, width = 8, bag = 4;
  Tensors tensors(gpu);
  const auto ids =
      tensors.make<Index>({slots * batch * bag}, [](Index at) { return at * at % vocabulary; });
  const auto offsets = tensors.make<Index>({slots * batch + 1}, [](Index at) { return at * bag; });
  const auto table = tensors.filled({vocabulary, width}, 0.5F);
  const auto state = tensors.filled<float>(state_shape(Adam(), table.shape()));
  const auto weight = tensors.filled({slots, width, 1}, 0.25F);
  const auto pooled = tensors.filled<float>({slots, batch, width});
  const auto scores = tensors.filled<float>({slots, batch, 1});
  const auto grad_pooled = tensors.filled<float>(pooled.shape());
  const auto schedule = tensors.filled<double>({2});  // the step's number, and its rate

  // The loss is half the sum of the squared scores, so the scores are their own gradient.
  const auto step = [&] {
    embedding_bag_forward(gpu, {.table = table, .ids = ids, .offsets = offsets, .output = pooled});
    batch_fc_forward(gpu, {.input = pooled, .weight = weight, .output = scores});
    batch_fc_backward(
        gpu, {.input = pooled, .weight = weight, .grad_output = scores, .grad_input = grad_pooled});
    embedding_bag_update(gpu,
                         {.table = table,
                          .state = state,
                          .ids = ids,
                          .offsets = offsets,
                          .grad_output = grad_pooled,
                          .schedule = schedule},
                         Adam());
  };
  const auto loss = [&] {
    const std::vector<float> values = tensors.download(scores);
    return std::inner_product(values.begin(), values.end(), values.begin(), 0.F) / 2;
  };

  tensors.upload(schedule, {1, 0.1});
  step();  // gives the context its scratch memory, so the capture allocates nothing
  const float first_loss = loss();

  cudaGraph_t graph = nullptr;
  cudaGraphExec_t replay = nullptr;
  check(cudaStreamBeginCapture(gpu.stream(), cudaStreamCaptureModeGlobal));
  step();
  check(cudaStreamEndCapture(gpu.stream(), &graph));
  check(cudaGraphInstantiate(&replay, graph));
  for (double number = 2; number <= 60; ++number) {
    tensors.upload(schedule, {number, 0.2 / number});
    check(cudaGraphLaunch(replay, gpu.stream()));
  }
  const float last_loss = loss();
  check(cudaGraphExecDestroy(replay));
  check(cudaGraphDestroy(graph));

  std::cout << "loss " << first_loss << " -> " << last_loss << '\n';
  return last_loss < first_loss / 100;
}

}  // namespace

int main() try {
  Cuda gpu(cudaStreamPerThread);
  return train(gpu) ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
