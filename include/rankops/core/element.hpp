// Which element types an operator takes, and the type in which it adds them.
#pragma once

#include <concepts>
#include <type_traits>

#include "rankops/core/half.hpp"

namespace rankops {

/// For operators that only move data.
template <class T>
concept Element = std::is_trivially_copyable_v<T> && !std::is_const_v<T>;

/// fp16 or bf16, in any type that `half_format` knows.
template <class T>
concept HalfElement = Element<T> && half_format<T> != HalfFormat::none;

/// For operators that multiply.
template <class T>
concept RealElement = HalfElement<T> || (Element<T> && std::floating_point<T>);

/// For operators that only add. Integers wrap around.
template <class T>
concept SummableElement =
    RealElement<T> || (Element<T> && std::integral<T> && !std::same_as<T, bool>);

/// The type in which sums of T are kept until they are rounded, once.
template <class T>
using SumType = std::conditional_t<HalfElement<T>, float, T>;

namespace detail {

/// The element type of all other values, in a call on a table or on weights of T.
template <class U, class T>
concept SameOrSumOf = std::same_as<U, T> || std::same_as<U, SumType<T>>;

}  // namespace detail

}  // namespace rankops
