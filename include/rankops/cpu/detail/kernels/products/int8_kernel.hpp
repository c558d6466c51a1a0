// The product kernel for 8-bit codes, and the quantisation of its rows of input.
#pragma once

#include <utility>

#include "rankops/cpu/detail/kernels/instructions/dot_products.hpp"
#include "rankops/cpu/detail/kernels/products/float_kernel.hpp"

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

/// Combines the halves of a vector until one lane is left.
template <class Ints, class Combine>
[[gnu::always_inline]] inline std::int32_t fold_lanes(Ints lanes, const Combine& combine) {
  if constexpr (sizeof lanes == sizeof(std::int32_t)) {
    return lanes[0];
  } else {
    return [&]<int... Lane>(std::integer_sequence<int, Lane...>) __attribute__((always_inline)) {
      return fold_lanes(
          combine(__builtin_shufflevector(lanes, lanes, Lane...),
                  __builtin_shufflevector(lanes, lanes, Lane + int{sizeof...(Lane)}...)),
          combine);
    }(std::make_integer_sequence<int, sizeof lanes / 8>());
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

/// The largest |value| of a row, and NaN if it has one. Their bits are ordered so.
[[gnu::always_inline]] inline float largest_size(const float* row, Index terms) {
  const auto larger = [](auto a, auto b) __attribute__((always_inline)) { return a > b ? a : b; };
  const auto size = [](auto values) __attribute__((always_inline)) {
    return __builtin_bit_cast(Int32s, values) & 0x7FFF'FFFF;
  };
  Int32s sizes{};
  in_fours(row, terms, [&](const FourVectors& values, Index) __attribute__((always_inline)) {
    sizes = larger(sizes, larger(larger(size(values[0]), size(values[1])),
                                 larger(size(values[2]), size(values[3]))));
  });
  return __builtin_bit_cast(float, fold_lanes(sizes, larger));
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

[[gnu::always_inline]] inline std::int32_t total_of(Int32s lanes) {
  return fold_lanes(lanes, [](auto a, auto b) { return a + b; });
}

/// The sum of a row's codes times a column of at most `most_exact_terms`, which fills whole
/// vectors.
[[gnu::always_inline]] inline std::int32_t dot_codes(const RowCoder& coder, const float* row,
                                                     const std::int32_t* column, Index terms) {
  Int32s sums{};
  in_vectors<Lanes<float>>(terms, [&](auto lanes, Index at) __attribute__((always_inline)) {
    sums += coder(lanes.load(row + at)) * Int8Kernel::load(column + at);
  });
  return total_of(sums);
}

/// Writes each row as words, in whole fours of vectors, and its scale. For each block of
/// `most_exact_terms`, `starts` gets the value from which each row's sums must start.
template <std::same_as<Int8Kernel> K>
void quantize_inputs(const AdjacentRows<const float> from, Index rows, Index terms,
                     const AdjacentRows<typename K::Left> to, float* scales, std::int32_t* starts) {
  // A group's largest values come first, so that its rows do not wait for each other's.
  const Index group = greater(first_cache_room<float> / 2 / greater(terms, 1), 1);
  for (Index row = 0, measured = 0; row < rows; ++row) {
    const Index group_end = row == measured ? lesser(row + group, rows) : measured;
    for (; measured < group_end; ++measured) scales[measured] = largest_size(from[measured], terms);
    const RowCoder coder(scales[row]);
    scales[row] = coder.scale();
    for (Index first = 0, block = 0; block == 0 || first < terms;
         first += most_exact_terms, ++block) {
      const Index count = lesser(most_exact_terms, terms - first);
      const float* const values = from[row] + first;
      auto* const bytes = reinterpret_cast<std::byte*>(to[row] + first / K::terms);
      Int32s excess{};
      const auto put = [&](const FourVectors& four, Index at) __attribute__((always_inline)) {
        const Int32s codes[] = {coder(four[0]), coder(four[1]), coder(four[2]), coder(four[3])};
        excess += K::store_codes(bytes + to_size(at) * sizeof(typename K::Left) / K::terms, codes);
      };
      if (coder.is_finite()) {
        in_fours(values, count, put);
      } else {
        __builtin_memset(bytes, 0, to_size(ceil_div(count, K::terms)) * sizeof(typename K::Left));
      }
      starts[block * rows + row] = -total_of(excess);
    }
  }
}

}  // namespace
}  // namespace rankops::detail
