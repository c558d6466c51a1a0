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
//   store_codes(to, codes)    writes a vector of A's codes as words
//   excess(codes)             how much more than the product `dot` adds for each code of A

/// For the kinds whose words of A are just the codes.
struct PlainCodes {
  using Left = std::int32_t;
  static constexpr int zero_point = 0;

  [[gnu::always_inline]] static Int32s excess(Int32s /*codes*/) { return Int32s{}; }

  [[gnu::always_inline]] static void store_codes(std::byte* to, Int32s codes) {
    using Bytes = CompilerVector<std::int8_t, sizeof codes / 4>::Type;
    const auto bytes = __builtin_convertvector(codes, Bytes);
    __builtin_memcpy(to, &bytes, sizeof bytes);
  }
};

#if defined(RANKOPS_DETAIL_SIMD) && defined(__AVX512VNNI__)

struct ByteLanes : PlainCodes {
  using Factor = __m512i;
  static constexpr int zero_point = 128;  // VPDPBUSD takes one factor as unsigned
  static constexpr int spare_registers = 1;

  [[gnu::always_inline]] static Int32s excess(Int32s codes) { return codes * zero_point; }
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

  [[gnu::always_inline]] static Int32s excess(Int32s codes) { return codes & (codes >> 31); }

  [[gnu::always_inline]] static void store_codes(std::byte* to, Int32s codes) {
    const __m256i halves =
        _mm256_packs_epi32(__m256i(codes >> 31), _mm256_abs_epi32(__m256i(codes)));
    const __m256i words = _mm256_permute4x64_epi64(_mm256_packs_epi16(halves, halves), 0b1000);
    __builtin_memcpy(to, &words, 2 * sizeof(Left));
  }

  [[gnu::always_inline]] static Factor splat(const Left& word) {
    return {_mm256_set1_epi32(word.signs), _mm256_set1_epi32(word.sizes)};
  }

  [[gnu::always_inline]] static Int32s dot(Int32s sums, Factor a, Int32s b) {
    const __m256i pairs = _mm256_maddubs_epi16(a.sizes, __m256i(b) ^ a.signs);
    sums += Int32s(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
    asm("" : "+x"(sums));  // or the compiler regroups these additions, and runs out of registers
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
