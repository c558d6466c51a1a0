// The codes of quantised rows in a full vector. codes.hpp has the same interface for one lane.
#pragma once

#if defined(__SSE2__)
#include <immintrin.h>
#endif

#include "rankops/cpu/detail/kernels/instructions/simd.hpp"
#include "rankops/ops/row_format.hpp"

namespace rankops::detail::inline RANKOPS_ISA {

template <class L, int Bits>
struct CodeLanes;

template <class T, int Bits>
struct CodeLanes<Simd<T>, Bits> {
  using Format = RowFormat<Bits>;
  using Vector = typename Simd<T>::Vector;
  static constexpr Index width = Simd<T>::width;
  static constexpr Index bytes = Format::byte_of(width);
  using Ints = typename CompilerVector<std::int32_t, 4 * width>::Type;

  [[gnu::always_inline]] static Vector load(const std::uint8_t* from, Index /*column*/) {
    return as_reals(spread<bytes>(from));
  }

  /// For a whole row of fewer columns than lanes. The other lanes come from its trailer.
  [[gnu::always_inline]] static Vector load_row(const std::uint8_t* from, Index columns) {
    if constexpr (bytes > Format::trailer_bytes) {
      if (columns < width / 2) return as_reals(spread<bytes / 2>(from));
    }
    return load(from, 0);
  }

  [[gnu::always_inline]] static void store(std::uint8_t* to, Ints codes, Index /*column*/) {
#if defined(__SSE2__) && !defined(__AVX512F__)
    // Without AVX-512's narrowing moves, compilers would take the lanes out one by one.
    __m128i halves[2] = {};
    __builtin_memcpy(halves, &codes, sizeof codes);
    __m128i packed = _mm_packs_epi32(halves[0], halves[1]);
    if constexpr (Bits == 4) {
      packed = _mm_madd_epi16(packed, _mm_set1_epi32(1 + (16 << 16)));
      packed = _mm_packs_epi32(packed, packed);
    }
    packed = _mm_packus_epi16(packed, packed);
#else
    using Bytes = typename CompilerVector<std::uint8_t, bytes>::Type;
    Bytes packed;
    if constexpr (Bits == 8) {
      packed = __builtin_convertvector(codes, Bytes);
    } else {
      using Pairs = typename CompilerVector<std::uint64_t, sizeof codes>::Type;
      const auto pairs = __builtin_bit_cast(Pairs, codes);
      packed = __builtin_convertvector(pairs | (pairs >> 28U), Bytes);
    }
#endif
    __builtin_memcpy(to, &packed, bytes);
  }

  [[gnu::always_inline]] static RowScale scale_at(const std::uint8_t* trailer, Index /*stride*/) {
    if constexpr (Bits == 8) {
      return {read<float>(trailer), read<float>(trailer + sizeof(float))};
    } else {
      const auto halves = read<std::uint32_t>(trailer);
#if defined(__F16C__)
      const auto both = _mm_cvtph_ps(_mm_cvtsi32_si128(static_cast<int>(halves)));
#elif defined(__aarch64__)
      const auto both = vcvt_f32_f16(vreinterpret_f16_u32(vdup_n_u32(halves)));
#else
      using Words = CompilerVector<std::uint32_t, 16>::Type;
      const auto both =
          widen_fp16<CompilerVector<float, 16>::Type>(Words{halves & 0xFFFFU, halves >> 16U});
#endif
      return {both[0], both[1]};
    }
  }

 private:
  /// Reads `Count` bytes, and fills the rest with zeros.
  template <class Value, Index Count = bytes_of<Value>>
  [[gnu::always_inline]] static Value read(const std::uint8_t* from) {
    Value value{};
    __builtin_memcpy(&value, from, Count);
    return value;
  }

  /// Converts the low `Bits` bits of each lane.
  [[gnu::always_inline]] static Vector as_reals(Ints codes) {
    if constexpr (Bits == 4) {
#if defined(__AVX512F__)
      if constexpr (width == 16) {  // one lookup both masks and converts
        const __m512 values = _mm512_setr_ps(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
        return _mm512_maskz_permutexvar_ps(0xFFFF, __builtin_bit_cast(__m512i, codes), values);
      }
#endif
      codes &= 15;
    }
    using Reals = typename CompilerVector<T, sizeof(Vector)>::Type;
    return __builtin_bit_cast(Vector, __builtin_convertvector(codes, Reals));
  }

  /// One code in each lane. Compilers widen bytes poorly unless they are told how.
  template <Index Count>
  [[gnu::always_inline]] static Ints spread(const std::uint8_t* from)
    requires(Bits == 8)
  {
#if defined(__SSE2__)
    const __m128i packed = Count == 16 ? read<__m128i, Count>(from)
                                       : _mm_cvtsi64_si128(read<Index, lesser(Count, 8)>(from));
#if defined(__AVX512F__)
    if constexpr (width == 16) {
      return __builtin_bit_cast(Ints, _mm512_maskz_cvtepu8_epi32(0xFFFF, packed));
    }
#endif
#if defined(__AVX2__)
    if constexpr (width == 8) return __builtin_bit_cast(Ints, _mm256_cvtepu8_epi32(packed));
#endif
    if constexpr (width == 4) {
      const __m128i zero = _mm_setzero_si128();
      return __builtin_bit_cast(Ints, _mm_unpacklo_epi16(_mm_unpacklo_epi8(packed, zero), zero));
    }
#else
    if constexpr (width == 4) {
      const uint8x8_t packed = vreinterpret_u8_u32(vdup_n_u32(read<std::uint32_t>(from)));
      return __builtin_bit_cast(Ints, vmovl_u16(vget_low_u16(vmovl_u8(packed))));
    }
#endif
    using Bytes = typename CompilerVector<std::uint8_t, width>::Type;
    return __builtin_convertvector((read<Bytes, Count>(from)), Ints);
  }

  /// Every lane takes the word that holds its code, and shifts that down to its low bits.
  template <Index Count>
  [[gnu::always_inline]] static Ints spread(const std::uint8_t* from)
    requires(Bits == 4)
  {
    static constexpr std::int32_t lane_numbers[16] = {0, 1, 2,  3,  4,  5,  6,  7,
                                                      8, 9, 10, 11, 12, 13, 14, 15};
    Ints lanes;
    __builtin_memcpy(&lanes, lane_numbers, sizeof lanes);
    Ints words = Ints{} + read<std::int32_t, lesser(Count, 4)>(from);
    if constexpr (Count > 4) words = lanes < 8 ? words : Ints{} + read<std::int32_t>(from + 4);
#if defined(__SSE2__) && !defined(__AVX2__)
    if constexpr (width == 4) {  // SSE shifts all lanes alike, but multiplies them apart
      const __m128i raised =
          _mm_mullo_epi16(__builtin_bit_cast(__m128i, words), _mm_setr_epi32(4096, 256, 16, 1));
      return __builtin_bit_cast(Ints, raised) >> 12;
    }
#endif
    return words >> (lanes % 8 * 4);
  }
};

}  // namespace rankops::detail
