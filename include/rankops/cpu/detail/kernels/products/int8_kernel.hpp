// The product kernel for 8-bit codes, and the quantisation of its rows of input.
#pragma once

#include "rankops/cpu/detail/kernels/instructions/dot_products.hpp"
#include "rankops/cpu/detail/kernels/products/float_kernel.hpp"

namespace rankops::detail {

inline constexpr int largest_code = 127;

inline namespace RANKOPS_ISA {

/// A word is four codes. The sums are integers, which the tile scales at its end.
struct Int8Kernel {
  using L = Lanes<float>;
  using Left = ByteLanes::Left;
  using Right = std::int32_t;
  using Sums = Int32s;
  static constexpr Index terms = 4;
  static constexpr int spare_registers = ByteLanes::spare_registers;

  [[gnu::always_inline]] static ByteLanes::Factor splat(const Left* word) {
    return ByteLanes::splat(*word);
  }

  [[gnu::always_inline]] static Sums load(const Right* words) {
    Sums loaded;
    __builtin_memcpy(&loaded, words, sizeof loaded);
    return loaded;
  }

  [[gnu::always_inline]] static Sums dot(Sums sums, ByteLanes::Factor a, Sums b) {
    return ByteLanes::dot(sums, a, b);
  }

  [[gnu::always_inline]] static L::Vector as_floats(Sums sums) {
    using Floats = CompilerVector<float, sizeof sums>::Type;
    return __builtin_bit_cast(L::Vector, __builtin_convertvector(sums, Floats));
  }
};

/// The largest |value| of a row, and NaN if it has one. Their bits are ordered so.
[[gnu::always_inline]] inline float largest_size(const float* row, Index terms) {
  using L = Lanes<float>;
  const auto larger = [](Int32s a, Int32s b) { return a > b ? a : b; };
  Int32s sizes{};
  in_vectors<L>(terms, [&](auto lanes, Index at) {
    sizes = larger(sizes, __builtin_bit_cast(Int32s, lanes.load(row + at)) & 0x7FFF'FFFF);
  });
  std::int32_t largest = 0;
  for (int lane = 0; lane < L::width; ++lane)
    largest = sizes[lane] > largest ? sizes[lane] : largest;
  return __builtin_bit_cast(float, largest);
}

/// Writes each row as whole vectors of words, `stride` words apart, and its scale. A row that is
/// not finite gets the scale NaN.
template <std::same_as<Int8Kernel> K>
void quantize_inputs(const AdjacentRows<const float> from, Index rows, Index terms,
                     typename K::Left* to, Index stride, float* scales) {
  using L = typename K::L;
  // All the largest values come first, so that the rows do not wait for each other's.
  for (Index row = 0; row < rows; ++row) scales[row] = largest_size(from[row], terms);
  for (Index row = 0; row < rows; ++row) {
    const float largest = scales[row];
    const bool finite = largest <= RealLimits<float>::largest;
    const float lift = largest < 0x1p-64F ? 0x1p64F : 1;  // or the next quotient could overflow
    const float factor = largest > 0 ? largest_code / (largest * lift) : 0;
    scales[row] = finite ? largest / largest_code : __builtin_nanf("");
    const float* const values = from[row];
    auto* const bytes = reinterpret_cast<std::byte*>(to + row * stride);
    const auto put = [=](Index at, typename L::Vector value) __attribute__((always_inline)) {
      // Adding this rounds to a whole number, and leaves that in the low bits.
      constexpr float shift = 0x1.8p23F;
      const auto shifted = L::multiply_add(value * lift, L::splat(factor), L::splat(shift));
      ByteLanes::store_codes(bytes + at * bytes_of<typename K::Left> / K::terms,
                             __builtin_bit_cast(Int32s, shifted) -
                                 (__builtin_bit_cast(std::int32_t, shift) - ByteLanes::zero_point));
    };
    const Index read = finite ? terms : 0;
    in_vectors<L>(read, [=](auto lanes, Index at) { put(at, lanes.load(values + at)); });
    for (Index at = round_up(read, L::width); at < round_up(terms, K::terms); at += L::width) {
      put(at, L::splat(0));
    }
  }
}

}  // namespace
}  // namespace rankops::detail
