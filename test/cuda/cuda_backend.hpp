// CUDA as a back end of the shared operator tests: on a GPU under nvcc, else under emulation.
#pragma once

#include <catch2/catch_test_macros.hpp>
#include <exception>
#include <memory>
#include <thread>
#include <vector>

#include "rankops/cuda/cuda.cuh"
#include "rankops/cuda/nccl.cuh"

namespace rankops::test {

inline void succeed(cudaError_t status) { detail::on_gpu::check_status("test", "CUDA", status); }

inline int gpu_count() {
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess ? count : 0;
}

inline void skip_without_gpu() {
  if (gpu_count() == 0) SKIP("there is no GPU");
}

/// Calls body(rank) on a thread for each rank. Rethrows the first error, and a `CommError`, which
/// tends to be the consequence of another, only if there is no other.
template <class Body>
void on_threads(int nranks, const Body& body) {
  const auto count = static_cast<std::size_t>(nranks);
  std::vector<std::exception_ptr> errors(2 * count);
  {
    std::vector<std::jthread> threads;
    threads.reserve(count);
    for (std::size_t rank = 0; rank < count; ++rank) {
      threads.emplace_back([&, rank] {
        try {
          body(static_cast<int>(rank));
        } catch (const CommError&) {
          errors[count + rank] = std::current_exception();
        } catch (...) {
          errors[rank] = std::current_exception();
        }
      });
    }
  }
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

/// See the CPU's for what each member means.
class Backend {
 public:
  using Space = Device;
  using Fp16 = __half;
  using Bf16 = __nv_bfloat16;

  static constexpr bool refuses_before_writing = false;

  explicit Backend(const CudaOptions& options = {}) : gpu_(stream_.get(), options) {}

  static Backend lenient() { return Backend({.strict = false}); }

  static void* allocate(std::size_t bytes) {
    skip_without_gpu();
    void* memory = nullptr;
    succeed(cudaMalloc(&memory, bytes > 0 ? bytes : 1));
    return memory;
  }

  static void release(void* memory) { static_cast<void>(cudaFree(memory)); }

  /// A copy from pageable memory may return before it is done, and our streams do not wait for it.
  static void copy(void* to, const void* from, std::size_t bytes) {
    succeed(cudaMemcpy(to, from, bytes, cudaMemcpyDefault));
    succeed(cudaStreamSynchronize(nullptr));
  }

  /// NCCL needs a GPU for each rank.
  static bool has_ranks(int nranks) {
    skip_without_gpu();
    return nranks <= gpu_count();
  }

  template <class Body>
  static void on_ranks(int nranks, const Body& body, const CudaOptions& options = {}) {
    if (!has_ranks(nranks)) SKIP("there are fewer GPUs than ranks");
    const World world(nranks);
    on_threads(nranks, [&](int rank) {
      succeed(cudaSetDevice(rank));
      Backend backend(options);
      NcclComm comm(world.comms[static_cast<std::size_t>(rank)]);
      body(backend, comm);
    });
  }

  template <class Operation>
  void run(const Operation& operation) {
    operation(gpu_);
    gpu_.synchronize();
  }

  Cuda& gpu() { return gpu_; }

 private:
  struct World {
    explicit World(int nranks) : comms(static_cast<std::size_t>(nranks)) {
      REQUIRE(ncclCommInitAll(comms.data(), nranks, nullptr) == ncclSuccess);
    }
    World(const World&) = delete;
    World& operator=(const World&) = delete;
    ~World() {
      for (ncclComm_t comm : comms) ncclCommDestroy(comm);
    }

    std::vector<ncclComm_t> comms;
  };

  /// Not ordered with the default stream, so work that strays there shows.
  static std::shared_ptr<CUstream_st> new_stream() {
    skip_without_gpu();
    cudaStream_t stream = nullptr;
    succeed(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    return {stream, cudaStreamDestroy};
  }

  std::shared_ptr<CUstream_st> stream_ = new_stream();
  Cuda gpu_;
};

}  // namespace rankops::test
