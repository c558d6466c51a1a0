// The lanes of activations and of the softmax, whose rules are long chains of operations.
#pragma once

#include "rankops/cpu/detail/kernels/lanes.hpp"
#include "rankops/ops/activation.hpp"

namespace rankops::detail::inline RANKOPS_ISA {

/// `Count` vectors of L, which go through each operation together. The processor looks too few
/// instructions ahead to overlap their chains if they come one after another.
template <class L, int Count>
struct Abreast {
  using Real = typename L::Real;
  static constexpr Index width = Count * L::width;

  struct Vector {
    typename L::Vector parts[Count];

    [[gnu::always_inline]] Vector operator-() const {
      return each([](auto a) { return -a; }, *this);
    }
    [[gnu::always_inline]] Vector operator+(const Vector& other) const {
      return each([](auto a, auto b) { return a + b; }, *this, other);
    }
    [[gnu::always_inline]] Vector operator-(const Vector& other) const {
      return each([](auto a, auto b) { return a - b; }, *this, other);
    }
    [[gnu::always_inline]] Vector operator*(const Vector& other) const {
      return each([](auto a, auto b) { return a * b; }, *this, other);
    }
  };

  template <class Operation, class... Vectors>
  [[gnu::always_inline]] static Vector each(const Operation& operation, const Vectors&... vectors) {
    Vector result;
    RANKOPS_UNROLL
    for (int at = 0; at < Count; ++at) result.parts[at] = operation(vectors.parts[at]...);
    return result;
  }

  template <class S>
  [[gnu::always_inline]] static Vector load(const S* from) {
    Vector result;
    RANKOPS_UNROLL
    for (int at = 0; at < Count; ++at) result.parts[at] = L::load(from + at * L::width);
    return result;
  }

  template <class S>
  [[gnu::always_inline]] static void store(S* to, const Vector& value) {
    RANKOPS_UNROLL
    for (int at = 0; at < Count; ++at) L::store(to + at * L::width, value.parts[at]);
  }

  [[gnu::always_inline]] static Vector splat(Real value) {
    return each([value] { return L::splat(value); });
  }

#define RANKOPS_DETAIL_ON_EACH(name)                                                            \
  [[gnu::always_inline]] static Vector name(const auto&... vectors) {                           \
    return each([](auto... parts) __attribute__((always_inline)) { return L::name(parts...); }, \
                vectors...);                                                                    \
  }
  RANKOPS_DETAIL_ON_EACH(multiply_add)
  RANKOPS_DETAIL_ON_EACH(divide)
  RANKOPS_DETAIL_ON_EACH(if_positive)
  RANKOPS_DETAIL_ON_EACH(larger)
  RANKOPS_DETAIL_ON_EACH(not_negative)
  RANKOPS_DETAIL_ON_EACH(size)
  RANKOPS_DETAIL_ON_EACH(size_up_to)
#undef RANKOPS_DETAIL_ON_EACH

  [[gnu::always_inline]] static Vector pick(const auto& table, const Vector& index)
    requires PicksFromTables<L>
  {
    return each([&](auto part) __attribute__((always_inline)) { return L::pick(table, part); },
                index);
  }

  /// For no x much above 0. In float it is 2ⁿ times a polynomial of the rest, within 2·10⁻⁷ near 0,
  /// and exactly 0 below −88. That takes half the instructions of xsimd's.
  [[gnu::always_inline]] static Vector exp(const Vector& x) {
    if constexpr (std::same_as<Real, float> && L::width > 1) {
      using Ints = typename CompilerVector<std::int32_t, sizeof(typename L::Vector)>::Type;
      using Floats = typename CompilerVector<float, sizeof(Ints)>::Type;
      const Vector power = larger(splat(-127), x * splat(1.44269504F));
      const Vector rounded = power + splat(rounder);
      const auto whole = [](Words bits) {  // -ffast-math would cancel a subtraction of floats
        return __builtin_convertvector(Ints(bits - __builtin_bit_cast(std::uint32_t, rounder)),
                                       Floats);
      };
      return polynomial<Abreast>(power - on_bits(whole, rounded), 1.0, 0.693146978, 0.240222421,
                                 0.0555073375, 0.00967151265, 0.00132647272) *
             on_bits([](Words bits) { return bits << 23U; }, rounded);
    } else {
      return each([](auto part) { return L::exp(part); }, x);
    }
  }

 private:
  static constexpr float rounder = 0x1.8p23F + 127;  // a sum with it has n + 127 in its low bits

  using Words = typename CompilerVector<std::uint32_t, sizeof(typename L::Vector)>::Type;

  template <class Operation>
  [[gnu::always_inline]] static Vector on_bits(const Operation& operation, const Vector& floats) {
    return each(
        [&](auto part) __attribute__((always_inline)) {
          return __builtin_bit_cast(typename L::Vector, operation(__builtin_bit_cast(Words, part)));
        },
        floats);
  }
};

/// One of the widest vectors, with the same arithmetic as several abreast.
template <class T>
struct RuleLanes : Lanes<T> {
  using Vector = typename Lanes<T>::Vector;

  [[gnu::always_inline]] static Vector exp(Vector x) {
    return Abreast<Lanes<T>, 1>::exp({x}).parts[0];
  }
};

/// `in_vectors`, with several vectors abreast if the rule is a long one.
template <class Rule, class T, class Step>
[[gnu::always_inline]] inline void across_for_rule(Index columns, const Step& step) {
  Index done = 0;
  if constexpr (std::same_as<T, float> && Rule::kept == Kept::pre_activation) {
    using Wide = Abreast<Lanes<T>, activated_together>;
    for (; done + Wide::width <= columns; done += Wide::width) step(Wide{}, done);
  }
  in_vectors<RuleLanes<T>>(columns - done,
                           [&](auto lanes, Index at)
                               __attribute__((always_inline)) { step(lanes, done + at); });
}

}  // namespace rankops::detail
