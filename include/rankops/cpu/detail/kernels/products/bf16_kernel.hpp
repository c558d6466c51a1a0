// The product kernel for BF16 instructions, and the choice between it and that for floats.
#pragma once

#include "rankops/cpu/detail/kernels/instructions/dot_products.hpp"
#include "rankops/cpu/detail/kernels/products/float_kernel.hpp"

namespace rankops::detail::inline RANKOPS_ISA {

#if defined(RANKOPS_DETAIL_BF16_DOTS)

/// A word is two bf16, with the earlier term in its low half. It is moved as a float.
struct Bf16Kernel {
  using L = Bf16Lanes;
  using Left = float;
  using Right = float;
  using Sums = L::Vector;
  static constexpr Index terms = 2;
  static constexpr int spare_registers = 1;

  [[gnu::always_inline]] static Sums splat(const float* word) {
    std::uint32_t bits = 0;
    __builtin_memcpy(&bits, word, sizeof bits);  // the memory may hold the user's own type
    return __builtin_bit_cast(Sums, Words{} + bits);
  }
  [[gnu::always_inline]] static Sums load(const float* words) { return L::load(words); }
  [[gnu::always_inline]] static Sums dot(Sums sums, Sums a, Sums b) { return L::dot(sums, a, b); }

  [[gnu::always_inline]] static Sums ones() {
    return __builtin_bit_cast(Sums, Words{} + 0x3F80'3F80U);
  }

  /// A bf16 that is loaded as a float lies in the high half of its word.
  template <class AnyLanes>
  [[gnu::always_inline]] static Sums across(AnyLanes lanes, const Bf16Bits* const* rows,
                                            Index count, Index column) {
    Words words = __builtin_bit_cast(Words, lanes.load(rows[0] + column)) >> 16U;
    if (count > 1) words |= __builtin_bit_cast(Words, lanes.load(rows[1] + column));
    return __builtin_bit_cast(Sums, words);
  }

  [[gnu::always_inline]] static Sums along(const Bf16Bits* from) {
    Words words;
    __builtin_memcpy(&words, from, sizeof words);
    return __builtin_bit_cast(Sums, words);
  }

  [[gnu::always_inline]] static Sums along(const Bf16Bits* from, Index count) {
    return L::load_terms(from, count);
  }

  // Floats are rounded on their way into words.

  template <class AnyLanes>
  [[gnu::always_inline]] static Sums across(AnyLanes lanes, const float* const* rows, Index count,
                                            Index column) {
    return L::rounded_in_pairs(lanes.load(rows[0] + column),
                               count > 1 ? lanes.load(rows[1] + column) : L::splat(0));
  }

  [[gnu::always_inline]] static Sums along(const float* from) {
    return L::rounded_in_turn(L::load(from), L::load(from + L::width));
  }

  [[gnu::always_inline]] static Sums along(const float* from, Index count) {
    const Index more = count - L::width;
    return L::rounded_in_turn(more >= 0 ? L::load(from) : L::load_first(from, count),
                              more > 0 ? L::load_first(from + L::width, more) : L::splat(0));
  }

 private:
  using Words = CompilerVector<std::uint32_t, sizeof(Sums)>::Type;
};

#endif

/// Calls use(kernel) with the kernel that multiplies S by W on this processor. `Otherwise` is the
/// one for where there are no BF16 instructions, or they do not pay.
template <class S, class W, class Otherwise = FloatKernel<Computed<S>>, class Use>
[[gnu::always_inline]] inline void with_kernel(const Use& use) {
#if defined(RANKOPS_DETAIL_BF16_DOTS)
  if constexpr (std::same_as<S, Bf16Bits> && std::same_as<W, Bf16Bits>) {
    if (Bf16Lanes::are_faster()) return use(Bf16Kernel());
  }
#endif
  use(Otherwise());
}

template <class S>
void execute(const Finish<S>& job) {
  with_kernel<S, S>([&]<class K>(K) {
    const Finisher<typename K::L, S> finish(job.destination.ending, false);
    finish(job);
  });
}

}  // namespace rankops::detail
