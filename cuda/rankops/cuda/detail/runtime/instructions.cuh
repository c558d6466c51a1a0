// What C++ cannot say: tensor-core instructions, early loads, and the block's shared memory.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <concepts>
#include <cstdint>

namespace rankops::detail::on_gpu {

/// The bits of one TF32 number, or of two 16-bit ones with the first in the low half.
using Register = std::uint32_t;

/// Whether some architecture that this file is compiled for has no `mma`.
#if defined(__CUDA_ARCH_LIST__)
inline constexpr bool may_lack_tensor_cores = [](auto... architectures) {
  return ((architectures < 800) || ...);
}(__CUDA_ARCH_LIST__);
#else
inline constexpr bool may_lack_tensor_cores = true;
#endif

/// The `Grid::shared_bytes` of this block, aligned to 16.
template <class T>
__device__ T* shared_memory() {
  extern __shared__ uint4 rankops_shared_memory[];
  return reinterpret_cast<T*>(rankops_shared_memory);
}

/// Starts to fetch a line of global memory into the L2 cache, without holding a register for it.
__device__ inline void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" : : "l"(__cvta_generic_to_global(address)));
}

/// Starts to copy 4, 8 or 16 aligned bytes from global to shared memory, without a register.
template <class Unit>
__device__ void start_copy([[maybe_unused]] Unit* to, [[maybe_unused]] const Unit* from) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2;"
               :
               : "r"(static_cast<unsigned>(__cvta_generic_to_shared(to))),
                 "l"(__cvta_generic_to_global(from)), "n"(sizeof(Unit))
               : "memory");
#endif
}

/// Waits for this thread's copies, except those that it started in the last `Pending` rounds. Each
/// call ends a round.
template <int Pending>
__device__ void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group; cp.async.wait_group %0;" : : "n"(Pending) : "memory");
#endif
}

/// To the nearest, and a NaN stays one.
__device__ inline Register round_to_tf32(Register bits) {
#if __CUDA_ARCH__ >= 800
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#endif
  return bits;
}

#define RANKOPS_DETAIL_MMA(shape, type)                                     \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type      \
               ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])             \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

/// C [16, 8] += A [16, 8 registers] · B [8 registers, 8], by all lanes of a warp together. Lane
/// 4g + t holds A at (g, t), (g + 8, t), (g, t + 4), (g + 8, t + 4); B at (t, g), (t + 4, g); and C
/// at (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1). A float's last 13 bits are ignored.
template <class T>
__device__ void mma([[maybe_unused]] float (&c)[4], [[maybe_unused]] const Register (&a)[4],
                    [[maybe_unused]] const Register (&b)[2]) {
#if __CUDA_ARCH__ >= 800
  if constexpr (std::same_as<T, __half>) {
    RANKOPS_DETAIL_MMA("m16n8k16", "f16");
  } else if constexpr (std::same_as<T, __nv_bfloat16>) {
    RANKOPS_DETAIL_MMA("m16n8k16", "bf16");
  } else {
    RANKOPS_DETAIL_MMA("m16n8k8", "tf32");
  }
#else
  __trap();
#endif
}

#undef RANKOPS_DETAIL_MMA

}  // namespace rankops::detail::on_gpu
