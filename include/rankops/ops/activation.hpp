// What batch_fc and rank_attention apply to their results, on every back end.
#pragma once

#include <cstdint>

#include "rankops/core/index.hpp"

namespace rankops {

enum class Activation : std::uint8_t {
  none,
  relu  ///< negative results become 0, and a NaN stays one
};

namespace detail::inline RANKOPS_ISA {

/// `Reals` is a number or one of the compiler's vectors.
template <class Reals>
[[gnu::always_inline]] RANKOPS_HOST_DEVICE inline Reals relu(Reals value) {
  return value < Reals{} ? Reals{} : value;
}

/// `grad` where the forward pass's `output` is above 0, and zero elsewhere, whatever `grad` is.
template <class Reals>
[[gnu::always_inline]] RANKOPS_HOST_DEVICE inline Reals gated(Reals grad, Reals output) {
  return output > Reals{} ? grad : Reals{};
}

}  // namespace detail
}  // namespace rankops
