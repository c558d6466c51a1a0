// One lane: the arithmetic of kernels for row ends, strided elements and types without SIMD.
#pragma once

#include <concepts>

#include "rankops/cpu/detail/kernels/memory.hpp"
#include "rankops/ops/rounding.hpp"
#include "rankops/ops/step_rule.hpp"

namespace rankops::detail::inline RANKOPS_ISA {

template <class T>
struct Scalar : OneLane<T> {
  static constexpr int registers = vector_registers;

  static T total(T value) { return value; }
  static T larger(T a, T b) { return a > b ? a : b; }

  /// Rounds as the vector lanes do, at every level of optimisation, so bits do not depend on
  /// layout.
  static T multiply_add(T a, T b, T c) {
    if constexpr (has_fused_multiply_add) {
      if constexpr (std::same_as<T, float>) return __builtin_fmaf(a, b, c);
      if constexpr (std::same_as<T, double>) return __builtin_fma(a, b, c);
    }
    return OneLane<T>::multiply_add(a, b, c);
  }

  static T add(T a, T b) {
    if constexpr (std::signed_integral<T>) {
      using Wrapping = std::make_unsigned_t<T>;
      return static_cast<T>(static_cast<Wrapping>(a) + static_cast<Wrapping>(b));
    } else {
      return static_cast<T>(a + b);
    }
  }

  static T load(const T* from) { return *from; }
  static void store(T* to, T value) { *to = value; }

  // The memory holds the user's own 16-bit type, so it is touched as bytes.
  template <HalfBits S>
  static T load(const S* from) {
    std::uint16_t bits = 0;
    __builtin_memcpy(&bits, from, sizeof bits);
    return std::same_as<S, Fp16Bits> ? widen_fp16<float>(std::uint32_t{bits})
                                     : widen_bf16<float>(std::uint32_t{bits});
  }

  template <HalfBits S>
  static void store(S* to, T value) {
    const auto bits =
        static_cast<std::uint16_t>(std::same_as<S, Fp16Bits> ? narrow_fp16<std::uint32_t>(value)
                                                             : narrow_bf16<std::uint32_t>(value));
    __builtin_memcpy(to, &bits, sizeof bits);
  }

  /// A neighbour of `value` in S, chosen by the row's key and the column.
  template <HalfBits S>
  static T rounded_at_random(T value, std::uint32_t row_key, Index column) {
    return round_stochastically<format_of<S>>(value, row_key, static_cast<std::uint32_t>(column));
  }

  template <class S>
  static T load_first(const S* from, Index /*lanes*/) {
    return load(from);
  }

  template <class S>
  static void store_first(S* to, T value, Index /*lanes*/) {
    store(to, value);
  }
};

}  // namespace rankops::detail
