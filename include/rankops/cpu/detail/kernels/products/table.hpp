// The products' entries in the table of rankops::dispatch.
#pragma once

#include "rankops/cpu/detail/kernels/kernel.hpp"
#include "rankops/cpu/detail/kernels/products/multiply.hpp"
#include "rankops/cpu/detail/kernels/products/outer_sum.hpp"
#include "rankops/cpu/detail/kernels/products/packed.hpp"

namespace rankops::detail {

template <class... S>
using ProductsOf =
    Kernels<Multiply<S>..., OuterSum<S>..., Finish<S>..., DifferentiateRows<S>...,
            DifferentiateRows<Bf16Bits>, Multiply<float, Fp16Bits>, Multiply<float, Bf16Bits>,
            DescribePacked<float>, DescribePacked<Fp16Bits>>;
using ProductKernels = ProductsOf<float, double, Fp16Bits>;

}  // namespace rankops::detail
