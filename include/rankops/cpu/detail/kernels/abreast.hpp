// Several vectors as one, for a rule that is a long chain of operations.
#pragma once

#include "rankops/cpu/detail/kernels/lanes.hpp"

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

  [[gnu::always_inline]] static Vector load(const Real* from) {
    Vector result;
    RANKOPS_UNROLL
    for (int at = 0; at < Count; ++at) result.parts[at] = L::load(from + at * L::width);
    return result;
  }

  [[gnu::always_inline]] static void store(Real* to, const Vector& value) {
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
  RANKOPS_DETAIL_ON_EACH(exp)
  RANKOPS_DETAIL_ON_EACH(if_positive)
  RANKOPS_DETAIL_ON_EACH(not_negative)
  RANKOPS_DETAIL_ON_EACH(size)
  RANKOPS_DETAIL_ON_EACH(size_up_to)
#undef RANKOPS_DETAIL_ON_EACH
};

}  // namespace rankops::detail
