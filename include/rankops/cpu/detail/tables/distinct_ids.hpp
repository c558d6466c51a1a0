// Finds the different ids of a batch, where they need not be sorted.
#pragma once

#include <bit>

#include "rankops/core/hash.hpp"
#include "rankops/cpu/detail/runtime/workspace.hpp"

namespace rankops::detail::inline RANKOPS_ISA {

/// Numbered as they first appear, so that a walk along the batch meets their rows in order.
struct DistinctIds {
  Index count = 0;
  const Index* ids = nullptr;  // [count]
  Index* numbers = nullptr;    // for each position of the batch; −1 outside the vocabulary
};

inline DistinctIds distinct_ids(Workspace& work, const Index* ids, Index count, Index vocab_size) {
  const Index most = lesser(count, vocab_size);
  const auto mask = static_cast<Index>(std::bit_ceil(to_size(most + most / 2 + 1))) - 1;
  Index* const buckets = work.take<Index>(mask + 1);
  Index* const found = work.take<Index>(most + 2) + 1;
  Index* const numbers = work.take<Index>(count);
  for (Index bucket = 0; bucket <= mask; ++bucket) buckets[bucket] = -1;

  // No result depends on the salt, and no batch can be made to collide without knowing it.
  const auto salt = static_cast<Index>(reinterpret_cast<std::uintptr_t>(buckets) >> 6U);
  Index total = 0;
  for (Index at = 0; at < count; ++at) {
    const Index id = ids[at];
    if (!is_below(id, vocab_size)) [[unlikely]] {
      numbers[at] = -1;
      continue;
    }
    // Whether an id is new is too hard to predict, so an empty bucket is made to match as well.
    found[-1] = found[total] = id;
    auto bucket = static_cast<Index>(id_hash(id, salt) >> 8U) & mask;
    while (found[buckets[bucket]] != id) bucket = (bucket + 1) & mask;
    const Index is_new = buckets[bucket] < 0 ? 1 : 0;
    total += is_new;
    numbers[at] = buckets[bucket] += total * is_new;
  }
  return {.count = total, .ids = found, .numbers = numbers};
}

}  // namespace rankops::detail::inline RANKOPS_ISA
