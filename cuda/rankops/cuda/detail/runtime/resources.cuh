// What the calls of one context share, and how the host waits for their stream.
#pragma once

#include <chrono>
#include <memory>
#include <mutex>
#include <thread>
#include <type_traits>
#include <vector>

#include "rankops/comm/communicator.hpp"
#include "rankops/cuda/detail/runtime/scratch.cuh"
#include "rankops/cuda/detail/runtime/tuning.cuh"

namespace rankops::detail::on_gpu {

/// Lets a communicator end a wait for the stream, which would last for ever if another rank is
/// gone.
class PeerWatch {
 public:
  /// If a rank is lost or the timeout has passed, ends the communicator's kernels and throws.
  virtual void inspect(const char* op, std::chrono::milliseconds waited) = 0;

 protected:
  ~PeerWatch() = default;
};

struct DestroyBlas {
  void operator()(cublasHandle_t handle) const { static_cast<void>(cublasDestroy(handle)); }
};

struct Resources {
  cudaStream_t stream = nullptr;
  int device = 0;
  int multiprocessors = 0;
  int most_shared_bytes = 0;  // of a block
  Tuning tuning;
  std::recursive_mutex caller;  // a communicator makes calls inside a call
  std::shared_ptr<char> last_thread;
  std::vector<std::weak_ptr<PeerWatch>> watches;
  ScratchPool scratch;
  DeviceMemory fault_log;
  std::uint64_t checks = 0;  // queued since the last synchronize
  DeviceMemory blas_workspace;
  std::unique_ptr<std::remove_pointer_t<cublasHandle_t>, DestroyBlas> blas;  // made on first use
  std::vector<Index> bytes_by_rank;
  std::vector<Transfer> transfers;
};

/// Holds the context for the calling thread.
inline std::unique_lock<std::recursive_mutex> claim(const char* op, Resources& shared) {
  std::unique_lock lock(shared.caller, std::try_to_lock);
  if (lock) return lock;
  fail<Error>(op,
              "another thread is in a call on this context, which serves one caller at a time: ",
              "give each thread its own");
}

inline bool differs_by_thread(cudaStream_t stream) {
#if defined(CUDA_API_PER_THREAD_DEFAULT_STREAM)
  if (stream == nullptr) return true;
#endif
  return stream == cudaStreamPerThread;
}

/// Makes sure that what this thread queues runs on the context's device, after its earlier work.
inline void enter(const char* op, Resources& shared) {
  int current = 0;
  check_status(op, "cudaGetDevice", cudaGetDevice(&current));
  if (current != shared.device) {
    fail<CudaError>(op, "the context belongs to device ", shared.device, ", but device ", current,
                    " is current; call cudaSetDevice first");
  }
  if (!differs_by_thread(shared.stream)) return;
  // A new thread, with a new stream, may reuse an old thread's id. So threads are told apart by an
  // allocation, which cannot be reused while `last_thread` holds it.
  thread_local const auto this_thread = std::make_shared<char>();
  if (shared.last_thread == this_thread) return;
  if (shared.last_thread) check_status(op, "cudaDeviceSynchronize", cudaDeviceSynchronize());
  shared.last_thread = this_thread;
}

/// Polls if a communicator has been used, because CUDA's own wait cannot time out.
inline void wait_for_stream(const char* op, Resources& shared) {
  using namespace std::chrono;
  std::erase_if(shared.watches, [](const auto& watch) { return watch.expired(); });
  const auto start = steady_clock::now();
  while (!shared.watches.empty() && cudaStreamQuery(shared.stream) == cudaErrorNotReady) {
    const auto waited = duration_cast<milliseconds>(steady_clock::now() - start);
    if (waited < spinning_time) {
      std::this_thread::yield();
      continue;
    }
    for (const auto& watch : shared.watches) {
      if (const auto alive = watch.lock()) alive->inspect(op, waited);
    }
    std::this_thread::sleep_for(polling_pause);
  }
  check_status(op, "cudaStreamSynchronize", cudaStreamSynchronize(shared.stream));
}

/// A copy to pageable memory blocks until the stream gets there, so the wait comes first.
inline void download_bytes(const char* op, Resources& shared, void* to, const void* from,
                           Index bytes) {
  if (!shared.watches.empty()) wait_for_stream(op, shared);
  if (bytes > 0) {
    check_status(op, "cudaMemcpyAsync",
                 cudaMemcpyAsync(to, from, to_size(bytes), cudaMemcpyDeviceToHost, shared.stream));
  }
  wait_for_stream(op, shared);
}

}  // namespace rankops::detail::on_gpu
