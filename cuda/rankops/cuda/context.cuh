// The context of every CUDA call: the caller's stream, library handles and scratch memory.
#pragma once

#include <memory>
#include <type_traits>
#include <vector>

#include "rankops/comm/communicator.hpp"
#include "rankops/cuda/detail/runtime/faults.cuh"
#include "rankops/cuda/detail/runtime/scratch.cuh"

namespace rankops {

struct CudaOptions {
  /// Ranks compare their arguments before each collective. That waits for the stream, so it cannot
  /// be captured in a graph. The same on all ranks.
  bool check_ranks = false;

  /// Lets `batch_fc` round float inputs to TF32 where it calls cuBLAS.
  bool tf32 = false;

  /// `all_reduce_sum` uses the communicator's own sum where it has one. Without it, ranks are added
  /// in rank order. The same on all ranks.
  bool native_sums = true;
};

namespace detail::on_gpu {

struct DestroyBlas {
  void operator()(cublasHandle_t handle) const { static_cast<void>(cublasDestroy(handle)); }
};

/// What calls share, and keep for the next one.
struct Resources {
  int multiprocessors = 0;
  ScratchPool scratch;
  DeviceMemory fault_log;
  std::uint64_t checks = 0;  // queued since the last synchronize
  DeviceMemory blas_workspace;
  std::unique_ptr<std::remove_pointer_t<cublasHandle_t>, DestroyBlas> blas;  // made on first use
  std::vector<Index> bytes_by_rank;
  std::vector<Transfer> transfers;
};

struct ContextAccess;

}  // namespace detail::on_gpu

/// Serves one caller at a time, on the device that is current when it is made and whenever it is
/// used. It must outlive every graph that captured one of its calls.
class Cuda {
 public:
  /// Throws a `CudaError` if there is no GPU. The stream stays the caller's.
  RANKOPS_PER_ISA explicit Cuda(cudaStream_t stream = nullptr, const CudaOptions& options = {})
      : stream_(stream), options_(options) {
    using namespace detail::on_gpu;
    require_gpu();
    int device = 0;
    check_status("Cuda", "cudaGetDevice", cudaGetDevice(&device));
    check_status("Cuda", "cudaDeviceGetAttribute",
                 cudaDeviceGetAttribute(&resources_.multiprocessors, cudaDevAttrMultiProcessorCount,
                                        device));
    resources_.fault_log = allocate("Cuda", sizeof(FaultLog));
    clear_faults();
  }

  cudaStream_t stream() const { return stream_; }
  const CudaOptions& options() const { return options_; }

  /// Waits for the stream. Throws an `IndexError` for the first bad index that a kernel met since
  /// the last time; the outputs of that call are then unspecified, and the context stays usable.
  RANKOPS_PER_ISA void synchronize() {
    using namespace detail::on_gpu;
    constexpr const char* op = "Cuda::synchronize";
    FaultLog log{};
    check_status(op, "cudaMemcpyAsync",
                 cudaMemcpyAsync(&log, resources_.fault_log.get(), sizeof log,
                                 cudaMemcpyDeviceToHost, stream_));
    check_status(op, "cudaStreamSynchronize", cudaStreamSynchronize(stream_));
    resources_.checks = 0;
    if (log.priority == 0) return;
    clear_faults();
    log.refuse(log.op, log.details);
  }

 private:
  friend detail::on_gpu::ContextAccess;

  RANKOPS_PER_ISA static void require_gpu() {
    int devices = 0;
    const cudaError_t status = cudaGetDeviceCount(&devices);
    if (status == cudaSuccess && devices > 0) return;
    detail::fail<CudaError>("Cuda", "no GPU is available (",
                            cudaGetErrorString(status == cudaSuccess ? cudaErrorNoDevice : status),
                            ')');
  }

  RANKOPS_PER_ISA void clear_faults() {
    using namespace detail::on_gpu;
    check_status("Cuda", "cudaMemsetAsync",
                 cudaMemsetAsync(resources_.fault_log.get(), 0, sizeof(FaultLog), stream_));
  }

  cudaStream_t stream_;
  CudaOptions options_;
  detail::on_gpu::Resources resources_;
};

namespace detail::on_gpu {

struct ContextAccess {
  static Resources& resources(Cuda& gpu) { return gpu.resources_; }
};

}  // namespace detail::on_gpu
}  // namespace rankops
