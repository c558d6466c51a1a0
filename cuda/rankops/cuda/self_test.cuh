// A test that authors of CUDA communicators can run on theirs.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "rankops/comm/self_test.hpp"
#include "rankops/cuda/detail/runtime/call.cuh"

namespace rankops {
namespace detail::on_gpu {

/// A CUDA communicator with host buffers, which lets it take the CPU's test.
template <Communicator<Cuda> C>
class ThroughTheHost {
 public:
  static constexpr const char* op = "test_communicator";

  explicit ThroughTheHost(C& comm) : comm_(comm) {}

  int rank() const { return comm_.rank(); }
  int size() const { return comm_.size(); }
  bool overran() const { return overran_; }

  void all_gather(Cuda& gpu, const void* send, void* receive, std::span<const Index> bytes) {
    Call call(gpu, op);
    const Index own = bytes[to_size(rank())];
    const Index total = std::reduce(bytes.begin(), bytes.end());
    char* const received = upload(call, receive, total);
    comm_.all_gather(gpu, upload(call, send, own), received, bytes);
    download(call, receive, received, total);
  }

  void all_to_all(Cuda& gpu, std::span<const Transfer> transfers)
    requires AllToAllCommunicator<C, Cuda>
  {
    Call call(gpu, op);
    std::vector<Transfer> on_device(transfers.begin(), transfers.end());
    for (Transfer& transfer : on_device) {
      transfer.send = upload(call, transfer.send, transfer.send_bytes);
      transfer.receive = upload(call, transfer.receive, transfer.receive_bytes);
    }
    comm_.all_to_all(gpu, std::span<const Transfer>(on_device));
    for (std::size_t peer = 0; peer < transfers.size(); ++peer) {
      download(call, transfers[peer].receive, on_device[peer].receive,
               transfers[peer].receive_bytes);
    }
  }

  template <class T>
    requires NativeSumCommunicator<C, T, Cuda>
  void all_reduce_sum(Cuda& gpu, const T* send, T* receive, Index count) {
    Call call(gpu, op);
    const Index bytes = count * bytes_of<T>;
    auto* const sums = reinterpret_cast<T*>(upload(call, receive, bytes));
    const T* const terms = send == receive ? sums : reinterpret_cast<T*>(upload(call, send, bytes));
    comm_.all_reduce_sum(gpu, terms, sums, count);
    download(call, receive, sums, bytes);
  }

 private:
  static constexpr Index guard_bytes = 64;

  /// A copy that zeros follow; null if it is empty.
  static char* upload(Call& call, const void* from, Index bytes) {
    if (bytes == 0) return nullptr;
    char* const copy = call.scratch<char>(bytes + guard_bytes);
    call.copy_bytes(copy, from, bytes, cudaMemcpyHostToDevice);
    call.check("cudaMemsetAsync", cudaMemsetAsync(copy + bytes, 0, guard_bytes, call.stream()));
    return copy;
  }

  void download(Call& call, void* to, const void* from, Index bytes) {
    const auto copy =
        call.download(static_cast<const char*>(from), bytes > 0 ? bytes + guard_bytes : 0);
    std::copy_n(copy.begin(), bytes, static_cast<char*>(to));
    overran_ |= std::any_of(copy.begin() + bytes, copy.end(), [](char byte) { return byte != 0; });
  }

  C& comm_;
  bool overran_ = false;
};

}  // namespace detail::on_gpu

/// Call on every rank. Tries `all_gather`, and each optional member that `comm` has, on empty,
/// uneven and large buffers in device memory. Throws a `CommError` that says what went wrong.
template <Communicator<Cuda> C>
void test_communicator(Cuda& gpu, C& comm) {
  detail::on_gpu::ThroughTheHost<C> staged(comm);
  detail::CommunicatorTest<decltype(staged), Cuda>(gpu, staged).run();
  if (staged.overran()) {
    detail::fail<CommError>(staged.op, "rank ", comm.rank(), " wrote past a receive buffer's end");
  }
}

}  // namespace rankops
