// Kernels that treat each element alone: conversions, and sums of whole buffers.
#pragma once

#include "rankops/cpu/detail/kernels/lanes.hpp"

namespace rankops::detail {

/// target = source or target += source, converted and rounded once.
template <class From, class To>
struct Convert {
  Index rows = 0;
  Index columns = 0;
  Matrix<const From> source{};
  Matrix<To> target{};
  bool accumulate = false;
};

/// target = parts[0] + parts[1] + ..., in that order and rounded once; or target += that sum.
/// `target` may be one of the parts.
template <class S>
struct SumParts {
  Index rows = 0;
  Index columns = 0;
  const S* const* parts = nullptr;
  int part_count = 0;
  Index part_offset = 0;
  Index part_stride = 0;
  AdjacentRows<S> target{};
  bool accumulate = false;
};

inline namespace RANKOPS_ISA {

template <class From, class To>
void execute(const Convert<From, To>& shared_job) {
  const Convert<From, To> job = shared_job;
  const bool adjacent = job.source.column_stride == 1 && job.target.column_stride == 1;
  for (Index row = 0; row < job.rows; ++row) {
    across_row<Computed<To>>(job.columns, adjacent, [&]<class L>(L lanes, Index column) {
      To* const out = element<L>(job.target, row, column);
      const auto value = lanes.load(element<L>(job.source, row, column));
      lanes.store(out, job.accumulate ? L::add(lanes.load(out), value) : value);
    });
  }
}

template <class S>
void execute(const SumParts<S>& shared_job) {
  const SumParts<S> job = shared_job;
  for (Index row = 0; row < job.rows; ++row) {
    const Index offset = job.part_offset + row * job.part_stride;
    S* const out = job.target[row];
    across_row<Computed<S>>(job.columns, true, [&]<class L>(L lanes, Index at) {
      auto sum = lanes.load(job.parts[0] + offset + at);
      for (int part = 1; part < job.part_count; ++part) {
        sum = L::add(sum, lanes.load(job.parts[part] + offset + at));
      }
      lanes.store(out + at, job.accumulate ? L::add(lanes.load(out + at), sum) : sum);
    });
  }
}

}  // namespace
}  // namespace rankops::detail
