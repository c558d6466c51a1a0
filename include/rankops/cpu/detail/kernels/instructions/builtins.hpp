// The special instructions that need no header. With rankops::dispatch users' files include this
// one, and are spared the megabytes of <immintrin.h>.
#pragma once

#include <cstddef>

#include "rankops/core/index.hpp"
#include "rankops/core/isa.hpp"

namespace rankops::detail::inline RANKOPS_ISA {

template <class T, std::size_t Bytes>
struct CompilerVector {
  using Type [[gnu::vector_size(Bytes)]] = T;
};

#if defined(__AVX512F__) || defined(__aarch64__)
inline constexpr int vector_registers = 32;
#else
inline constexpr int vector_registers = 16;
#endif

/// The most bytes that a copy moves in one instruction.
#if defined(__AVX__)
inline constexpr Index widest_move = 32;
#else
inline constexpr Index widest_move = 16;
#endif

#if defined(__FMA__) || defined(__AVX512F__) || defined(__aarch64__)
inline constexpr bool has_fused_multiply_add = true;
#else
inline constexpr bool has_fused_multiply_add = false;
#endif

/// Whether this is AVX-512 code on one of Intel's processors.
inline bool is_intel_avx512() {
#if defined(__AVX512F__)
  return __builtin_cpu_is("intel") != 0;
#else
  return false;
#endif
}

/// Copies `Bytes`. `Streaming` writes them past the cache, which saves reading the target's line
/// first; it needs an aligned target, and `finish_streaming` after the last piece.
template <Index Bytes, bool Streaming>
[[gnu::always_inline]] inline void move_piece(std::byte* to, const std::byte* from) {
  using Piece [[gnu::vector_size(Bytes)]] = char;
  Piece piece;
  __builtin_memcpy(&piece, from, Bytes);
#if defined(__SSE2__)
  if constexpr (Streaming) {
#if defined(__AVX__)
    asm("vmovntdq %1, %0" : "=m"(*reinterpret_cast<Piece*>(to)) : "x"(piece));
#else
    asm("movntdq %1, %0" : "=m"(*reinterpret_cast<Piece*>(to)) : "x"(piece));
#endif
    return;
  }
#endif
  __builtin_memcpy(to, &piece, Bytes);
}

[[gnu::always_inline]] inline void finish_streaming() {
#if defined(__SSE2__)
  asm volatile("sfence" ::: "memory");
#endif
}

/// Hides how a loop changes an offset. Compilers would otherwise step each pointer that it is added
/// to, with an instruction for each.
[[gnu::always_inline]] inline void keep_as_offset(Index& offset) { asm("" : "+r"(offset)); }

/// For a choice that is too hard to predict, such as whether a shard holds an id. Compilers would
/// branch around the work of a pointer that is not chosen, so the `asm` claims to need both.
template <class T>
[[gnu::always_inline]] inline T* select_without_branch(bool condition, T* chosen, T* otherwise) {
  asm("" : "+r"(chosen), "+r"(otherwise));
  return __builtin_expect_with_probability(condition, true, 0.5) ? chosen : otherwise;
}

}  // namespace rankops::detail
