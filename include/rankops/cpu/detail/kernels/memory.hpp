// How kernels see memory: raw rows, with no checks and no dependence on the instruction set.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "rankops/core/element.hpp"
#include "rankops/cpu/detail/kernels/instructions/builtins.hpp"
#include "rankops/cpu/detail/tuning.hpp"

// Register tiles only stay in registers when their loops are unrolled, which -O2 does not do. Under
// a sanitizer they are in memory anyway, and GCC would spend many minutes on the unrolled checks.
// nvcc, which meets this file through checkpoints, does not know the pragma.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__) || defined(__CUDACC__)
#define RANKOPS_UNROLL
#define RANKOPS_UNROLL_BY_2
#define RANKOPS_UNROLL_BY_4
#else
#define RANKOPS_UNROLL _Pragma("GCC unroll 24")
#define RANKOPS_UNROLL_BY_2 _Pragma("GCC unroll 2")
#define RANKOPS_UNROLL_BY_4 _Pragma("GCC unroll 4")
#endif

namespace rankops::detail {

struct Fp16Bits {
  std::uint16_t bits;
};

struct Bf16Bits {
  std::uint16_t bits;
};

template <class S>
concept HalfBits = std::is_same_v<S, Fp16Bits> || std::is_same_v<S, Bf16Bits>;

template <HalfBits S>
inline constexpr HalfFormat format_of =
    std::is_same_v<S, Fp16Bits> ? HalfFormat::fp16 : HalfFormat::bf16;

/// T as kernels know it, so that all 16-bit types of one format share their code.
template <class T>
using Stored =
    std::conditional_t<half_format<T> == HalfFormat::fp16, Fp16Bits,
                       std::conditional_t<half_format<T> == HalfFormat::bf16, Bf16Bits, T>>;

/// The type in which kernels compute with a stored type.
template <class S>
using Computed = std::conditional_t<HalfBits<S>, float, S>;

/// Rows of adjacent elements, optionally picked by an index.
template <class T>
struct AdjacentRows {
  T* data = nullptr;
  Index stride = 0;
  const Index* index = nullptr;

  RANKOPS_PER_ISA T* operator[](Index row) const {
    return data + (index != nullptr ? index[row] : row) * stride;
  }

  /// Whether rows of this length follow each other without gaps.
  [[gnu::always_inline]] bool is_one_run(Index columns) const {
    return index == nullptr && stride == columns;
  }

  /// Where `Count` rows from `first` on start.
  template <int Count>
  [[gnu::always_inline]] void locate(Index first, T* (&rows)[Count]) const {
    if (index != nullptr) {
      RANKOPS_UNROLL
      for (int row = 0; row < Count; ++row) rows[row] = data + index[first + row] * stride;
    } else {
      rows[0] = data + first * stride;
      RANKOPS_UNROLL
      for (int row = 1; row < Count; ++row) rows[row] = rows[row - 1] + stride;
    }
  }

  /// The part that starts at this row and column.
  RANKOPS_PER_ISA AdjacentRows from(Index row, Index column) const {
    if (index != nullptr) return {data + column, stride, index + row};
    return {data + row * stride + column, stride};
  }
};

/// Rows whose elements need not be adjacent.
template <class T>
struct Matrix {
  T* data = nullptr;
  Index row_stride = 0;
  Index column_stride = 1;

  RANKOPS_PER_ISA T* at(Index row, Index column = 0) const {
    return data + row * row_stride + column * column_stride;
  }

  RANKOPS_PER_ISA Matrix from(Index row, Index column) const {
    return {at(row, column), row_stride, column_stride};
  }
};

inline namespace RANKOPS_ISA {

template <class T>
auto byte_rows(T* data, Index stride) {
  using Byte = std::conditional_t<std::is_const_v<T>, const std::byte, std::byte>;
  return AdjacentRows<Byte>{reinterpret_cast<Byte*>(data), stride * bytes_of<T>};
}

/// Prefetches the start of a row; the hardware follows a long one by itself. It goes to the second
/// cache, which can wait for more lines at once than the first.
[[gnu::always_inline]] inline void prefetch(const void* row, Index bytes) {
  const char* first = static_cast<const char*>(row);
  const Index asked = lesser(bytes, most_unrolled_lines * cache_line);
  for (Index at = 0; at < asked; at += cache_line) __builtin_prefetch(first + at, 0, 2);
  __builtin_prefetch(first + asked - 1, 0, 2);
}

/// Prefetches the line that lies `bytes` after `from`, which may be past the end of its array.
template <int Nearness = 3>
[[gnu::always_inline]] inline void prefetch_past(const void* from, Index bytes) {
  const std::uintptr_t address = reinterpret_cast<std::uintptr_t>(from) + to_size(bytes);
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, Nearness);
}

/// As `prefetch`, for a row of at least `Lines` cache lines, at any address.
template <int Lines>
[[gnu::always_inline]] inline void prefetch_lines(const void* row, Index bytes, bool straddles) {
  constexpr int nearness = Lines > most_near_lines ? 2 : 3;
  RANKOPS_UNROLL
  for (int line = 0; line < Lines; ++line) prefetch_past<nearness>(row, line * cache_line);
  if (straddles) prefetch_past<nearness>(row, bytes - 1);
}

/// Whether some row may touch a cache line more than its length needs.
inline bool may_straddle(const void* first_row, Index stride_bytes) {
  return (reinterpret_cast<std::uintptr_t>(first_row) | to_size(stride_bytes)) % cache_line != 0;
}

/// Calls step(i) for each i < count, in blocks of a fixed length, which -O2 vectorises.
template <Index Block = 64, class Step>
[[gnu::always_inline]] inline void in_blocks(Index count, const Step& step) {
  Index at = 0;
  for (; at + Block <= count; at += Block) {
    for (Index lane = 0; lane < Block; ++lane) step(at + lane);
  }
  for (; at < count; ++at) step(at);
}

/// Calls body.operator()<count>(), for a `count` in [1, Most] that is only known at run time.
template <int Most, class Body>
[[gnu::always_inline]] inline void with_constant(Index count, const Body& body) {
  if constexpr (Most > 1) {
    if (count < Most) return with_constant<Most - 1>(count, body);
  }
  body.template operator()<Most>();
}

}  // namespace
}  // namespace rankops::detail
