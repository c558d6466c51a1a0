// The scan that guards every update: how large the elements of a gradient get.
#pragma once

#include <limits>

#include "rankops/cpu/detail/kernels/lanes.hpp"

namespace rankops::detail {

/// The largest absolute value in `count` rows, which is NaN if any is, and 0 without elements.
template <class S>
struct LargestMagnitude {
  Matrix<const S> rows{};
  Index count = 0;
  Index columns = 0;
  Computed<S>* largest = nullptr;
};

inline namespace RANKOPS_ISA {

/// Without their signs, floating-point numbers are ordered as the integers of their bits are, and
/// NaN comes last. Integers need no test for NaN, which -ffast-math would drop.
template <class S>
class RunningMagnitude {
  using Real = std::conditional_t<(sizeof(S) > sizeof(double)), double, S>;
  using Bits = std::conditional_t<sizeof(S) == 2, std::int16_t,
                                  std::conditional_t<sizeof(S) == 4, std::int32_t, std::int64_t>>;
  using Vector [[gnu::vector_size(greater(16, bytes_of<typename Lanes<float>::Vector>))]] = Bits;
  static constexpr Bits unsigned_part = std::numeric_limits<Bits>::max();
  static constexpr Index width = sizeof(Vector) / sizeof(Bits);

 public:
  [[gnu::always_inline]] void take(const S* from, Index count, Index stride) {
    if (stride == 1 && count >= width && std::same_as<Real, S>) {
      RANKOPS_UNROLL_BY_4
      for (Index at = 0; at + width < count; at += width) take_vector(from + at);
      return take_vector(from + count - width);
    }
    for (Index at = 0; at < count; ++at) {
      S element;
      __builtin_memcpy(&element, from + at * stride, sizeof element);
      take_bits(__builtin_bit_cast(Bits, static_cast<Real>(element)));
    }
  }

  [[gnu::always_inline]] Computed<S> largest() {
    for (Index lane = 0; lane < width; ++lane) take_bits(lanes_[lane]);
    const auto element = static_cast<S>(__builtin_bit_cast(Real, single_));
    return Scalar<Computed<S>>::load(&element);
  }

 private:
  [[gnu::always_inline]] void take_vector(const S* from) {
    Vector bits;
    __builtin_memcpy(&bits, from, sizeof bits);
    bits &= unsigned_part;
    lanes_ = bits > lanes_ ? bits : lanes_;
  }
  [[gnu::always_inline]] void take_bits(Bits bits) {
    single_ = static_cast<Bits>(greater(single_, bits & unsigned_part));
  }

  Vector lanes_{};
  Bits single_ = 0;
};

template <class S>
void execute(const LargestMagnitude<S>& job) {
  const Matrix<const S> rows = job.rows;
  RunningMagnitude<S> running;
  if (rows.row_stride == job.columns * rows.column_stride) {
    running.take(rows.data, job.count * job.columns, rows.column_stride);
  } else if (rows.column_stride == job.count * rows.row_stride) {
    running.take(rows.data, job.count * job.columns, rows.row_stride);
  } else {
    for (Index row = 0; row < job.count; ++row) {
      running.take(rows.at(row), job.columns, rows.column_stride);
    }
  }
  *job.largest = running.largest();
}

}  // namespace
}  // namespace rankops::detail
