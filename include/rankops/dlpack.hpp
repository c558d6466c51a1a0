// Views of the tensors that frameworks hand over as DLPack. The target is rankops::dlpack.
#pragma once

#include <dlpack/dlpack.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "rankops/core/element_type.hpp"
#include "rankops/core/view.hpp"

namespace rankops {

namespace detail {

template <class T>
concept DlpackElement =
    HalfElement<T> || std::integral<T> || std::same_as<T, float> || std::same_as<T, double>;

// By number, as older versions of DLPack's header lack the name.
inline constexpr int dlpack_cuda_managed = 13;

template <MemorySpace Space>
void require_dlpack_device(const char* op, int type) {
  if constexpr (std::same_as<Space, Host>) {
    require(type == kDLCPU || type == kDLCUDAHost || type == dlpack_cuda_managed, op,
            "a Host view needs memory that the CPU can read", "DLPack device type", type);
  } else {
    require(type == kDLCUDA || type == dlpack_cuda_managed, op,
            "a Device view needs the memory of a CUDA device", "DLPack device type", type);
  }
}

}  // namespace detail

/// Borrows a tensor with its shape and strides. It is a `ShapeError` if its elements are not T,
/// or do not lie in `Space`.
template <class T, MemorySpace Space = Host>
  requires detail::DlpackElement<std::remove_const_t<T>>
View<T, Space> view_of(const DLTensor& tensor) {
  using namespace detail;
  constexpr const char* op = "view_of";
  const ElementType type{static_cast<ElementKind>(tensor.dtype.code), tensor.dtype.bits};
  if (const int lanes = tensor.dtype.lanes; type != element_type_of<T> || lanes != 1) {
    fail<ShapeError>(op, "the tensor's element type must be ", element_type_of<T>, " (got ", type,
                     lanes == 1 ? "" : 'x' + std::to_string(lanes), ')');
  }
  require_dlpack_device<Space>(op, static_cast<int>(tensor.device.device_type));
  require(tensor.ndim >= 0 && tensor.ndim <= max_ndim, op, "a tensor has 0 to 9 axes", "ndim",
          tensor.ndim);
  require(tensor.ndim == 0 || tensor.shape != nullptr, op, "shape must not be null", "ndim",
          tensor.ndim);

  auto* const bytes = static_cast<std::byte*>(tensor.data);
  void* const first = bytes == nullptr ? nullptr : bytes + tensor.byte_offset;
  require(reinterpret_cast<std::uintptr_t>(first) % alignof(T) == 0, op,
          "the data must be aligned for its element type", "address", first, "alignment",
          alignof(T));
  const Shape shape(std::span(tensor.shape, to_size(tensor.ndim)));
  if (tensor.strides == nullptr) return {static_cast<T*>(first), shape};
  return {static_cast<T*>(first), shape, std::span(tensor.strides, to_size(tensor.ndim))};
}

#if defined(DLPACK_MAJOR_VERSION)  // headers before 1.0 lack the struct

/// The same for the struct of DLPack 1.0 and later. It is also a `ShapeError` if the struct has
/// another major version than DLPack's header, or if its memory is read-only and T is not const.
template <class T, MemorySpace Space = Host>
  requires detail::DlpackElement<std::remove_const_t<T>>
View<T, Space> view_of(const DLManagedTensorVersioned& managed) {
  detail::require(managed.version.major == DLPACK_MAJOR_VERSION, "view_of",
                  "the tensor must have the major version of DLPack's header", "tensor",
                  managed.version.major, "header", DLPACK_MAJOR_VERSION);
  detail::require(std::is_const_v<T> || (managed.flags & DLPACK_FLAG_BITMASK_READ_ONLY) == 0,
                  "view_of", "the tensor is read-only, so its view's elements must be const",
                  "flags", managed.flags);
  return view_of<T, Space>(managed.dl_tensor);
}

#endif

}  // namespace rankops
