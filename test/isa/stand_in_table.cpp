// SSE2's table, but with the kernels for AVX512-BF16 and AVX512-VNNI on their stand-ins.
#include "rankops/cpu/detail/kernels/table.hpp"

namespace rankops::detail {

extern const KernelTable baseline_kernels;
extern const DotKernels stand_in_dots_kernels;

const KernelTable& dispatched_kernels() {
  static const KernelTable table = [] {
    KernelTable mixed = baseline_kernels;
    static_cast<Bf16Kernels&>(mixed) = stand_in_dots_kernels;
    static_cast<Int8Kernels&>(mixed) = stand_in_dots_kernels;
    return mixed;
  }();
  return table;
}

}  // namespace rankops::detail
