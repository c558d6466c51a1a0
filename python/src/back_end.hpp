// What the operators ask of a back end, and how they choose their element type.
#pragma once

#include <torch/csrc/stable/library.h>

#include "tensors.hpp"

namespace rankops_torch {

/// A back end is made for one call, from its first tensor, and holds the context meanwhile.
template <class B>
concept BackEnd = rankops::MemorySpace<typename B::Space> && requires(const Tensor& first, B held) {
  typename B::Float16;
  typename B::BFloat16;
  B(first);
  held.context();
  held.report_faults();
};

/// Calls body(back end, tensors) for the element type of `first`.
template <BackEnd B, class Body>
void run(const char* op, const Tensor& first, const Body& body) {
  using Space = typename B::Space;
  B back_end(first);
  switch (first.scalar_type()) {
    case ScalarType::Float:
      return body(back_end, Tensors<float, Space>(op, first));
    case ScalarType::Double:
      return body(back_end, Tensors<double, Space>(op, first));
    case ScalarType::Half:
      return body(back_end, Tensors<typename B::Float16, Space>(op, first));
    case ScalarType::BFloat16:
      return body(back_end, Tensors<typename B::BFloat16, Space>(op, first));
    default:
      refuse_type(op, "the first argument", "Float, Double, Half or BFloat16", first);
  }
}

}  // namespace rankops_torch
