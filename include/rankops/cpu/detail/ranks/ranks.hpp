// One collective call's use of its communicator: agreeing on the call, and moving bytes.
#pragma once

#include <concepts>
#include <new>
#include <span>

#include "rankops/comm/agreement.hpp"
#include "rankops/comm/communicator.hpp"
#include "rankops/comm/shared_buffers.hpp"
#include "rankops/cpu/detail/runtime/workspace.hpp"

namespace rankops::detail {

/// The memory for one exchange of headers.
class HeaderRoom {
 public:
  static Index bytes(int nranks) {
    return (nranks + 1) * bytes_of<CallHeader> + nranks * bytes_of<Index>;
  }

  HeaderRoom(void* memory, int nranks)
      : headers_(static_cast<CallHeader*>(memory)), nranks_(to_size(nranks)) {}

  /// Returns every rank's header.
  template <Communicator C>
  std::span<const CallHeader> exchange(Cpu& cpu, C& comm, const CallHeader& own) const {
    const CallHeader* const sent = new (headers_ + nranks_) CallHeader(own);
    auto* const counts = reinterpret_cast<Index*>(headers_ + nranks_ + 1);
    for (std::size_t rank = 0; rank < nranks_; ++rank) counts[rank] = bytes_of<CallHeader>;
    comm.all_gather(cpu, sent, headers_, std::span<const Index>(counts, nranks_));
    return {headers_, nranks_};
  }

 private:
  CallHeader* headers_;
  std::size_t nranks_;
};

/// What the body of `in_step` works with. It first prepares: it checks, takes all scratch, and
/// says what to `compare`. Then it calls `agree()`, and only then exchanges data and writes
/// outputs.
template <Communicator C>
class Ranks {
 public:
  Ranks(Cpu& its_cpu, C& its_comm, const char* its_op, bool compares, Stage& stage)
      : cpu(its_cpu),
        comm(its_comm),
        work(its_cpu),
        rank(static_cast<int>(its_comm.rank())),
        size(static_cast<int>(its_comm.size())),
        op(its_op),
        compares_(compares),
        stage_(stage),
        state_(CpuAccess::state(its_cpu)),
        bytes_(work.take<Index>(size)),
        transfers_(work.take<Transfer>(size)),
        headers_mark_(state_.headers.used()),
        room_(compares ? state_.headers.take(HeaderRoom::bytes(size)) : nullptr, size) {}

  Ranks(const Ranks&) = delete;
  Ranks& operator=(const Ranks&) = delete;
  ~Ranks() { state_.headers.release(headers_mark_); }

  Shard shard(Index total, int of_rank) const { return shard_of(total, size, of_rank); }

  /// Whether an exchange has failed, and the transport may go on using what it was given.
  bool in_flight() const { return in_flight_; }

  /// Gives the values that the next `agree()` compares. What `values` refers to must last until
  /// then.
  void compare(const ValueList& values) { values_ = values; }

  /// Ends the preparation. If another rank failed in its own, or the ranks' values differ, this
  /// throws on every rank.
  void agree() {
    stage_ = Stage::exchanging;
    if (!compares_) return;
    const auto exchange = [this](const CallHeader& own) {
      std::span<const CallHeader> headers;
      communicate_from(state_.headers, [&] { headers = room_.exchange(cpu, comm, own); });
      return headers;
    };
    const CallValues call{op, cpu.native_sums(), values_};
    if (differing_rank(op, exchange(call.header())) != 0) refuse_difference(call, exchange);
    values_ = {};
  }

  /// Starts another preparation, for what depends on data that was exchanged. Every rank must call
  /// it at the same point, and then `agree()` again.
  void prepare_more() { stage_ = Stage::preparing; }

  /// Runs a call that hands scratch, or the caller's tensors, to the communicator.
  template <std::invocable Call>
  void transport(const Call& call) {
    communicate_from(state_.arena, call);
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

  /// Calls `use` with every rank's buffers, once they are known to be for the same call.
  template <std::invocable<std::span<const void* const>> Use>
  void share(const SharedBuffers& buffers, const Use& use) {
    comm.share(cpu, &buffers, [&](std::span<const void* const> shared) {
      require_same_call(shared);
      use(shared);
    });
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
  const char* op;

 private:
  // A transport that fails half-way may be unable to take its transfers back, so the memory that it
  // was given is set aside rather than freed or used again.
  template <std::invocable Call>
  void communicate_from(Arena& memory, const Call& call) {
    try {
      call();
    } catch (const InFlightError&) {
      in_flight_ = true;
      memory.retire(/*for_ever=*/true);
      throw;
    } catch (...) {
      if constexpr (!SharedMemoryCommunicator<C>) memory.retire(/*for_ever=*/false);
      throw;
    }
  }

  bool compares_;
  bool in_flight_ = false;
  ValueList values_;
  Stage& stage_;
  CpuState& state_;
  Index* bytes_;
  Transfer* transfers_;
  Index headers_mark_;
  HeaderRoom room_;
};

}  // namespace rankops::detail
