// The running sum of a bag's rows, or of a group's gradients, in registers.
#pragma once

#include "rankops/cpu/detail/kernels/row_reader.hpp"

namespace rankops::detail::inline RANKOPS_ISA {

/// The columns of the sum that one `RowReader` reads. The last vector ends where
/// the columns end, and so may overlap the one before it; only `Partial` rows are shorter than one.
///
/// The biases of quantised rows are the same in every column, so they are summed apart and added
/// last. That leaves one multiply-add for each vector of codes.
template <class L, int Vectors, bool Partial, class S, class To>
class RowSum {
  using Vector = typename L::Vector;
  using Reader = RowReader<L, Vectors, Partial, S>;

 public:
  [[gnu::always_inline]] RowSum(const Reader& reader, Index columns, Computed<To> zero)
      : reader_(reader), columns_(columns), biases_(L::splat(zero)) {
    RANKOPS_UNROLL
    for (Vector& sum : sums_) sum = biases_;
  }

  /// Gives the bits that the other `add` gives with a weight of 1.
  [[gnu::always_inline]] void add(const std::byte* row) {
    if constexpr (Reader::is_quantized) {
      const RowScale its = reader_.scale_of(row, true);
      biases_ += L::splat(its.bias);
      add_times(L::splat(its.scale), row);
    } else {
      RANKOPS_UNROLL
      for (int v = 0; v < Vectors; ++v) sums_[v] += reader_.load(row, offset(v));
    }
  }

  [[gnu::always_inline]] void add(const std::byte* row, Vector weight) {
    if constexpr (Reader::is_quantized) {
      const RowScale its = reader_.scale_of(row, row != zero_row);
      biases_ = L::multiply_add(weight, L::splat(its.bias), biases_);
      weight *= L::splat(its.scale);
    }
    add_times(weight, row);
  }

  /// After the last row.
  [[gnu::always_inline]] void finish() {
    if constexpr (Reader::is_quantized) {
      RANKOPS_UNROLL
      for (Vector& sum : sums_) sum += biases_;
    }
  }

  [[gnu::always_inline]] void divide(Index divisor) {
    RANKOPS_UNROLL
    for (Vector& sum : sums_) sum = L::divide(sum, L::splat(static_cast<Computed<To>>(divisor)));
  }

  [[gnu::always_inline]] void store(To* to, bool accumulate) {
    if (accumulate) {
      RANKOPS_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        sums_[v] += Partial ? L::load_first(to, columns_) : L::load(to + offset(v));
      }
    }
    if constexpr (Partial) {
      L::store_first(to, sums_[0], columns_);
    } else {
      RANKOPS_UNROLL
      for (int v = 0; v < Vectors; ++v) L::store(to + offset(v), sums_[v]);
    }
  }

 private:
  [[gnu::always_inline]] Index offset(int v) const {
    return v + 1 < Vectors || Partial ? v * L::width : columns_ - L::width;
  }

  [[gnu::always_inline]] void add_times(Vector factor, const std::byte* row) {
    RANKOPS_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      sums_[v] = L::multiply_add(factor, reader_.load(row, offset(v)), sums_[v]);
    }
  }

  Reader reader_;
  Index columns_;
  Vector biases_;
  Vector sums_[Vectors];
};

/// Cuts a row into pieces that one `RowSum` holds each, and calls
/// sum.operator()<L, Vectors, Partial>(first column, columns) for them in order.
template <class T, class Sum>
[[gnu::always_inline]] inline void for_row_sums(Index all_columns, bool adjacent, const Sum& sum) {
  using L = Lanes<T>;
  if (!adjacent || all_columns == 1) {
    for (Index first = 0; first < all_columns; ++first) {
      sum.template operator()<Scalar<T>, 1, false>(first, 1);
    }
    return;
  }
  if (all_columns < L::width) return sum.template operator()<L, 1, true>(0, all_columns);
  constexpr Index most = most_summed_vectors * L::width;
  for (Index first = 0; first < all_columns;) {
    const Index rest = all_columns - first;  // the last piece must not be narrower than a vector
    const Index columns = rest <= most ? rest : rest < most + L::width ? most / 2 : most;
    with_constant<most_summed_vectors>(ceil_div(columns, L::width), [&]<int Vectors>() {
      sum.template operator()<L, Vectors, false>(first, columns);
    });
    first += columns;
  }
}

}  // namespace rankops::detail
