// What a pull leaves behind: the caller's rows, and the way back for their gradients.
#pragma once

#include "rankops/cpu/detail/keyed/keyed_rows.hpp"

namespace rankops::detail {

/// Which keys each rank and this one have to do with each other. Both lists are in rank order.
struct KeyRoutes {
  const Index* asked = nullptr;   // [P + 1]: where this rank's keys for each owner start
  const Index* served = nullptr;  // [P + 1]: where each rank's keys for this owner start
};

/// The arrays of a pull, for U distinct keys of this rank and S keys that it serves.
struct PullArrays {
  Index* ids = nullptr;                  // for each key of the batch
  std::uint64_t* keys = nullptr;         // [U]
  std::byte* rows = nullptr;             // [U, D]
  std::byte* gradients = nullptr;        // [U, D], and after them [S, D] for what is in transit
  std::uint64_t* served_keys = nullptr;  // [S]
  Index* slots = nullptr;                // [S]
  Index* routes = nullptr;               // [2, P + 1]
};

/// Without memory it holds no pull.
struct PullState {
  bool holds_a_pull() const { return memory.data() != nullptr; }

  KeyRoutes routes() const { return {arrays.routes, arrays.routes + placement.nranks + 1}; }

  Pages memory;
  PullArrays arrays;
  Shape shape;  // of the batch's keys
  Index distinct = 0;
  Index width = 0;
  Index most_served = 0;  // what scratch is sized by
  Placement placement;
  std::uint64_t table = 0;   // its identity
  std::uint64_t ticket = 0;  // the same on all ranks of one pull
  Index moves = 0;           // the table's, when `slots` were found
  Index loads = 0;
  bool all_found = false;
  bool pushed = false;
};

}  // namespace rankops::detail
