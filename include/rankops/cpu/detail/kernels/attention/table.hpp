// Attention's entries in the table of rankops::dispatch.
#pragma once

#include "rankops/cpu/detail/kernels/attention/backward.hpp"
#include "rankops/cpu/detail/kernels/attention/forward.hpp"
#include "rankops/cpu/detail/kernels/kernel.hpp"

namespace rankops::detail {

using AttentionKernels = Kernels<Attend<float>, Attend<double>, DifferentiateAttention<float>,
                                 DifferentiateAttention<double>>;

}  // namespace rankops::detail
