// NCCL as a communicator. Link `rankops::nccl`.
#pragma once

#include <nccl.h>

#include <algorithm>
#include <span>
#include <thread>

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

/// Wraps the caller's communicator, which stays the caller's, and works on the context's stream. A
/// failure of NCCL is a `CommError`.
class NcclComm {
 public:
  RANKOPS_PER_ISA explicit NcclComm(ncclComm_t comm) : comm_(comm) {
    check("ncclCommUserRank", ncclCommUserRank(comm, &rank_));
    check("ncclCommCount", ncclCommCount(comm, &size_));
  }

  int rank() const { return rank_; }
  int size() const { return size_; }

  RANKOPS_PER_ISA void all_gather(Cuda& gpu, const void* send, void* receive,
                                  std::span<const Index> bytes) const {
    if (detail::checked_total("NcclComm::all_gather", bytes, size_) == 0) return;
    const Index own = bytes[detail::to_size(rank_)];
    if (std::ranges::all_of(bytes, [&](Index theirs) { return theirs == own; })) {
      check("ncclAllGather",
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
    detail::on_gpu::Call(gpu, "NcclComm")
        .copy_bytes(own_place, send, own, cudaMemcpyDeviceToDevice);
  }

  RANKOPS_PER_ISA void all_to_all(Cuda& gpu, std::span<const Transfer> transfers) const {
    detail::check_per_rank("NcclComm::all_to_all", "transfers", transfers.size(), size_);
    exchange(gpu, [&](int peer) { return transfers[detail::to_size(peer)]; });
  }

  template <detail::on_gpu::NcclElement T>
  RANKOPS_PER_ISA void all_reduce_sum(Cuda& gpu, const T* send, T* receive, Index count) const {
    if (count == 0) return;
    check("ncclAllReduce",
          ncclAllReduce(send, receive, detail::to_size(count), detail::on_gpu::nccl_type<T>,
                        ncclSum, comm_, gpu.stream()));
  }

 private:
  /// Makes transfer_with(q) for each rank q, in one group, which is closed after a failure too.
  template <class TransferWith>
  RANKOPS_PER_ISA void exchange(Cuda& gpu, const TransferWith& transfer_with) const {
    check("ncclGroupStart", ncclGroupStart());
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
    check("ncclSend or ncclRecv", status);
    check("ncclGroupEnd", closed);
  }

  RANKOPS_PER_ISA void check(const char* step, ncclResult_t status) const {
    // A non-blocking communicator has not yet queued its work on the stream.
    while (status == ncclInProgress) {
      std::this_thread::yield();
      const ncclResult_t asked = ncclCommGetAsyncError(comm_, &status);
      if (asked != ncclSuccess) status = asked;
    }
    if (status == ncclSuccess) return;
    detail::fail<CommError>("NcclComm", step, " failed: ", ncclGetErrorString(status));
  }

  ncclComm_t comm_;
  int rank_ = 0;
  int size_ = 0;
};

}  // namespace rankops
