// The kernels that rankops::dispatch compiles once more, for AVX512-BF16 and for AVX512-VNNI.
#pragma once

#include "rankops/cpu/detail/kernels/attention/forward.hpp"
#include "rankops/cpu/detail/kernels/products/table.hpp"

namespace rankops::detail {

using Bf16Kernels = Kernels<Multiply<Bf16Bits>, OuterSum<Bf16Bits>, Finish<Bf16Bits>,
                            DescribePacked<Bf16Bits>, AttendRounded>;
using Int8Kernels = Kernels<DescribePacked<Code>>;
struct DotKernels : Bf16Kernels, Int8Kernels {};

}  // namespace rankops::detail
