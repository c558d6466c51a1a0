// PyTorch's tensors as rankops sees them.
#pragma once

#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <rankops/core/index_view.hpp>
#include <string>

namespace rankops_torch {

using rankops::Index;
using rankops::Shape;
using torch::headeronly::ScalarType;
using torch::stable::Tensor;

inline Shape shape_of(const Tensor& tensor) { return Shape(tensor.sizes()); }

[[noreturn]] inline void refuse_type(const std::string& op, const char* name,
                                     const std::string& wanted, const Tensor& tensor) {
  throw rankops::ShapeError(op + ": " + name + " must be " + wanted + " (got " +
                            torch::headeronly::toString(tensor.scalar_type()) + ")");
}

/// The tensors of one call, which share the device and the element type T of its first.
template <class T, rankops::MemorySpace Space>
class Tensors {
 public:
  using Element = T;

  Tensors(const char* op, const Tensor& first) : op_(op), first_(first) {}

  rankops::View<const T, Space> read(const char* name, const Tensor& tensor) const {
    if (tensor.scalar_type() != first_.scalar_type()) {
      const std::string type = torch::headeronly::toString(first_.scalar_type());
      refuse_type(op_, name, type + ", as the first argument is", tensor);
    }
    return view<T>(name, tensor);
  }

  rankops::View<const T, Space> read(const char* name, const std::optional<Tensor>& tensor) const {
    if (!tensor) return {};
    return read(name, *tensor);
  }

  rankops::IndexView<Space> indices(const char* name, const Tensor& tensor) const {
    switch (tensor.scalar_type()) {
      case ScalarType::Int:
        return view<std::int32_t>(name, tensor);
      case ScalarType::UInt32:
        return view<std::uint32_t>(name, tensor);
      case ScalarType::Long:
        return view<std::int64_t>(name, tensor);
      case ScalarType::UInt64:
        return view<std::uint64_t>(name, tensor);
      default:
        refuse_type(op_, name, "integers of 32 or 64 bits", tensor);
    }
  }

  /// Makes `result` a new tensor, and returns its view. A result that is not wanted is an empty
  /// tensor, and its view is absent.
  rankops::View<T, Space> make(Tensor& result, const Shape& shape, bool wanted = true) const {
    const Shape made = wanted ? shape : Shape{0};
    result = torch::stable::new_empty(first_, {made.begin(), made.end()});
    if (!wanted) return {};
    return {static_cast<T*>(result.mutable_data_ptr()), shape};
  }

 private:
  template <class E>
  rankops::View<const E, Space> view(const char* name, const Tensor& tensor) const {
    if (!(tensor.device() == first_.device())) {
      throw rankops::ShapeError(std::string(op_) + ": " + name +
                                " must be on the device of the first argument");
    }
    return {static_cast<const E*>(tensor.const_data_ptr()), shape_of(tensor), tensor.strides()};
  }

  const char* op_;
  const Tensor& first_;
};

}  // namespace rankops_torch
