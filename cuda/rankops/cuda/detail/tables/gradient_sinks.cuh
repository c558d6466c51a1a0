// The sinks of the table pipeline that write a gradient, dense or sparse.
#pragma once

#include <cub/device/device_scan.cuh>
#include <cub/version.cuh>

#include "rankops/core/grad.hpp"
#include "rankops/cuda/detail/runtime/instructions.cuh"
#include "rankops/cuda/detail/tables/sum_groups.cuh"
#include "rankops/cuda/detail/tensors/move.cuh"

namespace rankops::detail::on_gpu {

template <class T, Form F>
struct WriteSums {
  static constexpr bool spans_rows = false;
  RowsIn<T, F> totals;
  bool adds;

  __device__ static bool is_closed() { return false; }

  __device__ void expect(Index row, Index column) const {
    if (adds) prefetch(&totals(row, column));
  }

  __device__ void take(const Part& part, const Pack<SumType<T>, F::lanes>& sum) const {
    deliver(totals(part.row, part.column), sum, adds);
  }
};

/// Row k gets the sum of group k. Unless the gradient is added to, the other rows become zero.
template <class T>
class DenseGradient {
 public:
  explicit DenseGradient(const Grad<T, Device>& gradient)
      : totals_(rows_of(gradient.view())), adds_(gradient.accumulates()) {}

  bool fits(Form auto form) const { return totals_.fits(form); }

  RowGroups begin(Call& call, const RowGroups& groups, const auto& /*terms*/) const {
    if (!adds_) fill_zeros(call, totals_);
    return groups;
  }

  template <Form F>
  WriteSums<Stored<T>, F> open(Call& /*call*/, const RowGroups& /*groups*/, F form) const {
    return {totals_.in(form), adds_};
  }

 private:
  Rows<Stored<T>> totals_;
  bool adds_;
};

template <std::unsigned_integral Number>
__global__ void mark_groups(RowGroups groups, Number* starts) {
  for (const Index at : thread_items(groups.count)) starts[at] = groups.starts_group(at) ? 1 : 0;
}

/// so_far[i] counts the groups that start at or before entry i.
template <std::unsigned_integral Number>
__global__ void list_groups(RowGroups groups, const Number* so_far, Numbers places,
                            Rows<std::uint64_t> rows, Index* count) {
  const Index total = groups.count > 0 ? static_cast<Index>(so_far[groups.count - 1]) : 0;
  if (count != nullptr && grid_thread() == 0) *count = total;
  for (const Index at : thread_items(groups.count)) {
    const Index row = groups.rows(at);
    const Index place = static_cast<Index>(so_far[at]) - 1;
    places.set(at, row < groups.limit ? place : groups.limit);
    if (groups.starts_group(at)) rows(0, place) = to_size(row);
  }
  for (const Index unused : thread_items(rows.width - total)) rows(0, total + unused) = to_size(-1);
}

/// Writes the `rows`, `grad_rows` and `count` of a sparse backward pass.
template <class T>
class SparseGradient {
 public:
  template <class Args>
  SparseGradient(const char* op, const Args& args)
      : rows_(args.rows), sums_(rows_of(args.grad_rows)), count_(args.count.data()) {
    require(scan_counts_in_64_bits || args.ids.size() <= INT32_MAX, op,
            "before CUDA 12.8 the number of ids must fit in 31 bits", "ids", args.ids.size());
  }

  bool fits(Form auto form) const { return sums_.fits(form); }

  /// Lists the touched rows, and replaces each group's row by its place in that list.
  RowGroups begin(Call& call, RowGroups groups, const auto& /*terms*/) const {
    groups.rows =
        groups.rows.wide ? list<std::uint64_t>(call, groups) : list<std::uint32_t>(call, groups);
    return groups;
  }

  template <Form F>
  WriteSums<Stored<T>, F> open(Call& /*call*/, const RowGroups& /*groups*/, F form) const {
    return {sums_.in(form), false};
  }

 private:
  static constexpr bool scan_counts_in_64_bits = CUDART_VERSION >= 12080 && CUB_VERSION >= 200700;

  template <std::unsigned_integral Number>
  Numbers list(Call& call, const RowGroups& groups) const {
    using Count = std::conditional_t<scan_counts_in_64_bits, Number, int>;
    auto* const so_far = call.scratch<Number>(groups.count);
    call.launch(mark_groups<Number>, threads_for(groups.count), groups, so_far);
    if (groups.count > 1) {
      run_cub(call, "cub::DeviceScan", [&](void* scratch, std::size_t& bytes) {
        return cub::DeviceScan::InclusiveSum(scratch, bytes, so_far, so_far,
                                             static_cast<Count>(groups.count), call.stream());
      });
    }
    const Numbers places = Numbers::in_scratch(call, groups.count, groups.rows.wide);
    call.launch(list_groups<Number>, threads_for(greater(greater(groups.count, rows_.size()), 1)),
                groups, so_far, places, rows_of(rows_), count_);
    return places;
  }

  DeviceView<Index> rows_;
  Rows<Stored<T>> sums_;
  Index* count_;
};

}  // namespace rankops::detail::on_gpu
