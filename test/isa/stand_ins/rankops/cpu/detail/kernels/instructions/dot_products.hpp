// Plain loops in the place of AVX512-BF16 and AVX512-VNNI, with their exact results.
#pragma once

#include "rankops/cpu/detail/kernels/lanes.hpp"

#define RANKOPS_DETAIL_BF16_DOTS

namespace rankops::detail::inline RANKOPS_ISA {

using Int32s = CompilerVector<std::int32_t, 64>::Type;

struct Bf16Lanes : Simd<float> {
  static constexpr bool are_faster() { return true; }

  /// VDPBF16PS is two fused multiply-adds, of which the odd terms come first.
  [[gnu::noinline]] static Vector dot(Vector sums, Vector a, Vector b) {
    using Words = CompilerVector<std::uint32_t, 64>::Type;
    for (int lane = 0; lane < width; ++lane) {
      for (int shift = 16; shift >= 0; shift -= 16) {
        const auto term = [&](Vector words) {
          return flushed(widen_bf16<float>(Words(words)[lane] >> shift));
        };
        sums[lane] = flushed(__builtin_fmaf(term(a), term(b), flushed(sums[lane])));
      }
    }
    return sums;
  }

  static Vector load_terms(const Bf16Bits* from, Index terms) {
    Vector words{};
    __builtin_memcpy(&words, from, to_size(terms) * sizeof *from);
    return words;
  }

  static Vector rounded_in_turn(Vector first, Vector second) {
    Bf16Bits terms[2 * width];
    store(terms, first);
    store(terms + width, second);
    return __builtin_bit_cast(Vector, terms);
  }

  [[gnu::noinline]] static Vector rounded_in_pairs(Vector first, Vector second) {
    Vector halves[2];
    for (int at = 0; at < 2 * width; ++at)
      halves[at / width][at % width] = (at % 2 == 0 ? first : second)[at / 2];
    return rounded_in_turn(halves[0], halves[1]);
  }

  template <class S>
  static void store(S* to, Vector value) {
    store_first(to, value, width);
  }

  template <class S>
  [[gnu::noinline]] static void store_first(S* to, Vector value, Index lanes) {
    for (int lane = 0; HalfBits<S> && lane < width; ++lane) value[lane] = flushed(value[lane]);
    Simd::store_first(to, value, lanes);
  }

 private:
  static float flushed(float value) {
    return __builtin_fabsf(value) < 0x1p-126F ? value * 0 : value;
  }
};

struct ByteLanes {
  using Left = std::int32_t;
  using Factor = std::uint32_t;
  static constexpr int zero_point = 128;
  static constexpr int spare_registers = 1;

  static Int32s store_codes(std::byte* to, const Int32s (&codes)[4]) {
    for (int at = 0; at < 64; ++at) to[at] = static_cast<std::byte>(codes[at / 16][at % 16]);
    return (codes[0] + codes[1] + codes[2] + codes[3]) * zero_point;
  }

  static Factor splat(Left word) { return static_cast<Factor>(word); }

  /// VPDPBUSD adds four products of an unsigned and a signed byte, and wraps around.
  [[gnu::noinline]] static Int32s dot(Int32s sums, Factor a, Int32s b) {
    for (int lane = 0; lane < 16; ++lane) {
      for (int shift = 0; shift < 32; shift += 8) {
        sums[lane] =
            Scalar<std::int32_t>::add(sums[lane], static_cast<std::uint8_t>(b[lane] >> shift) *
                                                      static_cast<std::int8_t>(a >> shift));
      }
    }
    return sums;
  }
};

}  // namespace rankops::detail
