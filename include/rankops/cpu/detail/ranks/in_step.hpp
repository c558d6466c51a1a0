// Keeps ranks in step: whatever fails on one of them in a call, every rank throws and the next call
// works, or the communicator closes.
#pragma once

#include <exception>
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

/// Sends the header that the other ranks wait for, with the reason why this rank has failed. That
/// may be a lack of memory or a context in use, so it needs neither.
template <Communicator C>
[[gnu::cold, gnu::noinline]] void send_refusal(C& comm, const char* why) {
  constexpr Index most_on_stack = Index{512} << 10U;  // enough for 1,300 ranks
  const auto nranks = static_cast<int>(comm.size());
  const Index bytes = HeaderRoom::bytes(nranks);
  void* const heap = ::operator new(to_size(bytes), std::nothrow);
  if (heap == nullptr && bytes > most_on_stack) return close_if_possible(comm);
  const HeaderRoom room(heap != nullptr ? heap : __builtin_alloca(to_size(bytes)), nranks);
  CpuAccess::Local local;
  CallHeader header;
  header.refused = true;
  copy_text(header.refusal, why);
  try {
    room.exchange(local.cpu, comm, header);
  } catch (const InFlightError&) {
    return;
  } catch (...) {
    close_if_possible(comm);
  }
  ::operator delete(heap);
}

/// Runs body(ranks) as one collective call, and returns its result. A failure before
/// `ranks.agree()` reaches the others in the header. One after it, or where ranks exchange no
/// headers, closes the communicator, unless it is a `CommError`, which all ranks have.
template <Communicator C, std::invocable<Ranks<C>&> Body>
auto in_step(Cpu& cpu, C& comm, const char* op, bool check_ranks, const Body& body) {
  check_communicator(op, comm);
  const bool compares = check_ranks && comm.size() > 1;
  Stage stage = Stage::preparing;
  const auto tell_others = [&](const char* why) {
    if (compares && stage == Stage::preparing) return send_refusal(comm, why);
    close_if_possible(comm);
  };
  try {
    Ranks<C> ranks(cpu, comm, op, compares, stage);
    return body(ranks);
  } catch (const CommError& error) {
    if (stage == Stage::preparing) tell_others(error.what());
    throw;
  } catch (const std::exception& error) {
    tell_others(error.what());
    throw;
  } catch (...) {
    tell_others("an exception that is no std::exception");
    throw;
  }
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

/// Guards a container that the call owns and lends to the communicator. If the call ends with a
/// transfer in flight, the container's memory is left to that transfer for ever.
template <Communicator C, std::move_constructible Storage>
class Lent {
 public:
  Lent(const Ranks<C>& ranks, Storage& storage) : ranks_(ranks), storage_(storage) {}
  Lent(const Lent&) = delete;
  Lent& operator=(const Lent&) = delete;

  ~Lent() {
    alignas(Storage) std::byte never_destroyed[sizeof(Storage)];
    if (ranks_.in_flight()) new (never_destroyed) Storage(std::move(storage_));
  }

 private:
  const Ranks<C>& ranks_;
  Storage& storage_;
};

}  // namespace rankops::detail
