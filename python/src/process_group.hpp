// A process group of torch.distributed as a `Communicator`.
#pragma once

#include <cstring>
#include <rankops/cpu/c_concat.hpp>
#include <vector>

#include "on_cpu.hpp"

namespace rankops_torch {

/// How _ranks.py passes a group: this rank, the number of ranks, and the address of an `Exchange`.
using GroupArgument = std::vector<Index>;

class ProcessGroup {
 public:
  /// Makes one transfer with each rank, and returns whether that worked. It copies the bytes, so no
  /// transport holds on to them after a failure.
  using Exchange = bool (*)(const rankops::Transfer* transfers);

  /// This process alone.
  ProcessGroup() = default;

  explicit ProcessGroup(const GroupArgument& group)
      : rank_(static_cast<int>(group.at(0))),
        size_(static_cast<int>(group.at(1))),
        exchange_(std::bit_cast<Exchange>(group.at(2))) {}

  int rank() const { return rank_; }
  int size() const { return size_; }

  void all_to_all(rankops::Cpu& /*cpu*/, std::span<const rankops::Transfer> transfers) const {
    if (size_ == 1 || exchange_(transfers.data())) return;
    throw rankops::CommError("rankops: the process group failed");
  }

  void all_gather(rankops::Cpu& cpu, const void* send, void* receive,
                  std::span<const Index> bytes) const {
    const auto own = static_cast<std::size_t>(rank_);
    std::vector<rankops::Transfer> transfers(bytes.size());
    auto* place = static_cast<std::byte*>(receive);
    for (std::size_t peer = 0; peer < bytes.size(); place += bytes[peer++]) {
      if (peer != own) {
        transfers[peer] = {send, bytes[own], place, bytes[peer]};
      } else if (bytes[own] > 0) {
        std::memcpy(place, send, static_cast<std::size_t>(bytes[own]));
      }
    }
    all_to_all(cpu, transfers);
  }

 private:
  int rank_ = 0;
  int size_ = 1;
  Exchange exchange_ = nullptr;
};

/// Runs what comes just before a collective call. If that throws, so does the others' call.
template <std::invocable Body>
void prepare_together(ProcessGroup& comm, const Body& body) {
  try {
    body();
  } catch (...) {
    rankops::detail::in_step(comm, "rankops_torch", [](const auto& /*ranks*/) { throw; });
  }
}

/// Every rank's numbers, rank after rank. All ranks give equally many.
inline std::vector<Index> numbers_of_all(ProcessGroup& comm, const std::vector<Index>& own) {
  if (comm.size() == 1) return own;
  std::vector<Index> all(own.size() * static_cast<std::size_t>(comm.size()));
  rankops::c_concat_forward<Index>(OnCpu::context(), comm, {.input = own, .output = all});
  return all;
}

}  // namespace rankops_torch
