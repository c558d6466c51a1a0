// The two forms in which kernels address their tensors. Each kernel is compiled for both.
#pragma once

#include <concepts>

#include "rankops/core/index.hpp"

namespace rankops::detail::on_gpu {

/// One element at a time, wherever it lies.
struct AnyLayout {
  static constexpr int lanes = 1;
  static constexpr bool is_plain = false;
};

/// Aligned packs of N elements, in evenly spaced rows whose number and size fit 32 bits; and packed
/// indices. An address is then one multiply-add.
template <int N>
struct Plain {
  static constexpr int lanes = N;
  static constexpr bool is_plain = true;
};

template <class F>
concept Form = std::same_as<F, AnyLayout> || std::same_as<F, Plain<F::lanes>>;

/// Calls body(form) with `Plain<N>` if all operands fit it, and else with `AnyLayout`.
template <int N, class Body, class... Operands>
void with_best_form(const Body& body, const Operands&... operands) {
  if ((operands.fits(Plain<N>()) && ...)) {
    body(Plain<N>());
  } else {
    body(AnyLayout());
  }
}

}  // namespace rankops::detail::on_gpu
