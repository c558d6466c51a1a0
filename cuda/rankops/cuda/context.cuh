// The context of every CUDA call: the caller's stream, library handles and scratch memory.
#pragma once

#include <memory>

#include "rankops/cuda/detail/runtime/faults.cuh"
#include "rankops/cuda/detail/runtime/resources.cuh"

namespace rankops {

struct CudaOptions {
  /// Ranks compare their arguments before each collective. That waits for the stream, so a call
  /// that is being captured in a graph skips it. It must be the same on all ranks.
  bool check_ranks = true;

  /// Lets `batch_fc` and `rank_attention` round float inputs to TF32, for tensor cores.
  bool tf32 = false;

  /// `all_reduce_sum` uses the communicator's own sum where it has one. Without it, ranks are added
  /// in rank order. The same on all ranks.
  bool native_sums = true;

  /// Refuses what is almost always a mistake, as `CpuOptions::strict` does.
  bool strict = true;

  /// Lets `batch_fc` and `rank_attention` multiply floats on tensor cores as three TF32 terms, with
  /// nearly float's accuracy. An infinite input then gives NaN. Not together with `tf32`.
  bool tf32x3 = false;

  /// Gives all of the context's device memory. Set both of its functions, or neither.
  DeviceAllocator allocator{};
};

namespace detail::on_gpu {
struct ContextAccess;
}  // namespace detail::on_gpu

/// Serves one caller at a time, on the device that is current when it is made and whenever it is
/// used. It must outlive every graph that captured one of its calls.
class Cuda {
 public:
  /// Throws a `CudaError` if there is no GPU. The stream stays the caller's.
  explicit Cuda(cudaStream_t stream = nullptr, const CudaOptions& options = {})
      : options_(options) {
    using namespace detail::on_gpu;
    if (options.tf32 && options.tf32x3) {
      detail::fail<ShapeError>("Cuda", "tf32 and tf32x3 exclude each other");
    }
    if ((options.allocator.allocate == nullptr) != (options.allocator.release == nullptr)) {
      detail::fail<ShapeError>("Cuda", "an allocator needs both allocate and release");
    }
    require_gpu();
    Resources& shared = *resources_;
    shared.scratch.allocator = options.allocator;
    shared.stream = stream;
    check_status("Cuda", "cudaGetDevice", cudaGetDevice(&shared.device));
    require_own_stream();
    enter("Cuda", shared);
    const auto read = [&](int& value, cudaDeviceAttr attribute) {
      check_status("Cuda", "cudaDeviceGetAttribute",
                   cudaDeviceGetAttribute(&value, attribute, shared.device));
    };
    read(shared.multiprocessors, cudaDevAttrMultiProcessorCount);
    read(shared.most_shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin);
    shared.fault_log = allocate("Cuda", options.allocator, sizeof(FaultLog));
    clear_faults();
  }

  cudaStream_t stream() const { return resources_->stream; }
  const CudaOptions& options() const { return options_; }

  /// Waits for the stream, and throws the first fault that a kernel has found since the last time:
  /// an `IndexError`, a `ValueError`, or a `ShapeError` for a bad `schedule`. From that fault until
  /// now no update has changed anything, and the refused call's outputs hold nothing of use. The
  /// context stays usable. It also throws a `CudaError` if CUDA has failed, and a `CommError` if an
  /// `NcclComm` that this context has used fails or times out.
  void synchronize() {
    using namespace detail::on_gpu;
    constexpr const char* op = "Cuda::synchronize";
    const auto lock = claim(op, *resources_);
    enter(op, *resources_);
    FaultLog log{};
    download_bytes(op, *resources_, &log, resources_->fault_log.get(), sizeof log);
    resources_->checks = 0;
    if (!log.has_fault()) return;
    clear_faults();
    log.refuse(log.op, log.details);
  }

 private:
  friend detail::on_gpu::ContextAccess;

  static void require_gpu() {
    int devices = 0;
    const cudaError_t status = cudaGetDeviceCount(&devices);
    if (status == cudaSuccess && devices > 0) return;
    detail::fail<CudaError>("Cuda", "no GPU is available (",
                            cudaGetErrorString(status == cudaSuccess ? cudaErrorNoDevice : status),
                            ')');
  }

  /// Older runtimes cannot tell, and refuse the first launch instead.
  void require_own_stream() const {
#if CUDART_VERSION >= 12080
    int device = 0;
    detail::on_gpu::check_status("Cuda", "cudaStreamGetDevice",
                                 cudaStreamGetDevice(stream(), &device));
    if (device == resources_->device) return;
    detail::fail<CudaError>("Cuda", "the stream belongs to device ", device, ", but device ",
                            resources_->device, " is current; call cudaSetDevice first");
#endif
  }

  void clear_faults() {
    using namespace detail::on_gpu;
    check_status("Cuda", "cudaMemsetAsync",
                 cudaMemsetAsync(resources_->fault_log.get(), 0, sizeof(FaultLog), stream()));
  }

  CudaOptions options_;
  std::unique_ptr<detail::on_gpu::Resources> resources_ =
      std::make_unique<detail::on_gpu::Resources>();
};

namespace detail::on_gpu {

struct ContextAccess {
  static Resources& resources(Cuda& gpu) { return *gpu.resources_; }
};

}  // namespace detail::on_gpu
}  // namespace rankops
