// One rank's NCCL handle: its errors, and what happens when another rank is gone.
#pragma once

#include <nccl.h>

#include <atomic>
#include <chrono>
#include <thread>

#include "rankops/cuda/detail/runtime/resources.cuh"

namespace rankops::detail::on_gpu {

class NcclLink final : public PeerWatch {
 public:
  NcclLink(ncclComm_t its_handle, std::chrono::milliseconds timeout)
      : handle(its_handle), timeout_(timeout) {}

  /// A non-blocking communicator answers `ncclInProgress` until its work is on the stream.
  void check(const char* step, ncclResult_t status) {
    using namespace std::chrono;
    const auto start = steady_clock::now();
    while (status == ncclInProgress) {
      std::this_thread::yield();
      give_up_after("NcclComm", duration_cast<milliseconds>(steady_clock::now() - start));
      status = check_peers("NcclComm");
    }
    if (status == ncclSuccess) return;
    closed = true;
    fail<CommError>("NcclComm", step, " failed: ", ncclGetErrorString(status));
  }

  /// Throws if NCCL has lost another rank. Else it returns success, or that a call is in progress.
  ncclResult_t check_peers(const char* op) {
    ncclResult_t status = ncclSuccess;
    const ncclResult_t asked = ncclCommGetAsyncError(handle, &status);
    if (asked != ncclSuccess) status = asked;
    if (status == ncclSuccess || status == ncclInProgress) return status;
    abort();
    fail<CommError>(
        op, "NCCL has failed, perhaps because another rank died: ", ncclGetErrorString(status));
  }

  void inspect(const char* op, std::chrono::milliseconds waited) override {
    if (aborted) return;
    check_peers(op);
    give_up_after(op, waited);
  }

  /// Nothing else ends NCCL's kernels, and until they end even `cudaFree` would hang.
  void abort() {
    closed = true;
    if (!aborted.exchange(true)) static_cast<void>(ncclCommAbort(handle));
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
