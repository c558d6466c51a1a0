// The layers' entries in the table of rankops::dispatch. 16-bit rows reach them widened.
#pragma once

#include "rankops/cpu/detail/kernels/kernel.hpp"
#include "rankops/cpu/detail/kernels/layers/activation.hpp"
#include "rankops/cpu/detail/kernels/layers/layer_norm.hpp"

namespace rankops::detail {

template <class... T>
using LayersOf =
    Kernels<GateRows<T>..., GateGradients<T>..., NormaliseRows<T>..., NormGradients<T>...>;
using LayerKernels = LayersOf<float, double>;

}  // namespace rankops::detail
