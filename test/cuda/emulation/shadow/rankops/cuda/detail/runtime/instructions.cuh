// Stands in for the product's only file with inline PTX.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <concepts>
#include <cstdint>

namespace rankops::detail::on_gpu {

using Register = std::uint32_t;

inline constexpr bool may_lack_tensor_cores = true;

template <class T>
T* shared_memory() {
  return static_cast<T*>(emulation::shared_memory());
}

/// Reads, so that AddressSanitizer checks the address.
inline void prefetch(const void* address) {
  static_cast<void>(*static_cast<const volatile char*>(address));
}

/// It copies at once, so only a GPU shows a missing wait.
template <class Unit>
void start_copy(Unit* to, const Unit* from) {
  *to = *from;
}

template <int Pending>
void wait_for_copies() {}

/// Ties go away from zero.
inline Register round_to_tf32(Register bits) {
  const bool is_nan = (bits & 0x7FFFFFFFU) > 0x7F800000U;
  return is_nan ? 0x7FFFE000U : (bits + 0x1000U) & 0xFFFFE000U;
}

template <class T>
void mma(float (&c)[4], const Register (&a)[4], const Register (&b)[2]) {
  using emulation::MmaType;
  emulation::mma(std::same_as<T, float>    ? MmaType::tf32
                 : std::same_as<T, __half> ? MmaType::fp16
                                           : MmaType::bf16,
                 c, a, b);
}

}  // namespace rankops::detail::on_gpu
