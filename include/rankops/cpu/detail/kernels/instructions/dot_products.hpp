// The instructions that multiply 32-bit words of several terms, and add each word's products to its
// lane. A word holds two bf16 or four bytes, and travels in the place of a float.
//
// The tests put plain loops in the place of this file and of simd.hpp, so that everything around
// these intrinsics runs on a processor that lacks them.
#pragma once

#include "rankops/cpu/detail/kernels/lanes.hpp"

#if defined(RANKOPS_DETAIL_SIMD) && defined(__AVX512BF16__) && defined(__AVX512VL__)
#define RANKOPS_DETAIL_BF16_DOTS
#endif

namespace rankops::detail::inline RANKOPS_ISA {

using Int32s = CompilerVector<std::int32_t, sizeof(Lanes<float>::Vector)>::Type;

#if defined(RANKOPS_DETAIL_BF16_DOTS)

/// These instructions take subnormal values for zeros, and flush such results.
struct Bf16Lanes : Simd<float> {
  using Simd::store;
  using Simd::store_first;

  /// On Intel's processors VDPBF16PS does half as many products as FMA. rankops::dispatch has made
  /// that choice before it calls these kernels.
  static bool are_faster() {
#if defined(RANKOPS_DETAIL_DISPATCHED_KERNELS)
    return true;
#else
    return !is_intel_avx512();
#endif
  }

  [[gnu::always_inline]] static Vector dot(Vector sums, Vector a, Vector b) {
    return _mm512_dpbf16_ps(sums, __builtin_bit_cast(__m512bh, a.data),
                            __builtin_bit_cast(__m512bh, b.data));
  }

  /// The first 0 < `terms` < 32 terms as words, and zeros.
  [[gnu::always_inline]] static Vector load_terms(const Bf16Bits* from, Index terms) {
    return _mm512_castsi512_ps(_mm512_maskz_loadu_epi16((1U << terms) - 1, from));
  }

  /// The lanes of `first` and then those of `second`, rounded, as words.
  [[gnu::always_inline]] static Vector rounded_in_turn(Vector first, Vector second) {
    return __builtin_bit_cast(__m512, _mm512_cvtne2ps_pbh(second, first));
  }

  /// Each word gets the same lane of both, rounded.
  [[gnu::always_inline]] static Vector rounded_in_pairs(Vector first, Vector second) {
    using Halves = CompilerVector<std::uint16_t, 64>::Type;
    const auto both = __builtin_bit_cast(Halves, rounded_in_turn(first, second).data);
    return __builtin_bit_cast(
        __m512,
        __builtin_shufflevector(both, both, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23,
                                8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31));
  }

  [[gnu::always_inline]] static void store(Bf16Bits* to, Vector value) {
    const __m256bh halves = _mm512_maskz_cvtneps_pbh(0xFFFF, value);
    __builtin_memcpy(to, &halves, sizeof halves);
  }

  [[gnu::always_inline]] static void store_first(Bf16Bits* to, Vector value, Index lanes) {
    const auto halves = __builtin_bit_cast(__m256i, _mm512_maskz_cvtneps_pbh(0xFFFF, value));
    _mm256_mask_storeu_epi16(to, static_cast<__mmask16>((1U << lanes) - 1), halves);
  }
};

#endif

// `ByteLanes` multiplies codes from −127 to 127. It has these members:
//
//   Left, Factor              a word of A in memory, and as `splat` gives it to `dot`
//   zero_point                what is added to each code of B
//   spare_registers           how many `dot` needs beside its sums and a row of B
//   store_codes(to, codes)    writes four vectors of A's codes as words. Its result's lanes add up
//                             to how much more than the products `dot` will add for them.

/// For the kinds whose words of A and of B are just the codes.
struct PlainCodes {
  using Left = std::int32_t;
  static constexpr int zero_point = 0;

  [[gnu::always_inline]] static Int32s store_codes(std::byte* to, const Int32s (&codes)[4]) {
    using Bytes = CompilerVector<std::int8_t, sizeof(Int32s) / 4>::Type;
    RANKOPS_UNROLL
    for (std::size_t at = 0; at < 4; ++at) {
      const auto bytes = __builtin_convertvector(codes[at], Bytes);
      __builtin_memcpy(to + at * sizeof bytes, &bytes, sizeof bytes);
    }
    return Int32s{};
  }
};

#if defined(RANKOPS_DETAIL_SIMD) && defined(__AVX512VNNI__)

/// VPDPBUSD takes one factor as unsigned.
struct ByteLanes {
  using Left = std::int32_t;
  using Factor = __m512i;
  static constexpr int zero_point = 128;
  static constexpr int spare_registers = 1;

  [[gnu::always_inline]] static Int32s store_codes(std::byte* to, const Int32s (&codes)[4]) {
    const auto mixed =
        Int32s(_mm512_packs_epi16(_mm512_packs_epi32(__m512i(codes[0]), __m512i(codes[1])),
                                  _mm512_packs_epi32(__m512i(codes[2]), __m512i(codes[3]))));
    const Int32s words =
        __builtin_shufflevector(mixed, mixed, 0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    __builtin_memcpy(to, &words, sizeof words);
    return dot(Int32s{}, __m512i(mixed), Int32s(_mm512_set1_epi8(-zero_point)));
  }

  [[gnu::always_inline]] static Factor splat(Left word) { return _mm512_set1_epi32(word); }

  [[gnu::always_inline]] static Int32s dot(Int32s sums, Factor a, Int32s b) {
    return Int32s(_mm512_dpbusd_epi32(__m512i(sums), __m512i(b), a));
  }
};

#elif defined(RANKOPS_DETAIL_SIMD) && defined(__AVX512BW__)

/// VPMADDUBSW takes one factor as unsigned, and saturates each sum of two products. That cannot
/// happen if A lends its signs to B, as both factors are then at most 127.
struct ByteLanes : PlainCodes {
  struct Factor {
    __m512i sizes;
    __mmask64 negative;
  };
  static constexpr int spare_registers = 4;

  [[gnu::always_inline]] static Factor splat(Left word) {
    const __m512i codes = _mm512_set1_epi32(word);
    return {_mm512_abs_epi8(codes), _mm512_movepi8_mask(codes)};
  }

  [[gnu::always_inline]] static Int32s dot(Int32s sums, Factor a, Int32s b) {
    const __m512i signed_b = _mm512_mask_sub_epi8(__m512i(b), a.negative, __m512i{}, __m512i(b));
    sums +=
        Int32s(_mm512_madd_epi16(_mm512_maddubs_epi16(a.sizes, signed_b), _mm512_set1_epi16(1)));
    asm("" : "+v"(sums));
    return sums;
  }
};

#elif defined(RANKOPS_DETAIL_SIMD) && defined(__AVX2__) && !defined(__AVX512F__)

/// As above, but A flips B's bits, which gives −b − 1. VPSIGNB would compete with the two
/// multiplications for their units, and took 1.18 times as long on a Zen 3.
struct ByteLanes {
  struct Left {
    std::int32_t signs;
    std::int32_t sizes;
  };
  struct Factor {
    __m256i signs;
    __m256i sizes;
  };
  static constexpr int zero_point = 0;
  static constexpr int spare_registers = 4;

  [[gnu::always_inline]] static Int32s store_codes(std::byte* to, const Int32s (&codes)[4]) {
    const __m256i bytes = _mm256_permutevar8x32_epi32(
        _mm256_packs_epi16(_mm256_packs_epi32(__m256i(codes[0]), __m256i(codes[1])),
                           _mm256_packs_epi32(__m256i(codes[2]), __m256i(codes[3]))),
        _mm256_setr_epi32(0, 4, 2, 6, 1, 5, 3, 7));  // the order that unpacking undoes
    const __m256i signs = _mm256_cmpgt_epi8(__m256i{}, bytes);
    const __m256i sizes = _mm256_abs_epi8(bytes);
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm256_unpacklo_epi32(signs, sizes));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to) + 1, _mm256_unpackhi_epi32(signs, sizes));
    return -Int32s(_mm256_sad_epu8(signs & sizes, __m256i{}));
  }

  [[gnu::always_inline]] static Factor splat(const Left& word) {
    // GCC would take an integer through a general register, at the cost of two shuffles.
    const auto* const both = reinterpret_cast<const float*>(&word);
    return {__m256i(_mm256_broadcast_ss(both)), __m256i(_mm256_broadcast_ss(both + 1))};
  }

  [[gnu::always_inline]] static Int32s dot(Int32s sums, Factor a, Int32s b) {
    return end_dot(sums, begin_dot(a, b));
  }

  // The two halves of `dot`. The empty statements keep them in the order in which a tile calls
  // them: the compiler would regroup the additions, and run out of registers.

  [[gnu::always_inline]] static Int32s begin_dot(Factor a, Int32s b) {
    auto pairs = Int32s(_mm256_maddubs_epi16(a.sizes, __m256i(b) ^ a.signs));
    asm volatile("" : "+x"(pairs));
    return pairs;
  }

  [[gnu::always_inline]] static Int32s end_dot(Int32s sums, Int32s pairs) {
    sums += Int32s(_mm256_madd_epi16(__m256i(pairs), _mm256_set1_epi16(1)));
    asm volatile("" : "+x"(sums));
    return sums;
  }
};

#else

/// Plain code, in which the sum of two products fits 16 bits.
struct ByteLanes : PlainCodes {
  using Int16s = CompilerVector<std::int16_t, sizeof(Int32s)>::Type;
  using Factor = Int16s;
  static constexpr int spare_registers = 7;

  [[gnu::always_inline]] static Factor splat(Left word) { return Int16s(Int32s{} + word); }

  [[gnu::always_inline]] static Int32s dot(Int32s sums, Factor a, Int32s b) {
    const auto pairs = Int32s((a << 8 >> 8) * (Int16s(b) << 8 >> 8) + (a >> 8) * (Int16s(b) >> 8));
    return sums + (pairs << 16 >> 16) + (pairs >> 16);
  }
};

#endif

}  // namespace rankops::detail
