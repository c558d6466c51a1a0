// The usual slips in making a view, and the constructors that refuse each by name.
#pragma once

#include <concepts>
#include <type_traits>

#include "rankops/core/sources.hpp"

namespace rankops::detail {

/// GCC and nvcc print these names in their first line of error.
namespace slip {

struct expression_must_be_stored_in_an_array {};
struct host_memory_in_a_cuda_call {};
struct device_memory_in_a_cpu_call {};
struct ids_must_be_integers_of_32_or_64_bits {};
struct wrong_element_type {};
struct output_must_not_be_const {};
struct temporary_container_would_dangle {};
struct braced_values_must_be_stored_in_a_container {};
struct pointer_needs_a_shape {};

}  // namespace slip

// In place of an element type: what an IndexView takes, and what add_to does.
struct AnyIndex {};
struct AnyWritable {};

/// What an argument of type X holds, and where. A pointer does not say where.
template <class X, class Plain = std::decay_t<X>>
struct Held {};

template <class E, class S>
struct HeldIn {
  using Element = E;
  using Space = S;
};

template <class X, class E>
struct Held<X, E*> : HeldIn<E, void> {};

template <class X, class E, class S>
struct Held<X, View<E, S>> : HeldIn<E, S> {};

template <class X, class E, class S>
struct Held<X, Grad<E, S>> : HeldIn<E, S> {};

template <class X, class S>
struct Held<X, IndexView<S>> : HeldIn<const AnyIndex, S> {};

template <class X, class Plain>
  requires std::is_class_v<Plain> && Container<X>
struct Held<X, Plain> : HeldIn<ElementOf<X>, Host> {};

/// An xtensor expression that computes its elements, or reaches them without strides.
template <class X>
concept UnstridedExpression = HasShape<X> && requires(X& x) { x.dimension(); } && !StridedArray<X>;

/// What has a way of its own to the view, which a refusal must not hide.
template <class X, class T, class Space>
concept FindsItsOwnWay =
    std::is_convertible_v<X, T*> || requires(X& x) { x.operator View<T, Space>(); } ||
    requires(X& x) { x.operator Grad<T, Space>(); } ||
    requires(X& x) { x.operator IndexView<Space>(); };

template <class Element, class Space, class T, class WantedSpace>
constexpr auto mismatch() {
  using Value = std::remove_const_t<Element>;
  constexpr bool any_type = std::same_as<T, AnyWritable>;
  if constexpr (!any_type && std::same_as<Space, Host> && std::same_as<WantedSpace, Device>) {
    return slip::host_memory_in_a_cuda_call{};
  } else if constexpr (!any_type && std::same_as<Space, Device> &&
                       std::same_as<WantedSpace, Host>) {
    return slip::device_memory_in_a_cpu_call{};
  } else if constexpr (std::same_as<T, AnyIndex>) {
    if constexpr (!IndexElement<Value> && !std::same_as<Value, AnyIndex>) {
      return slip::ids_must_be_integers_of_32_or_64_bits{};
    }
  } else if constexpr (!any_type && !std::same_as<Value, std::remove_const_t<T>>) {
    return slip::wrong_element_type{};
  } else if constexpr (std::is_const_v<Element> && !std::is_const_v<T>) {
    return slip::output_must_not_be_const{};
  }
}

/// Why an X makes no view of T in Space; void if it does, or if the reason is none of the usual.
template <class X, class T, class Space>
constexpr auto find_slip() {
  if constexpr (FindsItsOwnWay<X, T, Space>) {
    return;
  } else if constexpr (UnstridedExpression<X>) {
    return slip::expression_must_be_stored_in_an_array{};
  } else if constexpr (requires { typename Held<X>::Element; }) {
    using Found =
        decltype(mismatch<typename Held<X>::Element, typename Held<X>::Space, T, Space>());
    if constexpr (std::is_void_v<Found> && OwningTemporary<X>) {
      return slip::temporary_container_would_dangle{};
    } else {
      return Found();
    }
  }
}

template <class X, class T, class Space, class Slip>
concept SlipsBy = std::same_as<decltype(find_slip<X, T, Space>()), Slip>;

struct ExplicitOrNot {
  struct Explicit {
    template <class X>
    explicit Explicit(X, X);
  };
  struct Implicit {
    Implicit(int, int);
  };
  static void take(Explicit);
  static void take(Implicit);
};

/// Whether f({data, shape}) overlooks explicit constructors, as in GCC 12 and Clang. Elsewhere one
/// that refuses a slip would make f(View<float>) and f(View<double>) ambiguous.
template <class Probe = ExplicitOrNot>
concept BracesSkipExplicit = requires { Probe::take({0, 0}); };

}  // namespace rankops::detail

// Both forms leave std::is_constructible and requires-expressions false. Only Clang can also print
// a sentence: GCC's `unavailable` would make them true. Clang drops it from inherited constructors,
// so these are macros and not a base class.
#if defined(__clang__) && !defined(__NVCC__)
#define RANKOPS_DETAIL_REFUSED(sentence, ...) __attribute__((unavailable(sentence))) __VA_ARGS__
#else
#define RANKOPS_DETAIL_REFUSED(sentence, ...) __VA_ARGS__ = delete
#endif

#define RANKOPS_DETAIL_REFUSE(name, sentence, when, T, Space, head)                           \
  template <class X>                                                                          \
    requires(when && detail::SlipsBy<X, T, Space, detail::slip::name>)                        \
  RANKOPS_DETAIL_REFUSED(sentence, head(X&&, const Shape& = {}, const detail::AxisList& = {}, \
                                        detail::slip::name = {}))

/// Takes (when, T, Space, head). If `when` holds, it refuses `head(source[, shape[, strides]])` for
/// each slip on the way to a view of T in Space.
#define RANKOPS_DETAIL_REFUSE_SLIPS(...)                                                       \
  RANKOPS_DETAIL_REFUSE(                                                                       \
      expression_must_be_stored_in_an_array,                                                   \
      "an xtensor expression must be stored in an array first; for xt::flatten or "            \
      "xt::reshape_view, use View(array).reshaped(shape)",                                     \
      __VA_ARGS__);                                                                            \
  RANKOPS_DETAIL_REFUSE(                                                                       \
      host_memory_in_a_cuda_call,                                                              \
      "this is host memory in a CUDA call; use DeviceView<T>(device pointer, shape)",          \
      __VA_ARGS__);                                                                            \
  RANKOPS_DETAIL_REFUSE(device_memory_in_a_cpu_call,                                           \
                        "this is device memory in a CPU call; copy it to the host first",      \
                        __VA_ARGS__);                                                          \
  RANKOPS_DETAIL_REFUSE(ids_must_be_integers_of_32_or_64_bits,                                 \
                        "ids must be integers of 32 or 64 bits, and so must offsets and keys", \
                        __VA_ARGS__);                                                          \
  RANKOPS_DETAIL_REFUSE(wrong_element_type,                                                    \
                        "wrong element type; a call is in float unless it names another, as "  \
                        "batch_fc_forward<double> does",                                       \
                        __VA_ARGS__);                                                          \
  RANKOPS_DETAIL_REFUSE(output_must_not_be_const, "an output must not be const", __VA_ARGS__); \
  RANKOPS_DETAIL_REFUSE(                                                                       \
      temporary_container_would_dangle,                                                        \
      "a view of a temporary container would dangle; keep the container in a variable",        \
      __VA_ARGS__)

/// For the views themselves, where a refusal must be no conversion.
#define RANKOPS_DETAIL_REFUSE_EXPLICIT_SLIPS(Name, T, Space) \
  RANKOPS_DETAIL_REFUSE_SLIPS(detail::BracesSkipExplicit<>, T, Space, explicit Name)
