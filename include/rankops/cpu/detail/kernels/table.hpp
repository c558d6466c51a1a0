// The kernels that rankops::dispatch compiles once for each instruction set.
#pragma once

#include "rankops/cpu/detail/kernels/attention/table.hpp"
#include "rankops/cpu/detail/kernels/dot_table.hpp"
#include "rankops/cpu/detail/kernels/elementwise.hpp"
#include "rankops/cpu/detail/kernels/gather.hpp"
#include "rankops/cpu/detail/kernels/layers/table.hpp"
#include "rankops/cpu/detail/kernels/magnitude.hpp"
#include "rankops/cpu/detail/kernels/pool.hpp"
#include "rankops/cpu/detail/kernels/products/table.hpp"
#include "rankops/cpu/detail/kernels/quantize.hpp"
#include "rankops/cpu/detail/kernels/scan.hpp"
#include "rankops/cpu/detail/kernels/scatter.hpp"
#include "rankops/cpu/detail/kernels/scores.hpp"
#include "rankops/cpu/detail/kernels/update.hpp"

namespace rankops::detail {

template <class T>
using ScoreKernels = Kernels<AnyBadExample<T>, SumLosses<T>, CountExamples<T>>;

template <class S>
using RowKernels =
    Kernels<PoolRows<S>, DotRows<S>, SumParts<S>, Convert<S, S>, QuantizeRows<S>,
            LargestMagnitude<S>, PoolRows<Quantized<8>, S>, PoolRows<Quantized<4>, S>>;

template <HalfBits S>
using HalfKernels = Kernels<Convert<S, float>, Convert<float, S>, PoolRows<S, float>>;

template <class... Each>
using StepKernels =
    Kernels<StepRows<Each, float, float>..., StepRows<Each, double, double>...,
            StepRows<Each, Fp16Bits, Fp16Bits>..., StepRows<Each, Fp16Bits, float>...,
            StepRows<Each, Bf16Bits, Bf16Bits>..., StepRows<Each, Bf16Bits, float>...>;

template <class... Groups>
struct KernelGroups : Groups... {
  const char* isa;
};

using KernelTable =
    KernelGroups<Kernels<GatherRows, WidenIndices, AnyOutside, AnyBadStep, ScatterAdd<float>,
                         ScatterAdd<double>>,
                 ProductKernels, Bf16Kernels, Int8Kernels, ScoreKernels<float>,
                 ScoreKernels<double>, RowKernels<float>, RowKernels<double>, RowKernels<Fp16Bits>,
                 RowKernels<Bf16Bits>, HalfKernels<Fp16Bits>, HalfKernels<Bf16Bits>,
                 Optimizers::Into<StepKernels>, AttentionKernels, LayerKernels>;

template <class S>
inline constexpr bool has_no_lanes =
    std::is_arithmetic_v<S> && !std::is_same_v<S, float> && !std::is_same_v<S, double>;

/// Whether a job is for an element type without vector lanes. Every other job must be in
/// the table: left out, it would run as scalar code under rankops::dispatch.
template <class Job>
inline constexpr bool is_scalar_job = false;

template <template <class...> class Job, class... S>
inline constexpr bool is_scalar_job<Job<S...>> = (0 + ... + has_no_lanes<S>) > 0;

/// The best table for this processor. Defined by rankops::dispatch.
const KernelTable& dispatched_kernels();

}  // namespace rankops::detail
