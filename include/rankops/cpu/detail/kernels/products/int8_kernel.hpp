// The product kernel for 8-bit codes, and the quantisation of its rows of input.
#pragma once

#include "rankops/cpu/detail/kernels/instructions/dot_products.hpp"
#include "rankops/cpu/detail/kernels/products/float_kernel.hpp"
#include "rankops/cpu/detail/kernels/products/squares.hpp"

namespace rankops::detail {

inline constexpr int largest_code = 127;

inline namespace RANKOPS_ISA {

/// A word is four codes. The sums are integers, which the tile scales at its end.
struct Int8Kernel : ByteLanes {
  using L = Lanes<float>;
  using Right = std::int32_t;
  using Sums = Int32s;
  static constexpr Index terms = 4;

  [[gnu::always_inline]] static Factor splat(const Left* word) { return ByteLanes::splat(*word); }

  [[gnu::always_inline]] static Sums load(const Right* words) {
    Sums loaded;
    __builtin_memcpy(&loaded, words, sizeof loaded);
    return loaded;
  }

  [[gnu::always_inline]] static L::Vector as_floats(Sums sums) {
    using Floats = CompilerVector<float, sizeof sums>::Type;
    return __builtin_bit_cast(L::Vector, __builtin_convertvector(sums, Floats));
  }
};

/// So many products of two codes fit 32 bits, with their excess.
inline constexpr Index most_exact_terms = Index{1} << 16U;

inline constexpr auto larger_lanes = [](auto a, auto b) { return a > b ? a : b; };
inline constexpr auto added_lanes = [](auto a, auto b) { return a + b; };

/// to[row] = the bits of the lanes of of_row(row), combined, for so many rows. Several rows share
/// the shuffles, which would take most of a short row's time.
template <class To, class Combine, class OfRow>
[[gnu::always_inline]] inline void fold_rows(To* to, Index rows, const Combine& combine,
                                             const OfRow& of_row) {
  constexpr int side = Squares<float>::side;
  const auto as_integers = [&]<class Floats>(Floats a, Floats b) __attribute__((always_inline)) {
    using Ints = typename CompilerVector<std::int32_t, sizeof a>::Type;
    return Floats(combine(Ints(a), Ints(b)));
  };
  for (Index first = 0; first < rows; first += side) {
    Int32s lanes[side] = {};
    RANKOPS_UNROLL
    for (int at = 0; at < side; ++at) {
      if (first + at < rows) lanes[at] = of_row(first + at);
    }
    const auto folded = Squares<float>::folded(lanes, as_integers);
    if (first + side <= rows) {
      __builtin_memcpy(to + first, &folded, sizeof folded);
    } else {
      for (Index at = 0; first + at < rows; ++at)
        to[first + at] = __builtin_bit_cast(To, float{folded[at]});
    }
  }
}

using FourVectors = Lanes<float>::Vector[4];

/// Calls step(four vectors, their first column) across a row. Zeros fill the last ones.
template <class Step>
[[gnu::always_inline]] inline void in_fours(const float* row, Index terms, const Step& step) {
  using L = Lanes<float>;
  FourVectors values;
  Index at = 0;
  for (; at + 4 * L::width <= terms; at += 4 * L::width) {
    RANKOPS_UNROLL
    for (int v = 0; v < 4; ++v) values[v] = L::load(row + at + v * L::width);
    step(values, at);
  }
  if (at == terms) return;
  RANKOPS_UNROLL
  for (int v = 0; v < 4; ++v) {
    const Index left = terms - at - v * L::width;
    values[v] = left >= L::width ? L::load(row + terms - left)
                : left > 0       ? L::load_first(row + terms - left, left)
                                 : L::splat(0);
  }
  step(values, at);
}

/// The largest |value| of each row, and NaN if it has one. Their bits are ordered so.
[[gnu::always_inline]] inline void measure_rows(const AdjacentRows<const float>& from, Index rows,
                                                Index terms, float* largest) {
  const auto size = [](auto values) __attribute__((always_inline)) {
    return __builtin_bit_cast(Int32s, values) & 0x7FFF'FFFF;
  };
  fold_rows(largest, rows, larger_lanes, [&](Index row) __attribute__((always_inline)) {
    Int32s sizes{};
    in_fours(from[row], terms, [&](const FourVectors& four, Index) __attribute__((always_inline)) {
      sizes = larger_lanes(sizes, larger_lanes(larger_lanes(size(four[0]), size(four[1])),
                                               larger_lanes(size(four[2]), size(four[3]))));
    });
    return sizes;
  });
}

/// Turns one row of input into codes.
class RowCoder {
  using L = Lanes<float>;

 public:
  [[gnu::always_inline]] explicit RowCoder(float largest)
      : largest_(largest),
        lift_(largest < 0x1p-64F ? 0x1p64F : 1),  // or the next quotient could overflow
        factor_(largest > 0 ? largest_code / (largest * lift_) : 0) {}

  /// If not, the row has no codes, and its scale is NaN.
  bool is_finite() const { return largest_ <= RealLimits<float>::largest; }
  float scale() const { return is_finite() ? largest_ / largest_code : __builtin_nanf(""); }

  [[gnu::always_inline]] Int32s operator()(L::Vector values) const {
    constexpr float shift = 0x1.8p23F;  // adding it leaves the nearest whole number in the low bits
    const auto shifted = L::multiply_add(values * lift_, L::splat(factor_), L::splat(shift));
    return __builtin_bit_cast(Int32s, shifted) - __builtin_bit_cast(std::int32_t, shift);
  }

 private:
  float largest_;
  float lift_;
  float factor_;
};

/// Gives each row its scale, and the sum of its codes times a column of at most
/// `most_exact_terms`, which fills whole vectors.
template <std::same_as<Int8Kernel> K>
void dot_codes(const AdjacentRows<const float> from, Index rows, const std::int32_t* column,
               Index terms, float* scales, std::int32_t* sums) {
  measure_rows(from, rows, terms, scales);
  fold_rows(sums, rows, added_lanes, [&](Index row) __attribute__((always_inline)) {
    const RowCoder coder(scales[row]);
    scales[row] = coder.scale();
    Int32s products{};
    if (!coder.is_finite()) return products;
    in_vectors<typename K::L>(terms, [&](auto lanes, Index at) __attribute__((always_inline)) {
      products += coder(lanes.load(from[row] + at)) * K::load(column + at);
    });
    return products;
  });
}

/// Writes each row as words, in whole fours of vectors, and its scale. For each block of
/// `most_exact_terms`, `starts` gets the value from which each row's sums must start.
template <std::same_as<Int8Kernel> K>
void quantize_inputs(const AdjacentRows<const float> from, Index rows, Index terms,
                     const AdjacentRows<typename K::Left> to, float* scales, std::int32_t* starts) {
  // A group's largest values come first, so that its rows do not wait for each other's.
  const Index group =
      round_up(greater(first_cache_room<float> / 2 / greater(terms, 1), 1), Squares<float>::side);
  for (Index begin = 0; begin < rows; begin += group) {
    const Index count = lesser(group, rows - begin);
    measure_rows(from.from(begin, 0), count, terms, scales + begin);
    for (Index first = 0; first == 0 || first < terms; first += most_exact_terms) {
      const Index length = lesser(most_exact_terms, terms - first);
      const auto write_row = [&](Index in_group) __attribute__((always_inline)) {
        const Index row = begin + in_group;
        const RowCoder coder(scales[row]);
        if (first + length == terms) scales[row] = coder.scale();
        auto* const bytes =
            reinterpret_cast<std::byte*>(to.data + row * to.stride + first / K::terms);
        Int32s excess{};
        const auto put = [&](const FourVectors& four, Index at) __attribute__((always_inline)) {
          const Int32s codes[] = {coder(four[0]), coder(four[1]), coder(four[2]), coder(four[3])};
          excess +=
              K::store_codes(bytes + to_size(at) * sizeof(typename K::Left) / K::terms, codes);
        };
        if (coder.is_finite()) {
          in_fours(from[row] + first, length, put);
        } else {
          __builtin_memset(bytes, 0,
                           to_size(ceil_div(length, K::terms)) * sizeof(typename K::Left));
        }
        return -excess;
      };
      fold_rows(starts + first / most_exact_terms * rows + begin, count, added_lanes, write_row);
    }
  }
}

}  // namespace
}  // namespace rankops::detail
