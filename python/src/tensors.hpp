// PyTorch's tensors as rankops sees them.
#pragma once

#include <sys/mman.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <array>
#include <memory>
#include <optional>
#include <rankops/core/element.hpp>
#include <rankops/core/index_view.hpp>
#include <string>
#include <vector>

namespace rankops_torch {

using rankops::Index;
using rankops::Shape;
using torch::headeronly::ScalarType;
using torch::stable::Device;
using torch::stable::Tensor;

using TensorList = std::vector<Tensor>;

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

inline const Device host(torch::headeronly::DeviceType::CPU);

/// The strides of a row-major tensor.
inline Shape packed_strides(const Shape& shape) {
  Shape strides = shape;
  for (Index stride = 1, axis = shape.ndim() - 1; axis >= 0; --axis) {
    strides[axis] = std::exchange(stride, stride * std::max<Index>(shape[axis], 1));
  }
  return strides;
}

/// Uninitialised. It goes past PyTorch's dispatcher, which would cost more than a small lookup.
inline Tensor new_tensor(const Device& device, const Shape& shape, ScalarType type) {
  using torch::stable::detail::from, torch::stable::detail::to;
  AtenTensorHandle made = nullptr;
  const AOTITorchError error = aoti_torch_empty_strided(
      shape.ndim(), shape.begin(), packed_strides(shape).begin(), to<std::int32_t>(from(type)),
      to<std::int32_t>(from(device.type())), device.index(), &made);
  if (error != AOTI_TORCH_SUCCESS) throw rankops::Error("rankops: out of memory for a tensor");
  return Tensor(made);
}

/// The first elements of a row-major tensor, in this shape.
inline Tensor front_of(const Tensor& packed, const Shape& shape) {
  if (std::ranges::equal(packed.sizes(), shape)) return packed;
  AtenTensorHandle made = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch__reinterpret_tensor(packed.get(), shape.ndim(), shape.begin(),
                                                        packed_strides(shape).begin(), 0, &made));
  return Tensor(made);
}

inline Tensor flat(const Tensor& tensor) {
  if (tensor.dim() == 1) return tensor;
  return tensor.is_contiguous() ? front_of(tensor, {tensor.numel()})
                                : torch::stable::flatten(tensor);
}

/// A row-major tensor over host memory, which keeps that memory's owner alive.
inline Tensor tensor_over(const void* data, const Shape& shape, ScalarType type,
                          std::shared_ptr<const void> owner) {
  const Shape strides = packed_strides(shape);
  return torch::stable::from_blob(const_cast<void*>(data), {shape.begin(), shape.end()},
                                  {strides.begin(), strides.end()}, host, type,
                                  [held = std::move(owner)](void* /*data*/) {});
}

/// The tensor itself, if it has this type already.
inline Tensor converted(const Tensor& tensor, ScalarType type) {
  return tensor.scalar_type() == type ? tensor : torch::stable::to(tensor, type);
}

/// Calls an operator of PyTorch's that the stable interface has no function for.
template <class... Arguments>
Tensor call_aten(const char* name, const Arguments&... arguments) {
  std::array stack{torch::stable::detail::from(arguments)...};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher(name, "", stack.data(), TORCH_ABI_VERSION));
  return torch::stable::detail::to<Tensor>(stack[0]);
}

/// For a packed host tensor that has not been written yet. Without huge pages, writing it mostly
/// waits for page faults, and reading rows at random for page walks.
inline void prefer_huge_pages([[maybe_unused]] const Tensor& tensor) {
#if defined(MADV_HUGEPAGE)
  constexpr std::size_t huge = std::size_t{2} << 20U;
  void* first = tensor.mutable_data_ptr();
  std::size_t bytes = static_cast<std::size_t>(tensor.numel()) * tensor.element_size();
  if (!tensor.is_cpu() || std::align(huge, huge, first, bytes) == nullptr) return;
  madvise(first, bytes / huge * huge, MADV_HUGEPAGE);  // only a hint
#endif
}

/// Python holds a C++ object by a tensor of one byte, which deletes the object when it is freed.
template <class Object>
Tensor new_handle(std::unique_ptr<Object> object) {
  const Tensor handle =
      torch::stable::from_blob(object.get(), {1}, {1}, host, ScalarType::Byte,
                               [](void* data) { delete static_cast<Object*>(data); });
  static_cast<void>(object.release());
  return handle;
}

inline bool is_handle(const Tensor& tensor) { return tensor.scalar_type() == ScalarType::Byte; }

template <class Object>
Object& held_by(const Tensor& handle) {
  return *static_cast<Object*>(handle.mutable_data_ptr());
}

/// Python passes several numbers for each table of a call, one table after another.
template <std::size_t Count>
std::array<Index, Count> numbers_of(const std::vector<Index>& all, std::size_t place) {
  std::array<Index, Count> numbers{};
  for (std::size_t at = 0; at < Count; ++at) numbers[at] = all.at(place * Count + at);
  return numbers;
}

/// Runs body(). The message of an error then starts with, for instance, "parameter 3: ".
template <std::invocable Body>
void for_place(const char* what, Index place, const Body& body) {
  try {
    body();
  } catch (const rankops::Error& error) {
    throw rankops::Error(what + (' ' + std::to_string(place)) + ": " + error.what());
  }
}

/// The tensors of one call, which share the device and the element type T of its first.
template <class T, rankops::MemorySpace Space>
class Tensors {
 public:
  using Element = T;

  Tensors(const char* op, const Tensor& first)
      : op_(op), first_(first), type_(first.scalar_type()) {}

  rankops::View<const T, Space> read(const char* name, const Tensor& tensor) const {
    require_type(name, tensor, type_);
    return view<T>(name, tensor);
  }

  rankops::View<const T, Space> read(const char* name, const std::optional<Tensor>& tensor) const {
    if (!tensor) return {};
    return read(name, *tensor);
  }

  /// For a table that is changed in place, or with E = `SumType<T>` for its state.
  template <class E = T>
  rankops::View<E, Space> write(const char* name, const Tensor& tensor) const {
    require_type(name, tensor, std::same_as<E, T> ? type_ : sum_type(type_));
    require_device(name, tensor);
    return {static_cast<E*>(tensor.mutable_data_ptr()), shape_of(tensor), tensor.strides()};
  }

  rankops::View<T, Space> write(const char* name, const std::optional<Tensor>& tensor) const {
    if (!tensor) return {};
    return write(name, *tensor);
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
    result = new_tensor(first_.device(), wanted ? shape : Shape{0}, type_);
    if (!wanted) return {};
    // From this size on, glibc maps fresh pages for every tensor.
    if (result.numel() * Index{sizeof(T)} >= Index{32} << 20U) prefer_huge_pages(result);
    return {static_cast<T*>(result.mutable_data_ptr()), shape};
  }

 private:
  void require_type(const char* name, const Tensor& tensor, ScalarType type) const {
    if (tensor.scalar_type() == type) return;
    const std::string wanted = torch::headeronly::toString(type);
    refuse_type(op_, name, wanted + ", to match the first argument", tensor);
  }

  void require_device(const char* name, const Tensor& tensor) const {
    if (std::same_as<Space, rankops::Host> ? tensor.is_cpu() : tensor.device() == first_.device())
      return;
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
  ScalarType type_;
};

}  // namespace rankops_torch
