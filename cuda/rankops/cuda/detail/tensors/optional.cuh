// Tensors that a call may leave out, for kernels that take one element at a time.
#pragma once

#include "rankops/core/grad.hpp"
#include "rankops/cuda/detail/tensors/rows.cuh"

namespace rankops::detail::on_gpu {

/// An input's elements in row-major order and widened, or one value if it is absent.
template <class T>
struct InputOr {
  Elements<const T> elements;
  SumType<T> absent;

  __device__ SumType<T> operator[](Index at) const {
    return elements.data != nullptr ? widen(elements[at]) : absent;
  }
};

template <class T>
InputOr<Stored<T>> input_or(const DeviceView<const T>& view, SumType<T> absent = 0) {
  return {elements_of(view), absent};
}

/// What is written to an absent output is thrown away.
template <class T>
struct OptionalOutput {
  Elements<T> elements;
  bool adds;

  __device__ void write(Index at, SumType<T> value) const {
    if (elements.data != nullptr) deliver(elements[at], value, adds);
  }
};

template <class T>
OptionalOutput<Stored<T>> optional_output(const Grad<T, Device>& grad) {
  return {elements_of(grad.view()), grad.accumulates()};
}

}  // namespace rankops::detail::on_gpu
