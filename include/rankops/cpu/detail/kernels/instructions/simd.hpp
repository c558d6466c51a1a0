// A full vector: xsimd's arithmetic, and the partial and 16-bit loads and stores that it lacks.
#pragma once

#include <concepts>

// GCC 12 takes the deliberately undefined operands inside its own AVX-512 intrinsics for a fault.
#pragma GCC diagnostic push
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <xsimd/xsimd.hpp>
#pragma GCC diagnostic pop

#if XSIMD_VERSION_MAJOR * 100 + XSIMD_VERSION_MINOR < 801
#error "rankops needs xsimd 8.1 or later"
#endif

#include "rankops/cpu/detail/kernels/memory.hpp"
#include "rankops/ops/rounding.hpp"

namespace rankops::detail::inline RANKOPS_ISA {

template <std::floating_point T>
struct Simd {
  using Real = T;
  using Vector = xsimd::batch<T>;
  static constexpr Index width = Vector::size;
  static constexpr int registers = vector_registers;

  [[gnu::always_inline]] static Vector splat(T value) { return Vector(value); }
  [[gnu::always_inline]] static Vector add(Vector a, Vector b) { return a + b; }

  /// On NEON, xsimd only estimates the quotients and the roots of floats. These two are exact.
  [[gnu::always_inline]] static Vector divide(Vector a, Vector b) {
    return from_raw(__builtin_bit_cast(Raw, a.data) / __builtin_bit_cast(Raw, b.data));
  }

  [[gnu::always_inline]] static Vector root(Vector value) {
#if defined(__aarch64__)
    if constexpr (std::same_as<T, float>) return vsqrtq_f32(value.data);
#endif
    return xsimd::sqrt(value);
  }

  [[gnu::always_inline]] static Vector exp(Vector value) { return xsimd::exp(value); }

  [[gnu::always_inline]] static Vector multiply_add(Vector a, Vector b, Vector c) {
    return xsimd::fma(a, b, c);
  }

  [[gnu::always_inline]] static Vector if_zero(Vector value, Vector then, Vector otherwise) {
    return xsimd::select(value == splat(0), then, otherwise);
  }
  [[gnu::always_inline]] static Vector clamp(Vector value, Vector low, Vector high) {
    return xsimd::min(xsimd::max(value, low), high);
  }
  [[gnu::always_inline]] static Vector if_positive(Vector value, Vector then, Vector otherwise) {
    return xsimd::select(value > splat(0), then, otherwise);
  }

  /// `b` where one of them is NaN.
  [[gnu::always_inline]] static Vector larger(Vector a, Vector b) {
    // GCC would compare and blend.
#if defined(__AVX512F__)
    if constexpr (std::same_as<T, float>) return _mm512_maskz_max_ps(0xFFFF, a, b);
#elif defined(__AVX__)
    if constexpr (std::same_as<T, float>) return _mm256_max_ps(a, b);
#endif
    const auto left = __builtin_bit_cast(Raw, a.data);
    const auto right = __builtin_bit_cast(Raw, b.data);
    return from_raw(left > right ? left : right);
  }
  [[gnu::always_inline]] static Vector not_negative(Vector value) {
    return larger(splat(0), value);
  }
  [[gnu::always_inline]] static Vector size(Vector value) { return xsimd::abs(value); }

  /// Floats without a sign are ordered as their bits are, with NaN last. Comparing those leaves the
  /// units that multiply free.
  [[gnu::always_inline]] static Vector size_up_to(Vector value, Vector limit) {
    using Bits = std::conditional_t<sizeof(T) == 4, std::int32_t, std::int64_t>;
    using Ints = typename CompilerVector<Bits, sizeof(Vector)>::Type;
    const auto own = __builtin_bit_cast(Ints, size(value).data);
    const auto most = __builtin_bit_cast(Ints, limit.data);
    return from_raw(__builtin_bit_cast(Raw, own < most ? own : most));
  }

#if defined(__AVX512F__)
  /// Each lane takes the entry that the low bits of its index name.
  [[gnu::always_inline]] static Vector pick(const float (&table)[32], Vector index)
    requires std::same_as<T, float>
  {
    return _mm512_permutex2var_ps(load(table), _mm512_castps_si512(index), load(table + width));
  }
#endif

  [[gnu::always_inline]] static T total(Vector value) {
#if XSIMD_VERSION_MAJOR < 9
    return xsimd::hadd(value);
#else
    return xsimd::reduce_add(value);
#endif
  }

  [[gnu::always_inline]] static Vector load(const T* from) { return Vector::load_unaligned(from); }
  [[gnu::always_inline]] static void store(T* to, Vector value) { value.store_unaligned(to); }

  template <HalfBits S>
  [[gnu::always_inline]] static Vector load(const S* from) {
    Halves halves;
    __builtin_memcpy(&halves, from, sizeof halves);
    return widen<S>(halves);
  }

  template <HalfBits S>
  [[gnu::always_inline]] static void store(S* to, Vector value) {
    const Halves halves = narrow<S>(value);
    __builtin_memcpy(to, &halves, sizeof halves);
  }

  /// Neighbours of `value` in S, chosen by the row's key and the columns from `column` on.
  template <HalfBits S>
  [[gnu::always_inline]] static Vector rounded_at_random(Vector value, std::uint32_t row_key,
                                                         Index column) {
    static constexpr std::uint32_t lane_numbers[16] = {0, 1, 2,  3,  4,  5,  6,  7,
                                                       8, 9, 10, 11, 12, 13, 14, 15};
    Words lanes;
    __builtin_memcpy(&lanes, lane_numbers, sizeof lanes);
    return from_raw(round_stochastically<format_of<S>>(__builtin_bit_cast(Raw, value.data), row_key,
                                                       lanes + static_cast<std::uint32_t>(column)));
  }

  /// The first 0 < `lanes` < width elements, and zeros. Touches no memory after them.
  [[gnu::always_inline]] static Vector load_first(const T* from, Index lanes) {
#if defined(__AVX512F__)
    const unsigned mask = (1U << lanes) - 1;
    if constexpr (sizeof(T) == 4) {
      return _mm512_maskz_loadu_ps(static_cast<__mmask16>(mask), from);
    } else {
      return _mm512_maskz_loadu_pd(static_cast<__mmask8>(mask), from);
    }
#elif defined(__AVX__)
    static constexpr std::int32_t ones_then_zeros[16] = {-1, -1, -1, -1, -1, -1, -1, -1};
    __m256i mask;
    __builtin_memcpy(&mask, ones_then_zeros + 8 - lanes * bytes_of<T> / 4, sizeof mask);
    if constexpr (sizeof(T) == 4) {
      return _mm256_maskload_ps(from, mask);
    } else {
      return _mm256_maskload_pd(from, mask);
    }
#else
    return from_raw(load_lanes<Raw, T>(from, lanes));
#endif
  }

  template <HalfBits S>
  [[gnu::always_inline]] static Vector load_first(const S* from, Index lanes) {
    return widen<S>(load_lanes<Halves, std::uint16_t>(from, lanes));
  }

  /// Stores 0 < `lanes` < width elements. AVX2's masked store is slow on AMD, so it uses pieces.
  template <class S>
  [[gnu::always_inline]] static void store_first(S* to, Vector value, Index lanes) {
#if defined(__AVX512F__)
    const unsigned mask = (1U << lanes) - 1;
    if constexpr (std::same_as<S, float>) {
      return _mm512_mask_storeu_ps(to, static_cast<__mmask16>(mask), value);
    } else if constexpr (std::same_as<S, double>) {
      return _mm512_mask_storeu_pd(to, static_cast<__mmask8>(mask), value);
    }
#endif
    S all[width];
    store(all, value);
    Index done = 0;
    constexpr int most_halvings = __builtin_ctzll(width);
    RANKOPS_UNROLL
    for (int halvings = 1; halvings <= most_halvings; ++halvings) {
      const Index piece = width >> halvings;
      if ((lanes & piece) == 0) continue;
      __builtin_memcpy(to + done, all + done, to_size(piece) * sizeof(S));
      done += piece;
    }
  }

 private:
  using Register = typename Vector::register_type;
  using Raw = typename CompilerVector<T, sizeof(Vector)>::Type;
  using Words = typename CompilerVector<std::uint32_t, sizeof(Vector)>::Type;
  using Halves = typename CompilerVector<std::uint16_t, sizeof(Vector) / 2>::Type;

  [[gnu::always_inline]] static Vector from_raw(Raw raw) {
    return Vector(__builtin_bit_cast(Register, raw));
  }

  template <class Lanes, class Lane>
  [[gnu::always_inline]] static Lanes load_lanes(const void* from, Index lanes) {
    Lanes result{};
    RANKOPS_UNROLL
    for (int lane = 0; lane + 1 < width; ++lane) {
      if (lane >= lanes) break;
      Lane value;
      __builtin_memcpy(&value, static_cast<const Lane*>(from) + lane, sizeof value);
      result[lane] = value;
    }
    return result;
  }

  template <HalfBits S>
  [[gnu::always_inline]] static Vector widen(Halves halves) {
    constexpr bool fp16 = std::same_as<S, Fp16Bits>;
#if defined(__AVX512F__)
    const auto packed = __builtin_bit_cast(__m256i, halves);
    if constexpr (fp16) return _mm512_maskz_cvtph_ps(0xFFFF, packed);
    const auto words = __builtin_bit_cast(Words, _mm512_maskz_cvtepu16_epi32(0xFFFF, packed));
#elif defined(__AVX2__)
    const auto packed = __builtin_bit_cast(__m128i, halves);
#if defined(__F16C__)
    if constexpr (fp16) return _mm256_cvtph_ps(packed);
#endif
    if constexpr (!fp16) {
      // One shuffle, where widening and shifting would be two. Its pattern stays in memory, because
      // a product's tile has no register to spare.
      static constexpr Words places = {0x01008080, 0x03028080, 0x05048080, 0x07068080,
                                       0x09088080, 0x0B0A8080, 0x0D0C8080, 0x0F0E8080};
      __m256 widened = _mm256_castsi256_ps(_mm256_broadcastsi128_si256(packed));
      asm("vpshufb %1, %0, %0" : "+x"(widened) : "m"(places));
      return widened;
    }
    const auto words = __builtin_bit_cast(Words, _mm256_cvtepu16_epi32(packed));
#else
#if defined(__aarch64__)
    if constexpr (fp16) return vcvt_f32_f16(__builtin_bit_cast(float16x4_t, halves));
#endif
    const auto words = __builtin_convertvector(halves, Words);
#endif
    return from_raw(fp16 ? widen_fp16<Raw>(words) : widen_bf16<Raw>(words));
  }

  template <HalfBits S>
  [[gnu::always_inline]] static Halves narrow(Vector value) {
    constexpr bool fp16 = std::same_as<S, Fp16Bits>;
    if constexpr (fp16) {
#if defined(__AVX512F__)
      return __builtin_bit_cast(Halves, _mm512_maskz_cvtps_ph(0xFFFF, value.data, 0));
#elif defined(__F16C__)
      return __builtin_bit_cast(Halves, _mm256_cvtps_ph(value.data, 0));
#elif defined(__aarch64__)
      return __builtin_bit_cast(Halves, vcvt_f16_f32(value.data));
#endif
    }
#if defined(__AVX2__) && !defined(__AVX512F__)
    if constexpr (!fp16) {  // narrow_bf16, in half as many instructions
      const auto bits = __builtin_bit_cast(Words, value.data);
      const __m256 rounded =
          _mm256_blendv_ps(__m256(bits + 0x7FFFU + (bits >> 16U & 1U)), __m256(bits | 0x40'0000U),
                           _mm256_cmp_ps(value, value, _CMP_UNORD_Q));
      const __m256i high =
          _mm256_shuffle_epi8(__m256i(rounded), _mm256_set1_epi64x(0x0F0E0B0A07060302));
      return __builtin_bit_cast(Halves,
                                _mm256_castsi256_si128(_mm256_permute4x64_epi64(high, 0b1000)));
    }
#endif
    const auto raw = __builtin_bit_cast(Raw, value.data);
    const Words words = fp16 ? narrow_fp16<Words>(raw) : narrow_bf16<Words>(raw);
    return __builtin_convertvector(words, Halves);
  }
};

}  // namespace rankops::detail
