// How ranks stay in step, on every back end: whatever fails on one of them in a call, every rank
// throws and the next call works, or the communicator closes. A back end supplies one thing, a way
// to exchange headers.
#pragma once

#include <exception>

#include "rankops/comm/agreed_values.hpp"
#include "rankops/comm/communicator.hpp"

namespace rankops::detail {

/// Sends this rank's header, and returns those of all ranks in rank order.
template <class F>
concept HeaderExchange = requires(const F& exchange, const CallHeader& own) {
  { exchange(own) } -> std::convertible_to<std::span<const CallHeader>>;
};

/// All that the ranks compare.
struct CallValues {
  /// The header for the first `limit` values.
  CallHeader header(Index limit = max_index) const {
    CallHeader header;
    AgreedValues values(header, limit);
    values.add("the operator", op);
    values.add("native_sums", native_sums);
    list(values);
    return header;
  }

  const char* op;
  bool native_sums;
  const ValueList& list;
};

/// The first rank whose values differ from rank 0's, or 0. If a rank refused the call, it throws a
/// `CommError` with that rank's reason.
inline std::size_t differing_rank(const char* op, std::span<const CallHeader> headers) {
  std::size_t differing = 0;
  for (std::size_t rank = 0; rank < headers.size(); ++rank) {
    const CallHeader& header = headers[rank];
    if (header.refused) fail<CommError>(op, "rank ", rank, " refused the call: ", header.text);
    if (differing == 0 && header.hash != headers[0].hash) differing = rank;
  }
  return differing;
}

/// For when `differing_rank` has found one. Throws a `CommError` that names the first value that
/// differs. The ranks find it by bisection, with headers alone, so they need no more memory.
template <HeaderExchange Exchange>
[[noreturn, gnu::cold, gnu::noinline]] void refuse_difference(const CallValues& call,
                                                              const Exchange& exchange) {
  Index agreed = 0;     // the ranks agree on this many values,
  Index differing = 0;  // but not on this many
  for (const CallHeader& header : exchange(call.header())) {
    differing = greater(differing, header.count);
  }
  while (differing - agreed > 1) {
    const Index middle = agreed + (differing - agreed) / 2;
    (differing_rank(call.op, exchange(call.header(middle))) == 0 ? agreed : differing) = middle;
  }
  const auto headers = exchange(call.header(differing));
  const std::size_t rank = differing_rank(call.op, headers);
  const auto value_of = [&](std::size_t peer) {
    return headers[peer].count == differing ? headers[peer].text : "no more";
  };
  fail<CommError>(call.op, "ranks must agree on ",
                  headers[headers[0].count == differing ? 0 : rank].name, "rank 0 has ",
                  value_of(0), " and rank ", rank, " has ", value_of(rank));
}

/// How far a call has come, which decides what a failure does to the other ranks.
enum class Stage : std::uint8_t {
  preparing,  // they expect a header next, so it can tell them
  exchanging
};

/// Runs body(stage) as one collective call, and returns its result. A failure while it is preparing
/// reaches the other ranks through send(header). One after that, or where the ranks do not compare
/// their calls, closes the communicator, unless it is a `CommError`, which all ranks have.
template <class C, std::invocable<const CallHeader&> Send, std::invocable<Stage&> Body>
auto keep_in_step(C& comm, bool compares, const Send& send, const Body& body) {
  Stage stage = Stage::preparing;
  const auto tell_others = [&](const char* why) {
    if (!compares || stage != Stage::preparing) return close_if_possible(comm);
    CallHeader refusal{.refused = true};
    print_into(refusal.text, why);
    try {
      send(refusal);
    } catch (...) {
      close_if_possible(comm);
    }
  };
  try {
    return body(stage);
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

}  // namespace rankops::detail
