// What the collective operators ask of a communicator, and what they use if it is offered.
//
// Each rank has its own context. Buffers lie in the context's memory space, never overlap, and may
// be null when empty. A call is complete on return for `Cpu`, and in stream order for `Cuda`.
//
// A member that throws must do so on every rank, or make every later call throw. If its transport
// may still use the buffers, it throws an `InFlightError`.
#pragma once

#include <concepts>
#include <span>

#include "rankops/core/error.hpp"
#include "rankops/core/index.hpp"

namespace rankops {

class Cpu;

/// Enough to run every operator. In `all_gather` rank q gives bytes[q], and `receive` gets all of
/// them in rank order.
template <class C, class Context = Cpu>
concept Communicator = requires(C& c, Context& context, const void* send, void* receive,
                                std::span<const Index> bytes) {
  { c.rank() } -> std::convertible_to<int>;
  { c.size() } -> std::convertible_to<int>;
  c.all_gather(context, send, receive, bytes);
};

/// What one rank sends to one other rank, and gets from it.
struct Transfer {
  const void* send = nullptr;
  Index send_bytes = 0;
  void* receive = nullptr;
  Index receive_bytes = 0;
};

/// Optional. `all_to_all` makes transfers[q] with each rank q. A rank's own entry is empty, and
/// several entries may send the same buffer. Sums then send each element twice, not nranks − 1
/// times, and no rank copies its own part.
template <class C, class Context = Cpu>
concept AllToAllCommunicator =
    Communicator<C, Context> && requires(C& c, Context& context, std::span<const Transfer> each) {
      c.all_to_all(context, each);
    };

/// Optional. The transport's own sum of `count` elements, in an order of its choosing. Here alone
/// `send` may equal `receive`. On the CPU it is used only with the option `native_sums`.
template <class C, class T, class Context = Cpu>
concept NativeSumCommunicator =
    Communicator<C, Context> &&
    requires(C& c, Context& context, const T* send, T* receive, Index count) {
      c.all_reduce_sum(context, send, receive, count);
    };

/// Optional, for ranks in one address space. `share` calls `use` with every rank's pointer, in rank
/// order, and returns once all ranks have finished with them. Operators then read straight from
/// the other ranks' tensors.
template <class C, class Context = Cpu>
concept SharedMemoryCommunicator =
    Communicator<C, Context> &&
    requires(C& c, Context& context, const void* mine, void (&use)(std::span<const void* const>)) {
      c.share(context, mine, use);
    };

/// Optional. After `close()`, which must not throw or wait, `closed()` is true and every exchange
/// throws a `CommError`, on the other ranks too. Operators close it when they fail on one rank and
/// cannot tell the others, who would otherwise take this rank's next call for the present one.
template <class C>
concept ClosableCommunicator = requires(C& c) {
  c.close();
  { c.closed() } -> std::convertible_to<bool>;
};

namespace detail {

/// For a failure that the other ranks do not know of.
template <class C>
void close_if_possible(C& comm) {
  if constexpr (ClosableCommunicator<C>) {
    if (comm.size() > 1) comm.close();
  }
}

template <class C>
void require_open(const char* op, C& comm) {
  if constexpr (ClosableCommunicator<C>) {
    if (comm.closed())
      fail<CommError>(op, "an earlier failure closed the communicator, or close() did");
  }
}

/// Runs checks that this rank alone may fail, inside a member of `comm`.
template <class C, std::invocable Checks>
auto check_or_close(C& comm, const Checks& checks) {
  try {
    return checks();
  } catch (...) {
    close_if_possible(comm);
    throw;
  }
}

/// Checks a list that must have one entry for each rank.
inline void check_per_rank(const char* op, const char* name, std::size_t entries, int nranks) {
  if (entries == to_size(nranks)) return;
  fail<ShapeError>(op, name, " must have one entry for each of the ", nranks, " ranks (got ",
                   entries, ')');
}

/// Checks the `bytes` of an all_gather, and returns their sum.
inline Index checked_total(const char* op, std::span<const Index> bytes, int nranks) {
  check_per_rank(op, "bytes", bytes.size(), nranks);
  Index total = 0;
  for (const Index count : bytes) {
    require(count >= 0, op, "a count of bytes must be at least 0", "bytes", count);
    total += count;
  }
  return total;
}

}  // namespace detail
}  // namespace rankops
