// unzip on CUDA. A valid lod is already the prefix sum of its segments, so no scan is needed.
#pragma once

#include <bit>

#include "rankops/cuda/detail/tensors/move.cuh"
#include "rankops/ops/unzip.hpp"

namespace rankops {
namespace detail::on_gpu {

struct BadLod {
  LodRules rules;
  LodFault fault;
  Index at;
  Index begin;
  IndexValue end;

  [[noreturn]] void refuse(const char* op) const { refuse_lod(op, rules, fault, at, begin, end); }
};

/// Reads a negative offset as 0, so that differences cannot overflow. `LodCheck` reports it.
template <Form F = AnyLayout>
__device__ Index offset_at(const Indices& lod, Index at, F form = {}) {
  return greater(saturated(lod.exact(at, form)), 0);
}

struct LodCheck {
  Indices lod;
  LodRules rules;
  FaultSink<BadLod> faults;

  Index size() const { return lod.size(); }

  __device__ void operator()(Index at) const {
    const IndexValue end = lod.exact(at);
    const Index begin = offset_at(lod, greater(at - 1, 0));
    const LodFault fault = rules.fault(offset_at(lod, 0), begin, saturated(end));
    if (fault != LodFault::none) faults.report(at, {rules, fault, at, begin, end});
  }
};

/// Divides multiples of a number by it, with one shift and one multiplication modulo 2⁶⁴.
class ExactDivisor {
 public:
  explicit ExactDivisor(Index divisor) : shift_(std::countr_zero(to_size(greater(divisor, 1)))) {
    const std::uint64_t odd = to_size(greater(divisor, 1)) >> shift_;
    // Newton's step doubles the number of correct bits.
    while (odd * inverse_ != 1) inverse_ *= 2 - odd * inverse_;
  }

  __device__ Index divide(Index multiple) const {
    return static_cast<Index>((to_size(multiple) >> shift_) * inverse_);
  }

 private:
  int shift_;
  std::uint64_t inverse_ = 1;
};

/// Finds the rows of an input [M, W]. Whatever the lod, it gives no row outside the input.
struct RowSegments {
  static constexpr bool keeps_columns = true;
  Indices lod;
  ExactDivisor width;
  Index input_rows;

  bool fits(Form auto form) const { return lod.fits(form); }

  template <Form F = AnyLayout>
  __device__ Index rows_before(Index offset, F form = {}) const {
    return width.divide(offset - offset_at(lod, 0, form));
  }

  __device__ Move operator()(Cell cell, Form auto form) const {
    const Index begin = offset_at(lod, cell.row, form);
    const Index row = rows_before(begin, form);
    const bool has_row = offset_at(lod, cell.row + 1, form) > begin && is_below(row, input_rows);
    return {{has_row ? row : -1, cell.column}, cell};
  }
};

/// Finds the elements of a flat input, likewise.
struct PaddedSegments {
  static constexpr bool keeps_columns = false;
  Indices lod;
  Index elements;

  bool fits(Form auto /*form*/) const { return false; }

  __device__ Move operator()(Cell cell, AnyLayout /*form*/) const {
    const Index begin = lesser(offset_at(lod, cell.row), elements);
    const Index at = begin + cell.column;
    return {{at < lesser(lod[cell.row + 1], elements) ? 0 : -1, at}, cell};
  }
};

/// Sends each cell back to where `forward` takes it from.
template <Route R>
struct Reversed {
  static constexpr bool keeps_columns = R::keeps_columns;
  R forward;

  bool fits(Form auto form) const { return forward.fits(form); }

  __device__ Move operator()(Cell cell, Form auto form) const {
    const Move move = forward(cell, form);
    return {move.to, move.from};
  }
};

/// Zeros for the rows that follow the last one that a segment read.
template <class Unit>
__global__ void clear_unread_rows(RowSegments segments, Rows<Unit> rows) {
  const Index read = segments.rows_before(offset_at(segments.lod, segments.lod.size() - 1));
  if (!is_below(read, rows.count)) return;
  for (const Cell cell : ThreadCells(rows.count - read, rows.width)) {
    rows(read + cell.row, cell.column) = {};
  }
}

/// Checks the lod, and calls `use` with the route of the form that `rules` describe.
template <class Use>
void with_segments(Call& call, const IndexView<Device>& lod, const LodRules& rules, Index rows,
                   const Use& use) {
  check_all(call, LodCheck{Indices(lod), rules, call.fault_sink<BadLod>()});
  if (rules.has_rows) {
    use(RowSegments{Indices(lod), ExactDivisor(rules.width), rows});
  } else {
    use(PaddedSegments{Indices(lod), rules.elements});
  }
}

template <class T>
void clear_unread(Call& call, const RowSegments& segments, const Rows<T>& grad_input) {
  call.launch(clear_unread_rows<Word<sizeof(T)>>, threads_for(grad_input.size()), segments,
              grad_input.template as<Word<sizeof(T)>>());
}

template <class T>
void clear_unread(Call& call, const PaddedSegments& /*segments*/, const Rows<T>& grad_input) {
  fill_zeros(call, grad_input);
}

}  // namespace detail::on_gpu

/// Queues one output row for each segment of `lod`, which is zeros for an empty one.
///
/// All tensors must lie on the context's device until the work has run. A missing tensor or a wrong
/// shape is a `ShapeError`, and nothing is queued. `synchronize()` throws an `IndexError` for an
/// offset that is negative, falls, or does not fit the input.
template <Element T = float>
void unzip_forward(Cuda& gpu, const UnzipForwardArgs<T, Device>& args) {
  using namespace detail::on_gpu;
  const detail::LodRules rules = detail::check(args);
  Call call(gpu, "unzip_forward");
  const auto input = rows_of(args.input);
  with_segments(call, args.lod, rules, input.count, [&](const auto& segments) {
    move_rows(call, input, rows_of(args.output), segments, {rules.segments, rules.width});
  });
}

/// Queues the gradient: each element that the forward pass read gets its own, and the others zero.
///
/// All tensors must lie on the context's device until the work has run. A missing tensor or a wrong
/// shape is a `ShapeError`, and nothing is queued. `synchronize()` throws an `IndexError` for an
/// offset that is negative, falls, or does not fit the input.
template <SummableElement T = float>
void unzip_backward(Cuda& gpu, const UnzipBackwardArgs<T, Device>& args) {
  using namespace detail::on_gpu;
  const detail::LodRules rules = detail::check(args);
  Call call(gpu, "unzip_backward");
  const auto grad_input = rows_of(args.grad_input.view());
  const AddIf how{args.grad_input.accumulates()};
  with_segments(call, args.lod, rules, grad_input.count, [&]<Route R>(const R& segments) {
    if (!how.adds) clear_unread(call, segments, grad_input);
    move_rows(call, rows_of(args.grad_output), grad_input, Reversed<R>{segments},
              {rules.segments, rules.width}, how);
  });
}

}  // namespace rankops
