// batch_fc against plain loops, with one of the faults of plant_faults.py turned on by the command
// line. It shows that the emulation catches such faults.
#include <iostream>
#include <memory>
#include <string_view>
#include <vector>

namespace {

std::string_view chosen_fault;

bool planted(std::string_view fault) { return fault == chosen_fault; }

}  // namespace

#include "rankops/cuda/batch_fc.cuh"

namespace {

constexpr std::size_t rows = 20, depth = 71, columns = 12;

std::vector<std::shared_ptr<void>> owned;

template <class T>
rankops::DeviceView<T> upload(const std::vector<T>& values, const rankops::Shape& shape) {
  void* memory = nullptr;
  cudaMalloc(&memory, values.size() * sizeof(T));
  owned.emplace_back(memory, cudaFree);
  cudaMemcpy(memory, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice);
  cudaDeviceSynchronize();
  return {static_cast<T*>(memory), shape};
}

template <class T>
bool multiplies_rightly(rankops::Cuda& gpu) {
  std::vector<T> input, weight, output(rows * columns);
  for (std::size_t i = 0; i < rows * depth; ++i) input.emplace_back(static_cast<float>(i % 7));
  for (std::size_t i = 0; i < depth * columns; ++i) weight.emplace_back(static_cast<float>(i % 5));
  const auto y = upload(output, {1, rows, columns});
  rankops::batch_fc_forward<T>(
      gpu, {upload(input, {1, rows, depth}), upload(weight, {1, depth, columns}), {}, y});
  gpu.synchronize();
  cudaMemcpy(output.data(), y.data(), output.size() * sizeof(T), cudaMemcpyDeviceToHost);
  if (planted("host_reads_device")) output[0] = *y.data();

  for (std::size_t i = 0; i < output.size(); ++i) {
    std::size_t sum = 0;
    for (std::size_t k = 0; k < depth; ++k) {
      sum += (i / columns * depth + k) % 7 * ((k * columns + i % columns) % 5);
    }
    if (static_cast<double>(static_cast<rankops::SumType<T>>(output[i])) !=
        static_cast<double>(sum))
      return false;
  }
  return true;
}

}  // namespace

int main(int argc, char** argv) try {
  chosen_fault = argc > 1 ? argv[1] : "";
  rankops::Cuda gpu;
  // Each twice, as threads take their turns forwards in one launch and backwards in the next.
  bool right = true;
  for (const auto check : {multiplies_rightly<double>, multiplies_rightly<__half>}) {
    for (int launch = 0; launch < 2; ++launch) right = right && check(gpu);
  }
  std::cout << (right ? "right result\n" : "wrong result\n");
  owned.clear();
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
