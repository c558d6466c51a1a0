// Runs a collective call on the CPU, by the protocol of comm/agreement.hpp.
#pragma once

#include <memory>
#include <new>

#include "rankops/cpu/detail/ranks/ranks.hpp"

namespace rankops::detail {

/// What every call with a communicator checks first.
template <Communicator C>
void check_communicator(const char* op, C& comm) {
  const auto rank = static_cast<int>(comm.rank());
  const auto size = static_cast<int>(comm.size());
  require(rank >= 0 && rank < size, "Communicator", "rank() must lie in [0, size())", "rank", rank,
          "size", size);
  require_open(op, comm);
}

/// Sends the header that the other ranks wait for. This rank may have failed for lack of memory, or
/// because its context is in use, so it needs neither.
template <Communicator C>
[[gnu::cold, gnu::noinline]] void send_refusal(C& comm, const CallHeader& refusal) {
  constexpr Index most_on_stack = Index{512} << 10U;  // enough for 1,300 ranks
  const auto nranks = static_cast<int>(comm.size());
  const Index bytes = HeaderRoom::bytes(nranks);
  std::unique_ptr<std::byte[]> heap(new (std::nothrow) std::byte[to_size(bytes)]);
  if (heap == nullptr && bytes > most_on_stack) return close_if_possible(comm);
  const HeaderRoom room(heap != nullptr ? heap.get() : __builtin_alloca(to_size(bytes)), nranks);
  CpuAccess::Local local;
  try {
    room.exchange(local.cpu, comm, refusal);
  } catch (const InFlightError&) {
    static_cast<void>(heap.release());  // the transport may still write to it
  }
}

/// Runs body(ranks) as one collective call, and returns its result.
template <Communicator C, std::invocable<Ranks<C>&> Body>
auto in_step(Cpu& cpu, C& comm, const char* op, bool check_ranks, const Body& body) {
  check_communicator(op, comm);
  const bool compares = check_ranks && comm.size() > 1;
  const auto send = [&](const CallHeader& refusal) { send_refusal(comm, refusal); };
  return keep_in_step(comm, compares, send, [&](Stage& stage) {
    Ranks<C> ranks(cpu, comm, op, compares, stage);
    return body(ranks);
  });
}

/// With the context's own `check_ranks`.
template <Communicator C, std::invocable<Ranks<C>&> Body>
auto in_step(Cpu& cpu, C& comm, const char* op, const Body& body) {
  return in_step(cpu, comm, op, cpu.check_ranks(), body);
}

/// With a default context of its own.
template <Communicator C, std::invocable<Ranks<C>&> Body>
auto in_step(C& comm, const char* op, const Body& body) {
  CpuAccess::Local local;
  return in_step(local.cpu, comm, op, body);
}

/// Guards a container that the call owns and gives to the communicator. If the call ends with a
/// transfer in flight, the container's memory is left to that transfer for ever.
template <Communicator C, std::move_constructible Storage>
class KeptIfInFlight {
 public:
  KeptIfInFlight(const Ranks<C>& ranks, Storage& storage) : ranks_(ranks), storage_(storage) {}
  KeptIfInFlight(const KeptIfInFlight&) = delete;
  KeptIfInFlight& operator=(const KeptIfInFlight&) = delete;

  ~KeptIfInFlight() {
    alignas(Storage) std::byte never_destroyed[sizeof(Storage)];
    if (ranks_.in_flight()) new (never_destroyed) Storage(std::move(storage_));
  }

 private:
  const Ranks<C>& ranks_;
  Storage& storage_;
};

}  // namespace rankops::detail
