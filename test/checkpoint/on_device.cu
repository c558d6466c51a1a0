// Tensors on a GPU go through the host: in any layout, in several pieces, and to other ranks.
#include <rankops/cuda/checkpoint.cuh>
// It comes first, to show that it compiles alone.

#include <iostream>
#include <numeric>
#include <rankops/comm/thread.hpp>

#include "checkpoint/folder.hpp"

namespace {

using namespace rankops;

constexpr Index rows = 301;
constexpr Index columns = 450;
constexpr std::size_t count = rows * columns;

void require(bool holds, const char* what) {
  if (!holds) throw std::logic_error(std::string("expected that ") + what);
}

class DeviceArray {
 public:
  DeviceArray(Cuda& gpu, const std::vector<int>& values) : gpu_(gpu) {
    require(cudaMalloc(reinterpret_cast<void**>(&data), count * sizeof(int)) == cudaSuccess,
            "there is memory");
    copy(data, values.data(), cudaMemcpyHostToDevice);
  }

  DeviceArray(const DeviceArray&) = delete;
  DeviceArray& operator=(const DeviceArray&) = delete;
  ~DeviceArray() { static_cast<void>(cudaFree(data)); }

  std::vector<int> values() const {
    std::vector<int> values(count);
    copy(values.data(), data, cudaMemcpyDeviceToHost);
    return values;
  }

  int* data = nullptr;

 private:
  void copy(void* to, const void* from, cudaMemcpyKind kind) const {
    require(cudaMemcpyAsync(to, from, count * sizeof(int), kind, gpu_.stream()) == cudaSuccess,
            "the copy starts");
    gpu_.synchronize();
  }

  Cuda& gpu_;
};

void save_transposed(const std::filesystem::path& path) {
  Cpu cpu;
  Cuda gpu;
  std::vector<int> stored(count);
  for (std::size_t at = 0; at < count; ++at) {
    stored[at % columns * rows + at / columns] = static_cast<int>(at);
  }
  const DeviceArray array(gpu, stored);
  Checkpoint checkpoint;
  checkpoint.add(
      "t", through_host(gpu, DeviceView<const int>(array.data, {columns, rows}).transposed()));
  checkpoint.add("scalar", through_host(gpu, DeviceView<const int>(array.data + 1, {})));
  checkpoint.save(cpu, path);
}

// Each rank loads its columns into their place in a whole matrix, and saves them again.
void reshard(ThreadComm& comm, const std::filesystem::path& path) {
  Cpu cpu;
  Cuda gpu;
  const DeviceArray array(gpu, std::vector<int>(count, -1));
  const Shard own = shard_of(columns, comm.size(), comm.rank());
  const auto shard =
      DeviceView<int>(array.data, {rows, columns}).sliced(1, own.start, own.start + own.size);
  int scalar = 0;
  Checkpoint checkpoint;
  checkpoint.add("t", through_host(gpu, shard), {.sharded_axis = 1});
  checkpoint.add("scalar", View<int>(&scalar, {}));
  checkpoint.load(cpu, comm, path);
  require(scalar == columns, "the scalar loads");
  for (Index at = 0; const int value : array.values()) {
    const bool is_own = at % columns >= own.start && at % columns < own.start + own.size;
    require(value == (is_own ? at : -1), "a shard loads, and nothing beside it changes");
    ++at;
  }
  checkpoint.save(cpu, comm, path);
}

void load_on_host(const std::filesystem::path& path) {
  Cpu cpu;
  std::vector<int> found(count);
  std::vector<int> expected(count);
  std::iota(expected.begin(), expected.end(), 0);
  Checkpoint checkpoint;
  checkpoint.add("t", View<int>(found.data(), {rows, columns}));
  checkpoint.load(cpu, path);
  require(found == expected, "the host loads what the GPUs saved");
}

}  // namespace

int main() try {
  const test::Folder folder;
  save_transposed(folder.path);
  load_on_host(folder.path);
  for (const int nranks : {2, 1}) {
    run_ranks(nranks, [&](ThreadComm& comm) { reshard(comm, folder.path); });
    load_on_host(folder.path);
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
