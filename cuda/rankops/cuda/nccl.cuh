// NCCL as a communicator. Link `rankops::nccl`.
#pragma once

#include <nccl.h>

#include <algorithm>
#include <memory>
#include <span>

#include "rankops/comm/options.hpp"
#include "rankops/cuda/detail/ranks/nccl_link.cuh"
#include "rankops/cuda/detail/runtime/call.cuh"

namespace rankops {
namespace detail::on_gpu {

/// The types that NCCL sums for us. Operators pass signed integers as unsigned ones.
template <class T>
concept NcclElement =
    std::same_as<T, float> || std::same_as<T, double> ||
    (std::unsigned_integral<T> && (sizeof(T) == 1 || sizeof(T) == 4 || sizeof(T) == 8));

template <NcclElement T>
inline constexpr ncclDataType_t nccl_type = std::same_as<T, float>    ? ncclFloat32
                                            : std::same_as<T, double> ? ncclFloat64
                                            : sizeof(T) == 1          ? ncclUint8
                                            : sizeof(T) == 4          ? ncclUint32
                                                                      : ncclUint64;

}  // namespace detail::on_gpu

/// Wraps the caller's communicator, which stays the caller's, and works on the context's stream.
/// Each GPU needs a thread of its own. A failure of NCCL is a `CommError`, and aborts this.
///
/// While it lives, a context that has used it waits no longer than `options.timeout` for its
/// stream. Ranks connect inside their first exchanges, and the timeout covers that only if the
/// communicator is non-blocking. Such a one cannot work on `cudaStreamPerThread`.
class NcclComm {
 public:
  /// Waits until a non-blocking communicator is ready. If that fails or times out, it aborts the
  /// handle and throws a `CommError`. A bad timeout is a `ShapeError`.
  explicit NcclComm(ncclComm_t comm, const CommOptions& options = {})
      : comm_(comm), link_(std::make_shared<detail::on_gpu::NcclLink>(comm, options.timeout)) {
    detail::check("NcclComm", options);
    link_->check("the communicator's initialisation", link_->state());
    link_->check("ncclCommUserRank", ncclCommUserRank(comm, &rank_));
    link_->check("ncclCommCount", ncclCommCount(comm, &size_));
    link_->check("ncclCommCuDevice", ncclCommCuDevice(comm, &device_));
  }

  int rank() const { return rank_; }
  int size() const { return size_; }

  /// Makes every later exchange throw. The other ranks learn of it when their timeout ends.
  void close() const noexcept { link_->closed = true; }
  bool closed() const { return link_->closed; }

  /// Closes this and calls `ncclCommAbort`, which ends NCCL's kernels and frees the handle. A
  /// timeout or a failure of NCCL does the same. The caller must then neither use nor destroy the
  /// handle. While a graph holds an exchange, the handle is freed later, on another thread.
  void abort() const { link_->abort(); }
  bool aborted() const { return link_->aborted; }

  void all_gather(Cuda& gpu, const void* send, void* receive, std::span<const Index> bytes) const {
    constexpr const char* op = "NcclComm::all_gather";
    const detail::on_gpu::Call call(gpu, op);
    begin(call);
    const auto total = [&] { return detail::checked_total(op, bytes, size_); };
    if (detail::check_or_close(*this, total) == 0) return;
    const Index own = bytes[detail::to_size(rank_)];
    if (std::ranges::all_of(bytes, [&](Index theirs) { return theirs == own; })) {
      finish(gpu, "ncclAllGather",
             ncclAllGather(send, receive, detail::to_size(own), ncclUint8, comm_, gpu.stream()));
      return;
    }
    // NCCL's own gather takes equal parts only.
    auto* next = static_cast<std::byte*>(receive);
    void* own_place = nullptr;
    exchange(gpu, [&](int peer) {
      const Transfer transfer{send, own, next, bytes[detail::to_size(peer)]};
      next += transfer.receive_bytes;
      if (peer != rank_) return transfer;
      own_place = transfer.receive;
      return Transfer();
    });
    call.copy_bytes(own_place, send, own, cudaMemcpyDeviceToDevice);
  }

  void all_to_all(Cuda& gpu, std::span<const Transfer> transfers) const {
    const detail::on_gpu::Call call(gpu, "NcclComm::all_to_all");
    begin(call);
    detail::check_or_close(
        *this, [&] { detail::check_per_rank(call.op(), "transfers", transfers.size(), size_); });
    exchange(gpu, [&](int peer) { return transfers[detail::to_size(peer)]; });
  }

  template <detail::on_gpu::NcclElement T>
  void all_reduce_sum(Cuda& gpu, const T* send, T* receive, Index count) const {
    begin(detail::on_gpu::Call(gpu, "NcclComm::all_reduce_sum"));
    if (count == 0) return;
    finish(gpu, "ncclAllReduce",
           ncclAllReduce(send, receive, detail::to_size(count), detail::on_gpu::nccl_type<T>,
                         ncclSum, comm_, gpu.stream()));
  }

 private:
  /// Refuses what cannot work, and has the context watch over what is queued next.
  void begin(const detail::on_gpu::Call& call) const {
    detail::require_open(call.op(), *this);
    if (call.resources().device != device_) {
      close();
      detail::fail<CudaError>(call.op(), "the communicator belongs to device ", device_,
                              ", but the context to device ", call.resources().device);
    }
    link_->check_peers(call.op());
    auto& watches = call.resources().watches;
    std::erase_if(watches,
                  [&](const auto& watch) { return watch.expired() || watch.lock() == link_; });
    if (size_ > 1) watches.emplace_back(link_);
  }

  /// Returns once an exchange is on the stream. A non-blocking communicator launches it from a
  /// thread of its own, for which `cudaStreamPerThread` is another stream than ours.
  void finish(const Cuda& gpu, const char* step, ncclResult_t status) const {
    if (status == ncclInProgress && detail::on_gpu::differs_by_thread(gpu.stream())) {
      abort();
      detail::fail<CommError>("NcclComm",
                              "a non-blocking communicator cannot work on cudaStreamPerThread; "
                              "give the context a stream from cudaStreamCreateWithFlags");
    }
    link_->check(step, status);
  }

  /// Makes transfer_with(q) for each rank q, in one group, which is closed after a failure too.
  template <class TransferWith>
  void exchange(Cuda& gpu, const TransferWith& transfer_with) const {
    link_->check("ncclGroupStart", ncclGroupStart());
    ncclResult_t status = ncclSuccess;
    const auto is_accepted = [&] { return status == ncclSuccess || status == ncclInProgress; };
    for (int peer = 0; peer < size_ && is_accepted(); ++peer) {
      const auto [send, send_bytes, receive, receive_bytes] = transfer_with(peer);
      if (send_bytes > 0) {
        status = ncclSend(send, detail::to_size(send_bytes), ncclUint8, peer, comm_, gpu.stream());
      }
      if (receive_bytes > 0 && is_accepted()) {
        status =
            ncclRecv(receive, detail::to_size(receive_bytes), ncclUint8, peer, comm_, gpu.stream());
      }
    }
    const ncclResult_t closed = ncclGroupEnd();
    if (!is_accepted()) link_->check("ncclSend or ncclRecv", status);
    finish(gpu, "ncclGroupEnd", closed);
  }

  ncclComm_t comm_;
  std::shared_ptr<detail::on_gpu::NcclLink> link_;
  int device_ = 0;
  int rank_ = 0;
  int size_ = 0;
};

}  // namespace rankops
