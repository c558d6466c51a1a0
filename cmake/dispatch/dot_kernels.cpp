// The few kernels that are compiled once more, for AVX512-BF16 and AVX512-VNNI.
#include "compiled.hpp"
#include "rankops/cpu/detail/kernels/dot_table.hpp"

namespace rankops::detail {

extern constinit const DotKernels RANKOPS_DETAIL_DISPATCHED_KERNELS = {
    compiled(static_cast<const Bf16Kernels*>(nullptr)),
    compiled(static_cast<const Int8Kernels*>(nullptr))};

}  // namespace rankops::detail
