// What ranks in one address space show each other.
#pragma once

#include <atomic>
#include <cstring>
#include <span>

#include "rankops/core/error.hpp"
#include "rankops/core/index.hpp"

namespace rankops::detail {

/// One rank's buffers, and enough about the call to notice when ranks are in different ones, which
/// without `check_ranks` would otherwise read out of bounds.
struct SharedBuffers {
  const char* purpose = "";
  Index rows = 0;       // the same on all ranks
  Index row_bytes = 0;  // the same on all ranks
  const void* input = nullptr;
  Index input_stride = 0;
  void* output = nullptr;
  std::atomic<bool>* undone = nullptr;  // set by a rank that fails to write its share of `output`
  bool input_has_gaps = false;          // between the elements of a row
};

inline const SharedBuffers& buffers_of(std::span<const void* const> shared, Index rank) {
  return *static_cast<const SharedBuffers*>(shared[to_size(rank)]);
}

/// Throws on every rank, or on none.
inline void require_same_call(std::span<const void* const> shared) {
  const SharedBuffers& first = buffers_of(shared, 0);
  for (Index rank = 1; to_size(rank) < shared.size(); ++rank) {
    const SharedBuffers& other = buffers_of(shared, rank);
    if (std::strcmp(first.purpose, other.purpose) == 0 && first.rows == other.rows &&
        first.row_bytes == other.row_bytes) {
      continue;
    }
    fail<CommError>(first.purpose, "ranks must make the same call, but rank 0 has ", first.purpose,
                    " of ", first.rows, " x ", first.row_bytes, " bytes and rank ", rank, " has ",
                    other.purpose, " of ", other.rows, " x ", other.row_bytes, " bytes");
  }
}

}  // namespace rankops::detail
