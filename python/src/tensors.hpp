// PyTorch's tensors as rankops sees them.
#pragma once

#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <memory>
#include <optional>
#include <rankops/core/element.hpp>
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

/// The type of the optimiser's state and of summed gradients, for a table of this type.
inline ScalarType sum_type(ScalarType type) {
  return type == ScalarType::Double ? type : ScalarType::Float;
}

inline Tensor new_tensor(const Tensor& on_device, const Shape& shape, ScalarType type) {
  return torch::stable::new_empty(on_device, {shape.begin(), shape.end()}, type);
}

/// A tensor over host memory that it does not own, which must outlive its use.
inline Tensor borrowing_tensor(void* data, const Shape& shape, ScalarType type) {
  const rankops::detail::AxisList strides = rankops::detail::row_major(shape).strides;
  return torch::stable::from_blob(data, {shape.begin(), shape.end()},
                                  {strides.begin(), strides.end()},
                                  torch::stable::Device(torch::headeronly::DeviceType::CPU), type);
}

/// Python holds a C++ object by a tensor of one byte, which deletes the object when it is freed.
template <class Object>
Tensor new_handle(std::unique_ptr<Object> object) {
  const Tensor handle = torch::stable::from_blob(
      object.get(), {1}, {1}, torch::stable::Device(torch::headeronly::DeviceType::CPU),
      ScalarType::Byte, [](void* data) { delete static_cast<Object*>(data); });
  static_cast<void>(object.release());
  return handle;
}

template <class Object>
Object& held_by(const Tensor& handle) {
  return *static_cast<Object*>(handle.mutable_data_ptr());
}

/// The tensors of one call, which share the device and the element type T of its first.
template <class T, rankops::MemorySpace Space>
class Tensors {
 public:
  using Element = T;

  Tensors(const char* op, const Tensor& first) : op_(op), first_(first) {}

  rankops::View<const T, Space> read(const char* name, const Tensor& tensor) const {
    require_type(name, tensor, first_.scalar_type());
    return view<T>(name, tensor);
  }

  rankops::View<const T, Space> read(const char* name, const std::optional<Tensor>& tensor) const {
    if (!tensor) return {};
    return read(name, *tensor);
  }

  /// For a table that is changed in place, or with E = `SumType<T>` for its state.
  template <class E = T>
  rankops::View<E, Space> write(const char* name, const Tensor& tensor) const {
    const ScalarType type = first_.scalar_type();
    require_type(name, tensor, std::same_as<E, T> ? type : sum_type(type));
    require_device(name, tensor);
    return {static_cast<E*>(tensor.mutable_data_ptr()), shape_of(tensor), tensor.strides()};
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
    result = new_tensor(first_, wanted ? shape : Shape{0}, first_.scalar_type());
    if (!wanted) return {};
    return {static_cast<T*>(result.mutable_data_ptr()), shape};
  }

 private:
  void require_type(const char* name, const Tensor& tensor, ScalarType type) const {
    if (tensor.scalar_type() == type) return;
    const std::string wanted = torch::headeronly::toString(type);
    refuse_type(op_, name, wanted + ", to match the first argument", tensor);
  }

  void require_device(const char* name, const Tensor& tensor) const {
    if (tensor.device() == first_.device()) return;
    throw rankops::ShapeError(std::string(op_) + ": " + name +
                              " must be on the device of the first argument");
  }

  template <class E>
  rankops::View<const E, Space> view(const char* name, const Tensor& tensor) const {
    require_device(name, tensor);
    return {static_cast<const E*>(tensor.const_data_ptr()), shape_of(tensor), tensor.strides()};
  }

  const char* op_;
  const Tensor& first_;
};

}  // namespace rankops_torch
