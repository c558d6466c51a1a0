// The offsets that cut a list into runs, such as bags or sequences, for host and device.
#pragma once

#include "rankops/ops/operands.hpp"

namespace rankops::detail {

/// Offsets never decrease, and with `strict` they run from 0 to `items`.
struct OffsetRules {
  Index items = 0;
  Index runs = 0;
  bool strict = true;

  /// For offsets[at], which is `offset` and follows `previous` (0 for the first).
  RANKOPS_HOST_DEVICE constexpr bool refuses(Index at, Index previous, Index offset) const {
    if (offset < previous || !is_below(offset, items + 1)) return true;
    return strict && ((at == 0 && offset != 0) || (at == runs && offset != items));
  }
};

/// What a message calls some offsets, the things that they count, and the runs that they mark.
struct OffsetNames {
  const char* offsets = "offsets";
  const char* items = "ids";
  const char* runs = "bags";
};

/// For an offset that `OffsetRules::refuses`, in a call with this many items.
[[noreturn]] inline void refuse_offset(const char* op, Index at, Index previous, IndexValue offset,
                                       Index items, const OffsetNames& names = {}) {
  if (!is_below(offset.bits, items + 1)) {
    fail<IndexError>(op, names.offsets, '[', at, "] is ", offset,
                     ", but offsets must lie in [0, number of ", names.items, "] = [0, ", items,
                     ']');
  }
  if (offset.bits < previous) {
    fail<IndexError>(op, names.offsets, '[', at, "] is ", offset, " after ", previous,
                     ", but offsets must not decrease");
  }
  fail<IndexError>(op, names.offsets, '[', at, "] is ", offset,
                   ", but offsets must start at 0 and end at the number of ", names.items, ", ",
                   items, "; if these are the ", names.runs,
                   "' lengths, pass 0 and then their running sums");
}

}  // namespace rankops::detail
