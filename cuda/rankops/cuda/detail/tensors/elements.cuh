// Element types as kernels see them, and arithmetic on short runs of them.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstring>
#include <type_traits>

#include "rankops/core/element.hpp"
#include "rankops/core/index.hpp"

namespace rankops {

template <>
inline constexpr HalfFormat half_format<__half> = HalfFormat::fp16;

template <>
inline constexpr HalfFormat half_format<__nv_bfloat16> = HalfFormat::bf16;

namespace detail::on_gpu {

/// The widest load or store that a thread can make.
inline constexpr std::size_t vector_bytes = 16;

template <std::size_t Bytes>
using Unsigned = std::conditional_t<
    Bytes == 1, std::uint8_t,
    std::conditional_t<Bytes == 2, std::uint16_t,
                       std::conditional_t<Bytes == 4, std::uint32_t, std::uint64_t>>>;

template <class T>
constexpr auto stored_type() {
  if constexpr (half_format<T> == HalfFormat::fp16) {
    return std::type_identity<__half>();
  } else if constexpr (half_format<T> == HalfFormat::bf16) {
    return std::type_identity<__nv_bfloat16>();
  } else if constexpr (std::integral<T> && sizeof(T) <= sizeof(std::uint64_t)) {
    return std::type_identity<Unsigned<sizeof(T)>>();
  } else {
    return std::type_identity<T>();
  }
}

template <class From, class To>
using ConstAs = std::conditional_t<std::is_const_v<From>, const To, To>;

/// The type with T's bits on which kernels compute. Integers are unsigned, so that they wrap.
template <class T>
using Stored = ConstAs<T, typename decltype(stored_type<std::remove_const_t<T>>())::type>;

template <class T>
Stored<T>* stored(T* data) {
  return reinterpret_cast<Stored<T>*>(data);
}

/// An element that is copied and never computed on. All types of one size and alignment share its
/// kernels.
template <std::size_t Bytes, std::size_t Alignment = Bytes>
struct alignas(Alignment) Word {
  using Part = Unsigned<(Alignment < 4 ? Alignment : 4)>;
  Part parts[Bytes / sizeof(Part)];
};

template <class T>
__device__ SumType<T> widen(T value) {
  if constexpr (std::same_as<T, __half>) {
    return __half2float(value);
  } else if constexpr (std::same_as<T, __nv_bfloat16>) {
    return __bfloat162float(value);
  } else {
    return value;
  }
}

template <class T>
__device__ T narrow(SumType<T> sum) {
  if constexpr (std::same_as<T, __half>) {
    return __float2half_rn(sum);
  } else if constexpr (std::same_as<T, __nv_bfloat16>) {
    return __float2bfloat16_rn(sum);
  } else {
    return sum;
  }
}

/// N neighbours that are loaded and stored together.
template <class T, int N>
struct alignas(sizeof(T) * N < vector_bytes ? sizeof(T) * N : vector_bytes) Pack {
  static_assert(sizeof(T) <= sizeof(double), "a GPU has no arithmetic wider than 64 bits");

  using Sums = Pack<SumType<T>, N>;

  T lanes[std::size_t{N}];

  __device__ T& operator[](int lane) { return lanes[lane]; }
  __device__ T operator[](int lane) const { return lanes[lane]; }

  __device__ void operator+=(const Pack& other) {
    for (int lane = 0; lane < N; ++lane) lanes[lane] = static_cast<T>(lanes[lane] + other[lane]);
  }

  __device__ void add_scaled(T scale, const Pack& other) {
    for (int lane = 0; lane < N; ++lane) lanes[lane] += scale * other[lane];
  }
};

/// How many T fill a vector.
template <class T>
inline constexpr int vector_lanes = static_cast<int>(vector_bytes / sizeof(T));

/// By value, so that a pack in memory is fetched in one load.
template <class T, int N>
__device__ Pack<SumType<T>, N> widen(Pack<T, N> pack) {
  Pack<SumType<T>, N> sums;
  for (int lane = 0; lane < N; ++lane) sums[lane] = widen(pack[lane]);
  return sums;
}

template <class To, class From>
__device__ To with_bits_of(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

/// The bits of a pack that is on its way from memory. The compiler would at once take a pack of
/// 16-bit floats apart, and so wait for each load before it starts the next.
template <class T, int N>
struct Loaded {
  Word<sizeof(Pack<T, N>), alignof(Pack<T, N>)> bits;
};

template <class T, int N>
__device__ Loaded<T, N> start_load(const Pack<T, N>& pack) {
  return {reinterpret_cast<const decltype(Loaded<T, N>::bits)&>(pack)};
}

template <RealElement T>
__device__ Loaded<T, 1> start_load(const T& element) {
  return start_load(reinterpret_cast<const Pack<T, 1>&>(element));
}

template <class T, int N>
__device__ Pack<SumType<T>, N> widen(const Loaded<T, N>& loaded) {
  return widen(with_bits_of<Pack<T, N>>(loaded));
}

/// Stores `sums`, plus the old value if `adds`, rounded once.
template <class T, int N>
__device__ void deliver(Pack<T, N>& target, Pack<SumType<T>, N> sums, bool adds) {
  if (adds) sums += widen(target);
  Pack<T, N> rounded;
  for (int lane = 0; lane < N; ++lane) rounded[lane] = narrow<T>(sums[lane]);
  target = rounded;
}

template <SummableElement T>
__device__ void deliver(T& target, SumType<T> sum, bool adds) {
  target = narrow<T>(adds ? sum + widen(target) : sum);
}

}  // namespace detail::on_gpu
}  // namespace rankops
