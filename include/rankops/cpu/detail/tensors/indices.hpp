// Reads ids and offsets of any integer type and layout, and checks them.
#pragma once

#include <atomic>
#include <cstring>

#include "rankops/cpu/detail/runtime/run_kernel.hpp"
#include "rankops/cpu/detail/runtime/workspace.hpp"
#include "rankops/ops/id_rules.hpp"

namespace rankops::detail {

/// `position` counts in row-major order.
inline const void* address_at(const IndexView<Host>& view, Index position) {
  const Layout& layout = layout_of(view);
  const Index columns = last_extent(layout);
  const Index offset = is_row_major(layout) ? position
                                            : row_offset(layout, position / columns) +
                                                  position % columns * last_stride(layout);
  return static_cast<const char*>(view.data()) + offset * index_type(view).bytes();
}

/// One element as the user gave it.
inline IndexValue value_at(const IndexView<Host>& view, Index position) {
  const ElementType type = index_type(view);
  IndexValue value{.type = type};
  run_kernel(WidenIndices{.count = 1,
                          .from = address_at(view, position),
                          .type = is_uint64(type) ? element_type_of<Index> : type,
                          .to = &value.bits});
  return value;
}

inline bool is_readable_in_place(const IndexView<Host>& view) {
  return index_type(view) == element_type_of<Index> && is_row_major(layout_of(view));
}

/// The elements at `positions`: where they lie if they are adjacent int64, and else in `buffer`.
inline const Index* read_indices(const IndexView<Host>& view, Range positions, Index* buffer) {
  if (is_readable_in_place(view)) {
    // The user may have just written them as `long long`, which the compiler holds to be no Index.
    std::atomic_signal_fence(std::memory_order_seq_cst);
    return static_cast<const Index*>(view.data()) + positions.begin;
  }
  const Layout& layout = layout_of(view);
  const Index run = merges(layout, layout.shape.ndim()) ? layout.size : last_extent(layout);
  for (Index at = positions.begin; at < positions.end;) {
    const Index count = lesser(run - at % run, positions.end - at);
    run_kernel(WidenIndices{.count = count,
                            .from = address_at(view, at),
                            .stride = last_stride(layout),
                            .type = index_type(view),
                            .to = buffer + (at - positions.begin)});
    at += count;
  }
  return buffer;
}

/// All elements, in row-major order.
inline const Index* read_indices(Workspace& work, const IndexView<Host>& view) {
  if (is_readable_in_place(view) && view.size() > 0) {
    return read_indices(view, {0, view.size()}, nullptr);
  }
  Index* const all = work.take<Index>(view.size());
  work.for_ranges(view.size(), static_cast<Cycles>(view.size()),
                  [&](Range range) { read_indices(view, range, all + range.begin); });
  return all;
}

/// The elements as their 64 bits: a large unsigned one is negative, where it would be saturated.
inline IndexView<Host> as_bits(const IndexView<Host>& view) {
  if (!is_uint64(index_type(view))) return view;
  return {static_cast<const Index*>(view.data()), view.shape(), layout_of(view).strides};
}

inline const Index* read_bits(Workspace& work, const IndexView<Host>& view) {
  return read_indices(work, as_bits(view));
}

template <std::invocable<Range> Body>
void in_index_blocks(Range range, const Body& body) {
  for (Index at = range.begin; at < range.end; at += index_block) {
    body(Range{at, lesser(at + index_block, range.end)});
  }
}

/// Whether `is_bad(range)` holds for any part of [0, count).
template <std::predicate<Range> IsBad>
bool any_range(Workspace& work, Index count, Cycles cost, const IsBad& is_bad) {
  std::atomic<bool> found = false;
  work.for_ranges(count, cost, [&](Range range) {
    if (is_bad(range)) found.store(true, std::memory_order_relaxed);
  });
  return found;
}

/// The position of the first value outside [low, high], or −1.
inline Index first_outside(Workspace& work, const Index* values, Index count, Index low,
                           Index high) {
  const bool any = any_range(work, count, static_cast<Cycles>(count), [&](Range range) {
    bool found = false;
    run_kernel(AnyOutside{range.size(), values + range.begin, low, high, &found});
    return found;
  });
  for (Index at = 0; any && at < count; ++at) {
    if (values[at] < low || values[at] > high) return at;
  }
  return -1;
}

/// All ids, after refusing the first that the rules forbid.
inline const Index* checked_ids(Workspace& work, const char* op, const IndexView<Host>& view,
                                const IdRules& rules) {
  const Index* const ids = read_indices(work, view);
  if (rules.vocab_size == dynamic) return ids;
  const Index bad = first_outside(work, ids, view.size(), 0, rules.vocab_size - 1);
  if (bad >= 0) refuse_id(op, value_at(view, bad), bad, rules.vocab_size);
  return ids;
}

}  // namespace rankops::detail
