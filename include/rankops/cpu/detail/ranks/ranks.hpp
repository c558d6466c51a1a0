// One collective call's use of its communicator: agreeing on the call, and gathering bytes.
#pragma once

#include <concepts>
#include <span>

#include "rankops/comm/agreement.hpp"
#include "rankops/comm/communicator.hpp"
#include "rankops/cpu/detail/runtime/workspace.hpp"

namespace rankops::detail::inline RANKOPS_ISA {

/// Long exchanges go in pieces of about this size, which bounds scratch and keeps it in cache.
inline constexpr Index exchange_bytes = Index{512} << 10U;

template <Communicator C>
class Ranks {
 public:
  Ranks(Cpu& its_cpu, C& its_comm)
      : cpu(its_cpu),
        comm(its_comm),
        work(its_cpu),
        rank(static_cast<int>(its_comm.rank())),
        size(checked_size(its_comm)),
        bytes_(work.take<Index>(size)),
        transfers_(work.take<Transfer>(size)) {}

  Shard shard(Index total, int of_rank) const { return shard_of(total, size, of_rank); }

  /// Runs this rank's `checks`, which may complete `header`. With `check_ranks`, a refusal or a
  /// disagreement then throws on every rank. Returns a rank whose ids differ from rank 0's, or 0.
  template <std::invocable Checks>
  int agree(CallHeader& header, const Checks& checks) {
    if (!cpu.check_ranks() || size == 1) {
      checks();
      return 0;
    }
    header.native_sums = cpu.native_sums();
    auto* const headers = work.take<CallHeader>(size);
    const std::exception_ptr refusal = note_refusal(header, checks);
    try {
      all_gather(&header, headers, [](int /*rank*/) { return bytes_of<CallHeader>; });
    } catch (const CommError&) {
      if (!refusal) throw;
    }
    if (refusal) std::rethrow_exception(refusal);
    return judge_headers(header.op, {headers, to_size(size)});
  }

  /// Runs a call that hands buffers to the communicator. One that fails half-way may be unable to
  /// take its transfers back, so scratch is then set aside rather than freed or used again.
  template <std::invocable Call>
  void transport(const Call& call) {
    try {
      call();
    } catch (...) {
      if constexpr (!SharedMemoryCommunicator<C>) work.retire_scratch();
      throw;
    }
  }

  /// Rank q gives bytes_from(q).
  template <std::invocable<int> BytesFrom>
  void all_gather(const void* send, void* receive, const BytesFrom& bytes_from) {
    for (int peer = 0; peer < size; ++peer) bytes_[peer] = bytes_from(peer);
    transport([&] {
      comm.all_gather(cpu, send, receive, std::span<const Index>(bytes_, to_size(size)));
    });
  }

  /// Makes transfer_with(q) with each other rank q.
  template <std::invocable<int> TransferWith>
  void all_to_all(const TransferWith& transfer_with) {
    for (int peer = 0; peer < size; ++peer) {
      transfers_[peer] = peer == rank ? Transfer{} : transfer_with(peer);
    }
    transport([&] { comm.all_to_all(cpu, std::span<const Transfer>(transfers_, to_size(size))); });
  }

  /// Brings each other rank's part_of(q), in elements, to its place in `whole`. This rank's part
  /// lies at `own`, and need not reach its place.
  template <class T, std::invocable<int> PartOf>
  void gather_others(const T* own, T* whole, const PartOf& part_of) {
    if constexpr (AllToAllCommunicator<C>) {
      const Index own_bytes = part_of(rank).size * bytes_of<T>;
      all_to_all([&](int peer) {
        const Shard part = part_of(peer);
        return Transfer{own, own_bytes, whole + part.start, part.size * bytes_of<T>};
      });
    } else {
      all_gather(own, whole, [&](int peer) { return part_of(peer).size * bytes_of<T>; });
    }
  }

  Cpu& cpu;
  C& comm;
  Workspace work;
  int rank;
  int size;

 private:
  int checked_size(C& its_comm) const {
    const auto nranks = static_cast<int>(its_comm.size());
    require(rank >= 0 && rank < nranks, "Communicator", "rank() must lie in [0, size())", "rank",
            rank, "size", nranks);
    return nranks;
  }

  Index* bytes_;
  Transfer* transfers_;
};

}  // namespace rankops::detail::inline RANKOPS_ISA
