// Finds a gradient that would ruin its row, before an update changes anything.
//
// One pass over the gradient marks the rows that hold a large value. Each id then reads only its
// row's mark and its own weight, and searches the row only if either is suspect.
#pragma once

#include "rankops/cuda/detail/tables/sum_groups.cuh"
#include "rankops/ops/gradient_rules.hpp"

namespace rankops::detail::on_gpu {

/// The square root of the bound on gradients. The product of two values within it is safe.
template <class Real>
inline constexpr Real harmless_factor =
    static_cast<Real>(sizeof(Real) == sizeof(float) ? 0x1p20 : 0x1p200);

template <class Real>
__device__ bool is_suspect(Real value) {
  return !is_safe_gradient(value, harmless_factor<Real>);
}

template <class U, Form F>
__global__ void mark_suspect_rows(RowsIn<const U, F> gradient, std::uint8_t* marks) {
  for (const Cell cell : ThreadCells(gradient.count, gradient.width)) {
    const auto values = widen(gradient[cell]);
    for (int lane = 0; lane < F::lanes; ++lane) {
      if (is_suspect(values[lane])) marks[cell.row] = 1;
    }
  }
}

template <class Real>
struct BadNamedGradient {
  BadGradient<Real> element;
  const char* tensor;

  [[noreturn]] void refuse(const char* op) const { element.refuse(op, tensor); }
};

/// Checks the term of one entry, if the entry has a row. Terms are numbered in the order of their
/// ids, so the fault that is kept is the one that the CPU finds.
template <class U>
struct GradientCheck {
  RowGroups groups;
  Terms<U> terms;
  const std::uint8_t* marks;
  const char* tensor;
  FaultSink<BadNamedGradient<SumType<U>>> faults;

  Index size() const { return groups.count; }

  __device__ void operator()(Index entry) const {
    if (groups.rows(entry) == groups.limit) return;
    const Index term = groups.terms(entry);
    const Index row = terms.sources != nullptr ? terms.sources[term] : term;
    const SumType<U> weight = weight_at(terms.weights, term);
    if (marks[row] == 0 && !is_suspect(weight)) return;
    for (Index column = 0; column < terms.rows.width; ++column) {
      const SumType<U> value = widen(terms.rows(row, column));
      if (is_safe_gradient(value, weight)) continue;
      faults.report(term, {{value, row * terms.rows.width + column, weight, term}, tensor});
      return;
    }
  }
};

/// `tensor` is the gradient's name, as a string literal.
template <class U>
void check_gradient(Call& call, const char* tensor, const RowGroups& groups,
                    const Terms<U>& terms) {
  if (groups.count == 0 || terms.rows.size() == 0) return;
  auto* const marks = call.zeros<std::uint8_t>(terms.rows.count);
  with_best_form<vector_lanes<U>>(
      [&]<Form F>(F form) {
        call.launch(mark_suspect_rows<U, F>, threads_for(terms.rows.size() / F::lanes),
                    terms.rows.in(form), marks);
      },
      terms.rows);
  check_all(call, GradientCheck<U>{groups, terms, marks, tensor,
                                   call.fault_sink<BadNamedGradient<SumType<U>>>()});
}

}  // namespace rankops::detail::on_gpu
