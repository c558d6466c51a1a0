// Kernels that treat each element alone: conversions, activations and sums of whole buffers.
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

/// Applies the ReLU in place, to sums that several products have just added up in the cache.
template <class T>
struct ActivateRows {
  Index rows = 0;
  Index columns = 0;
  AdjacentRows<T> sums{};
};

/// Copies rows of a gradient side by side, with zeros where the ReLU's output is not above 0.
template <class S>
struct GateRows {
  Index rows = 0;
  Index columns = 0;
  AdjacentRows<const S> grad{};
  AdjacentRows<const S> output{};
  S* target = nullptr;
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

template <class T>
void execute(const ActivateRows<T>& shared_job) {
  const ActivateRows<T> job = shared_job;
  for (Index row = 0; row < job.rows; ++row) {
    T* const sums = job.sums[row];
    across_row<T>(job.columns, true, [&](auto lanes, Index at) {
      lanes.store(sums + at, relu(lanes.load(sums + at)));
    });
  }
}

template <class S>
void execute(const GateRows<S>& shared_job) {
  const GateRows<S> job = shared_job;
  const bool one_run = job.grad.is_one_run(job.columns) && job.output.is_one_run(job.columns);
  for (Index row = 0; row < (one_run ? 1 : job.rows); ++row) {
    const S* const grad = job.grad[row];
    const S* const output = job.output[row];
    S* const target = job.target + row * job.columns;
    across_row<Computed<S>>(
        one_run ? job.rows * job.columns : job.columns, true, [&](auto lanes, Index at) {
          lanes.store(target + at, gated(lanes.load(grad + at), lanes.load(output + at)));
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
