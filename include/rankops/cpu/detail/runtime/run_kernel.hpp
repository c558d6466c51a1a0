// The one door from the operators to the kernels.
//
// A kernel is `execute(job)`: one thread, raw memory, no checks, no allocation. Header-only builds
// call it directly; with rankops::dispatch the call goes through the table chosen at run time.
#pragma once

#include <string_view>
#include <type_traits>

#include "rankops/cpu/detail/kernels/table.hpp"

namespace rankops {

inline namespace RANKOPS_ISA {

/// The instruction set that the kernels run on: "sse2", "avx2", "avx512", "neon", ...
inline std::string_view cpu_isa() {
#if defined(RANKOPS_DISPATCH)
  return detail::dispatched_kernels().isa;
#else
  return RANKOPS_DETAIL_NAME(RANKOPS_DETAIL_BASE);
#endif
}

}  // namespace

namespace detail::inline RANKOPS_ISA {

template <class Job>
void run_kernel(const Job& job) {
  static_assert(is_scalar_job<Job> || std::is_base_of_v<Kernel<Job>, KernelTable>,
                "this job is missing from KernelTable in kernels/table.hpp");
#if defined(RANKOPS_DISPATCH)
  if constexpr (is_scalar_job<Job>) {
    execute(job);
  } else {
    static_cast<const Kernel<Job>&>(dispatched_kernels()).run(job);
  }
#else
  execute(job);
#endif
}

}  // namespace detail
}  // namespace rankops
