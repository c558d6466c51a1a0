// One rank's NCCL handle: its errors, and what happens when another rank is gone.
#pragma once

#include <nccl.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <future>
#include <thread>

#include "rankops/cuda/detail/runtime/resources.cuh"

namespace rankops::detail::on_gpu {

class NcclLink final : public PeerWatch {
 public:
  NcclLink(ncclComm_t its_handle, std::chrono::milliseconds timeout)
      : handle(its_handle), timeout_(timeout) {}

  /// Waits for a call that a non-blocking communicator has answered with `ncclInProgress`. Any
  /// failure aborts, because NCCL cannot destroy a communicator after a fatal one.
  void check(const char* step, ncclResult_t status) {
    using namespace std::chrono;
    const auto start = steady_clock::now();
    while (status == ncclInProgress) {
      std::this_thread::yield();
      give_up_after("NcclComm", duration_cast<milliseconds>(steady_clock::now() - start));
      status = state();
    }
    if (status == ncclSuccess) return;
    abort();
    fail<CommError>("NcclComm", step, " failed: ", ncclGetErrorString(status));
  }

  /// Success, that a call is still in progress, or how one has failed since it returned.
  ncclResult_t state() const {
    ncclResult_t status = ncclSuccess;
    const ncclResult_t asked = ncclCommGetAsyncError(handle, &status);
    return asked != ncclSuccess ? asked : status;
  }

  /// Throws if NCCL has lost another rank.
  void check_peers(const char* op) {
    const ncclResult_t status = state();
    if (status == ncclSuccess || status == ncclInProgress) return;
    abort();
    fail<CommError>(
        op, "NCCL has failed, perhaps because another rank died: ", ncclGetErrorString(status));
  }

  void inspect(const char* op, std::chrono::milliseconds waited) override {
    if (aborted) return;
    check_peers(op);
    give_up_after(op, waited);
  }

  /// Only `ncclCommAbort` ends NCCL's kernels, and until they end even `cudaFree` would hang. It
  /// ends them at once, but returns only when every graph that holds one has been destroyed. This
  /// thread may own such a graph, so another makes the call, and this one waits for a limited time.
  void abort() {
    constexpr std::chrono::milliseconds longest_wait = std::chrono::seconds(10);
    closed = true;
    if (aborted.exchange(true)) return;
    int device = 0;
    static_cast<void>(cudaGetDevice(&device));
    std::packaged_task<void()> task([device, doomed = handle] {
      static_cast<void>(cudaSetDevice(device));  // or NCCL would start CUDA on device 0 too
      static_cast<void>(ncclCommAbort(doomed));
    });
    const std::future<void> done = task.get_future();
    std::thread(std::move(task)).detach();
    done.wait_for(std::min(timeout_, longest_wait));
  }

  ncclComm_t handle;
  std::atomic<bool> closed = false;
  std::atomic<bool> aborted = false;

 private:
  void give_up_after(const char* op, std::chrono::milliseconds waited) {
    if (waited < timeout_) return;
    abort();
    fail<CommError>(op, "timed out after ", timeout_.count(), " ms of waiting for the other ranks");
  }

  std::chrono::milliseconds timeout_;
};

}  // namespace rankops::detail::on_gpu
