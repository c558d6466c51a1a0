// Plain loops in the place of AVX-512's 16 lanes of float, for the product kernels.
#pragma once

#include <concepts>

#include "rankops/cpu/detail/kernels/scalar.hpp"

namespace rankops::detail::inline RANKOPS_ISA {

template <std::floating_point T>
struct Simd {
  using Real = T;
  using Vector = typename CompilerVector<T, 64>::Type;
  static constexpr Index width = 64 / sizeof(T);
  static constexpr int registers = 32;

  static Vector splat(T value) { return value - Vector{}; }
  static Vector divide(Vector a, Vector b) { return a / b; }
  static Vector exp(Vector value) { return each<One::exp>(value); }
  static Vector multiply_add(Vector a, Vector b, Vector c) {
    return each<One::multiply_add>(a, b, c);
  }
  static Vector if_positive(Vector value, Vector then, Vector otherwise) {
    return each<One::if_positive>(value, then, otherwise);
  }
  static Vector larger(Vector a, Vector b) { return each<One::larger>(a, b); }
  static Vector not_negative(Vector value) { return each<One::not_negative>(value); }
  static Vector size(Vector value) { return each<One::size>(value); }
  static Vector size_up_to(Vector value, Vector limit) {
    return each<One::size_up_to>(value, limit);
  }

  [[gnu::noinline]] static Vector pick(const float (&table)[32], Vector index)
    requires std::same_as<T, float>
  {
    for (int lane = 0; lane < width; ++lane)
      index[lane] = table[__builtin_bit_cast(std::uint32_t, T{index[lane]}) % 32];
    return index;
  }

  static T total(Vector value) {
    T sum = 0;
    for (int lane = 0; lane < width; ++lane) sum += value[lane];
    return sum;
  }

  template <class S>
  static Vector load(const S* from) {
    return load_first(from, width);
  }

  template <class S>
  static void store(S* to, Vector value) {
    store_first(to, value, width);
  }

  template <class S>
  [[gnu::noinline]] static Vector load_first(const S* from, Index lanes) {
    Vector value{};
    for (Index lane = 0; lane < lanes; ++lane) value[lane] = One::load(from + lane);
    return value;
  }

  template <class S>
  [[gnu::noinline]] static void store_first(S* to, Vector value, Index lanes) {
    for (Index lane = 0; lane < lanes; ++lane) One::store(to + lane, value[lane]);
  }

 private:
  using One = Scalar<T>;

  template <auto Function, class... Vectors>
  [[gnu::noinline]] static Vector each(Vectors... vectors) {
    Vector result{};
    for (int lane = 0; lane < width; ++lane) result[lane] = Function(vectors[lane]...);
    return result;
  }
};

}  // namespace rankops::detail
