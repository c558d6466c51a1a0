// One call of an operator: its launches, its scratch memory and its reports of bad indices.
#pragma once

#include "rankops/core/shape.hpp"
#include "rankops/cuda/context.cuh"
#include "rankops/cuda/detail/runtime/grid.cuh"

namespace rankops::detail::on_gpu {

class Call {
 public:
  /// `op` is a string literal: faults keep it until they are thrown.
  Call(Cuda& gpu, const char* op) : gpu_(gpu), op_(op), lock_(claim(op, resources())) {
    enter(op, resources());
  }

  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call() { resources().scratch.take_back(this); }

  Cuda& gpu() const { return gpu_; }
  const char* op() const { return op_; }
  cudaStream_t stream() const { return gpu_.stream(); }
  Resources& resources() const { return ContextAccess::resources(gpu_); }
  const Tuning& tuning() const { return resources().tuning; }
  FaultLog* fault_log() const { return static_cast<FaultLog*>(resources().fault_log.get()); }

  template <class Status>
  void check(const char* step, Status status) const {
    check_status(op_, step, status);
  }

  /// Whether the call's work goes into a graph, so that it must not wait for the stream.
  bool is_captured() const {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    check("cudaStreamIsCapturing", cudaStreamIsCapturing(stream(), &status));
    return status != cudaStreamCaptureStatusNone;
  }

  /// Uninitialised device memory, which the call holds until it returns.
  template <class T>
  T* scratch(Index count, Index width = 1) {
    const Index bytes = times(op_, times(op_, count, width), bytes_of<T>);
    return static_cast<T*>(resources().scratch.lend(op_, bytes, this));
  }

  /// As `scratch`, with every byte zero.
  template <class T>
  T* zeros(Index count) {
    T* const memory = scratch<T>(count);
    if (count == 0) return memory;
    check("cudaMemsetAsync", cudaMemsetAsync(memory, 0, to_size(count) * sizeof(T), stream()));
    return memory;
  }

  /// Of two faults, `synchronize` throws the one whose sink was made first.
  template <Fault F>
  FaultSink<F> fault_sink() {
    Resources& shared = resources();
    if (shared.checks < FaultLog::last_check) ++shared.checks;
    return {fault_log(), op_, shared.checks};
  }

  /// The one place where our kernels start. An empty grid starts nothing, and a large one is cut to
  /// a few waves, so a kernel must stride over its work and its result must not depend on the grid.
  template <class... Parameters, class... Arguments>
  void launch(void (*kernel)(Parameters...), Grid grid, const Arguments&... arguments) const {
    constexpr Index shared_bytes_unasked = 48 * 1024;
    if (grid.blocks == 0) return;
    // The limit belongs to the kernel and not to the context. All contexts set the device's
    // largest, so that none lowers it under another thread's launch.
    if (grid.shared_bytes > shared_bytes_unasked) {
      check("cudaFuncSetAttribute",
            cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 resources().most_shared_bytes));
    }
    const Index most = resources().multiprocessors * tuning().blocks_per_multiprocessor;
    cudaLaunchConfig_t config{};
    config.gridDim = dim3(static_cast<unsigned>(lesser(grid.blocks, most)));
    config.blockDim = dim3(static_cast<unsigned>(grid.threads));
    config.dynamicSmemBytes = to_size(grid.shared_bytes);
    config.stream = stream();
    check("a kernel launch", cudaLaunchKernelEx(&config, kernel, arguments...));
  }

  void copy_bytes(void* to, const void* from, Index bytes, cudaMemcpyKind kind) const {
    if (bytes == 0) return;
    check("cudaMemcpyAsync", cudaMemcpyAsync(to, from, to_size(bytes), kind, stream()));
  }

  /// Waits for the stream, so an operator may use it only for `check_ranks`.
  template <class T>
  std::vector<T> download(const T* values, Index count) const {
    std::vector<T> copy(to_size(count));
    download_bytes(op_, resources(), copy.data(), values, count * bytes_of<T>);
    return copy;
  }

 private:
  Cuda& gpu_;
  const char* op_;
  std::unique_lock<std::recursive_mutex> lock_;
};

template <class Checker>
__global__ void check_each(Checker checker, Index count) {
  for (const Index position : thread_items(count)) checker(position);
}

/// Calls checker(position) for each position below its size, for the faults that it reports.
template <class Checker>
void check_all(Call& call, const Checker& checker) {
  call.launch(check_each<Checker>, threads_for(checker.size()), checker, checker.size());
}

}  // namespace rankops::detail::on_gpu
