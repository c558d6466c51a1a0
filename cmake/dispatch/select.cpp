// Picks the kernels for the processor that the program finds itself on.
#include "rankops/cpu/detail/kernels/table.hpp"

namespace rankops::detail {

// Defined by kernels.cpp, for the sets that are compiled.
extern const KernelTable baseline_kernels;
extern const KernelTable avx2_kernels;
extern const KernelTable avx512_kernels;
extern const DotKernels avx512_dots_kernels;  // by dot_kernels.cpp

namespace {

KernelTable best_kernels() {
#if defined(__x86_64__)
  __builtin_cpu_init();  // in case an operator runs before main
#endif
#if defined(RANKOPS_DETAIL_HAS_AVX512)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    KernelTable table = avx512_kernels;
#if defined(RANKOPS_DETAIL_HAS_AVX512_DOTS)
    if (__builtin_cpu_supports("avx512vnni"))
      static_cast<Int8Kernels&>(table) = avx512_dots_kernels;
    // On Intel's processors VDPBF16PS does half as many products as FMA.
    if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vnni") &&
        __builtin_cpu_is("amd")) {
      static_cast<Bf16Kernels&>(table) = avx512_dots_kernels;
    }
#endif
    return table;
  }
#endif
#if defined(RANKOPS_DETAIL_HAS_AVX2)
  // Every processor with these two also has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return avx2_kernels;
#endif
  return baseline_kernels;
}

}  // namespace

const KernelTable& dispatched_kernels() {
  static const KernelTable table = best_kernels();
  return table;
}

}  // namespace rankops::detail
