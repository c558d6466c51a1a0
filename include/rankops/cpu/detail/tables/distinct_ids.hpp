// Finds the different ids of a batch, where they need not be sorted.
#pragma once

#include <bit>

#include "rankops/core/hash.hpp"
#include "rankops/cpu/detail/runtime/workspace.hpp"

namespace rankops::detail {

/// Numbered as they first appear, so that a walk along the batch meets their rows in order.
struct DistinctIds {
  Index count = 0;
  const Index* ids = nullptr;  // [count]
  Index* numbers = nullptr;    // for each position of the batch; −1 for an id that is left out
};

class IdNumbering {
 public:
  /// Takes the scratch for a batch of `most_ids`, of which `most_distinct` differ.
  IdNumbering(Workspace& work, Index most_ids, Index most_distinct)
      : most_distinct_(most_distinct),
        buckets_(work.take<Index>(buckets_for(most_distinct))),
        found_(work.take<Index>(most_distinct + 2) + 1),
        numbers_(work.take<Index>(most_ids)) {}

  template <std::predicate<Index> IsLeftOut>
  DistinctIds operator()(const Index* ids, Index count, const IsLeftOut is_left_out) const {
    Index* const buckets = buckets_;
    Index* const found = found_;
    Index* const numbers = numbers_;
    const Index mask = buckets_for(lesser(count, most_distinct_)) - 1;
    for (Index bucket = 0; bucket <= mask; ++bucket) buckets[bucket] = -1;

    // No result depends on the salt, and no batch can be made to collide without knowing it.
    const auto salt = static_cast<Index>(reinterpret_cast<std::uintptr_t>(buckets) >> 6U);
    Index total = 0;
    for (Index at = 0; at < count; ++at) {
      const Index id = ids[at];
      if (is_left_out(id)) [[unlikely]] {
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

 private:
  static Index buckets_for(Index ids) {
    return static_cast<Index>(std::bit_ceil(to_size(ids + ids / 2 + 1)));
  }

  Index most_distinct_;
  Index* buckets_;
  Index* found_;
  Index* numbers_;
};

}  // namespace rankops::detail
