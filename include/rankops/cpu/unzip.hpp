// unzip on the CPU.
#pragma once

#include <cstring>

#include "rankops/cpu/detail/tensors/indices.hpp"
#include "rankops/cpu/detail/tensors/staging.hpp"
#include "rankops/ops/unzip.hpp"

namespace rankops {

namespace detail {

/// Calls body(block of segments, their size() + 1 offsets) for all of `segments`.
template <class Body>
void in_lod_blocks(const IndexView<Host>& lod, Range segments, const Body& body) {
  Index buffer[index_block + 1];
  in_index_blocks(segments, [&](Range block) {
    body(block, read_indices(lod, {block.begin, block.end + 1}, buffer));
  });
}

/// Returns lod[0] and lod[K − 1], after refusing the first offset that breaks the rules.
inline Range checked_lod(Workspace& work, const char* op, const IndexView<Host>& lod,
                         const LodRules& rules) {
  const Range used{saturated(value_at(lod, 0)), saturated(value_at(lod, rules.segments))};
  const Index longest = rules.truncate && !rules.has_rows ? max_index : rules.width;
  const auto has_bad_step = [&](Range segments) {
    bool any = false;
    in_lod_blocks(lod, segments, [&](Range block, const Index* offsets) {
      bool found = false;
      run_kernel(AnyBadStep{block.size(), offsets, longest, rules.has_rows, &found});
      any |= found;
    });
    return any;
  };
  if (used.begin >= 0 &&
      !any_range(work, rules.segments, static_cast<Cycles>(rules.segments), has_bad_step) &&
      rules.fault(used.begin, used.end, used.end) == LodFault::none) {
    return used;
  }
  for (Index at = 0, begin = used.begin;; ++at) {
    const IndexValue end = value_at(lod, at);
    const LodFault fault = rules.fault(used.begin, begin, saturated(end));
    if (fault != LodFault::none) refuse_lod(op, rules, fault, at, begin, end);
    begin = saturated(end);
  }
}

/// Both forms, both ways, as bytes. `packed` is the input or its gradient, and `spread` has one
/// row for each segment.
struct Unzipper {
  Workspace& work;
  const IndexView<Host>& lod;
  LodRules rules;
  Range used{};
  Index element_bytes = 0;

  Index row_bytes() const { return rules.width * element_bytes; }

  /// The row of `packed` that starts at this offset.
  Index packed_row(Index offset) const { return (offset - used.begin) / rules.width; }

  /// Short rows are fetched while a block's offsets are read, so that memory is never idle.
  Index early_stride(Index stride) const { return row_bytes() <= cache_line / 2 ? stride : 0; }

  template <class Body>
  void for_blocks(const Body& body) const {
    work.for_ranges(rules.segments, cycles_to_move(rules.segments, row_bytes()),
                    [&](Range segments) { in_lod_blocks(lod, segments, body); });
  }

  void spread_rows(AdjacentRows<const std::byte> packed, AdjacentRows<std::byte> spread) const {
    for_blocks([&](Range block, const Index* offsets) {
      Index rows[index_block];
      Index next = packed_row(offsets[0]);
      const Index fetch_stride = early_stride(packed.stride);
      for (Index at = 0; at < block.size(); ++at) {
        const Index filled = offsets[at + 1] != offsets[at] ? 1 : 0;
        rows[at] = next | (filled - 1);  // −1 if empty, without a branch
        __builtin_prefetch(packed.data + next * fetch_stride);
        next += filled;
      }
      run_kernel(GatherRows{.count = block.size(),
                            .bytes = row_bytes(),
                            .source = packed,
                            .target = spread.from(block.begin, 0),
                            .ids = rows,
                            .rules = {.rows = next},
                            .streaming = is_streamed(rules.segments * row_bytes())});
    });
  }

  void collect_rows(AdjacentRows<const std::byte> spread, AdjacentRows<std::byte> packed) const {
    for_blocks([&](Range block, const Index* offsets) {
      Index filled[index_block];
      Index count = 0;
      const Index fetch_stride = early_stride(spread.stride);
      for (Index at = 0; at < block.size(); ++at) {
        filled[count] = block.begin + at;
        __builtin_prefetch(spread.data + (block.begin + at) * fetch_stride);
        count += offsets[at + 1] != offsets[at] ? 1 : 0;
      }
      run_kernel(GatherRows{.count = count,
                            .bytes = row_bytes(),
                            .source = spread,
                            .target = packed.from(packed_row(offsets[0]), 0),
                            .ids = filled,
                            .rules = {.rows = rules.segments},
                            .scattered = row_bytes() > cache_line,
                            .streaming = is_streamed(used.size() * element_bytes)});
    });
  }

  void spread_segments(const std::byte* packed, AdjacentRows<std::byte> spread) const {
    for_blocks([&](Range block, const Index* offsets) {
      zero_matrix<std::byte>({spread[block.begin], spread.stride}, block.size(), row_bytes());
      for (Index at = 0; at < block.size(); ++at) {
        const Index kept = lesser(offsets[at + 1] - offsets[at], rules.width);
        std::memcpy(spread[block.begin + at], packed + offsets[at] * element_bytes,
                    to_size(kept * element_bytes));
      }
    });
  }

  void collect_segments(AdjacentRows<const std::byte> spread, std::byte* packed) const {
    for_blocks([&](Range block, const Index* offsets) {
      for (Index at = 0; at < block.size(); ++at) {
        const Index length = (offsets[at + 1] - offsets[at]) * element_bytes;
        const Index kept = lesser(length, row_bytes());
        std::byte* const segment = packed + offsets[at] * element_bytes;
        std::memcpy(segment, spread[block.begin + at], to_size(kept));
        if (kept < length) std::memset(segment + kept, 0, to_size(length - kept));
      }
    });
  }
};

}  // namespace detail

/// One output row for each segment of `lod`: its part of the input, or zeros.
///
/// A missing tensor or a wrong shape is a `ShapeError`. It is an `IndexError` if `lod` decreases,
/// leaves the input, or has a segment of a length that the form does not allow. A refused call
/// writes nothing.
template <Element T = float>
void unzip_forward(Cpu& cpu, const UnzipForwardArgs<T, Host>& args) {
  using namespace detail;
  const LodRules rules = check(args);
  Workspace work(cpu);
  const Range used = checked_lod(work, "unzip_forward", args.lod, rules);
  if (args.output.size() == 0) return;
  const View<const T> input = staged_input<T>(work, args.input, Need::unit_stride);
  const StagedOutput<T, T> output(work, args.output, Need::unit_stride);
  const Unzipper unzipper{work, args.lod, rules, used, bytes_of<T>};
  const auto packed = byte_rows(input.data(), input.stride(0));
  const auto spread = byte_rows(output.view().data(), output.view().stride(0));
  if (rules.has_rows) {
    unzipper.spread_rows(packed, spread);
  } else {
    unzipper.spread_segments(packed.data, spread);
  }
  output.commit();
}

/// Copies grad_output to the elements that the forward pass read; all others get zero.
/// It throws what the forward pass throws.
template <SummableElement T = float>
void unzip_backward(Cpu& cpu, const UnzipBackwardArgs<T, Host>& args) {
  using namespace detail;
  const LodRules rules = check(args);
  Workspace work(cpu);
  const Range used = checked_lod(work, "unzip_backward", args.lod, rules);
  if (rules.elements == 0) return;
  const View<const T> grad_output = staged_input<T>(work, args.grad_output, Need::unit_stride);
  const StagedOutput<T, T> staged(work, args.grad_input, Need::unit_stride, Writer::overwrites);
  const View<T>& grad_input = staged.view();
  const Unzipper unzipper{work, args.lod, rules, used, bytes_of<T>};
  const auto spread = byte_rows(grad_output.data(), grad_output.stride(0));
  const auto packed = byte_rows(grad_input.data(), grad_input.stride(0));
  if (rules.has_rows) {
    unzipper.collect_rows(spread, packed);
    zero_view(work, grad_input.sliced(0, unzipper.packed_row(used.end), grad_input.shape()[0]));
  } else {
    unzipper.collect_segments(spread, packed.data);
    zero_view(work, grad_input.sliced(0, 0, used.begin));
    zero_view(work, grad_input.sliced(0, used.end, rules.elements));
  }
  staged.commit();
}

}  // namespace rankops
