// Tensors of any layout, in the form in which kernels take them.
#pragma once

#include <cstdint>
#include <type_traits>

#include "rankops/core/index_view.hpp"
#include "rankops/cuda/detail/runtime/grid.cuh"
#include "rankops/cuda/detail/tensors/elements.cuh"
#include "rankops/cuda/detail/tensors/forms.cuh"

namespace rankops::detail::on_gpu {

/// Where the i-th entry of some axes lies, counting in row-major order. Axes are merged where they
/// can be, so the usual layouts cost one multiplication.
class OffsetMap {
 public:
  /// One axis.
  explicit OffsetMap(Index stride = 0) : outer_stride_(stride) {}

  /// The first `axes` axes of `layout`.
  OffsetMap(const Layout& layout, int axes) {
    Index entries = 1;
    for (int axis = 0; axis < axes; ++axis) {
      append(entries, layout.shape[axis], layout.strides[axis]);
      entries *= layout.shape[axis];
    }
  }

  /// Adds a last axis to a map of `entries` entries.
  void append(Index entries, Index extent, Index stride) {
    if (extent <= 1) return;
    if (entries <= 1) {
      *this = OffsetMap(stride);
    } else if (last_stride() != extent * stride) {
      inner_[inner_axes_++] = {.extent = extent, .stride = stride};
    } else if (inner_axes_ == 0) {
      outer_stride_ = stride;
    } else {
      Axis& last = inner_[inner_axes_ - 1];
      last = {.extent = last.extent * extent, .stride = stride};
    }
  }

  bool is_even() const { return inner_axes_ == 0; }
  Index even_stride() const { return outer_stride_; }
  bool has_only_stride(Index stride) const { return is_even() && outer_stride_ == stride; }

  bool is_multiple_of(Index factor) const {
    for (int axis = 0; axis < inner_axes_; ++axis) {
      if (inner_[axis].stride % factor != 0) return false;
    }
    return outer_stride_ % factor == 0;
  }

  static constexpr Index no_pitch = INT64_MIN;

  /// How far apart the runs of `length` entries lie, if each is packed and they are evenly spaced.
  Index pitch_of_runs(Index length) const {
    if (last_stride() != 1) return no_pitch;
    if (is_even()) return length;
    return inner_axes_ == 1 && inner_[0].extent == length ? outer_stride_ : no_pitch;
  }

  OffsetMap divided_by(Index factor) const {
    OffsetMap divided = *this;
    for (Axis& axis : divided.inner_) axis.stride /= factor;
    divided.outer_stride_ /= factor;
    return divided;
  }

  __device__ Index operator()(Index entry) const {
    Index offset = 0;
#pragma unroll 1
    for (int axis = inner_axes_ - 1; axis >= 0; --axis) {
      const Index outer = entry / inner_[axis].extent;
      offset += (entry - outer * inner_[axis].extent) * inner_[axis].stride;
      entry = outer;
    }
    return offset + entry * outer_stride_;
  }

 private:
  struct Axis {
    Index extent = 1;
    Index stride = 0;
  };

  Index last_stride() const {
    return inner_axes_ == 0 ? outer_stride_ : inner_[inner_axes_ - 1].stride;
  }

  Index outer_stride_ = 0;
  int inner_axes_ = 0;
  Axis inner_[max_ndim - 1];
};

template <class Unit>
bool is_aligned_for(const void* data) {
  return reinterpret_cast<std::uintptr_t>(data) % alignof(Unit) == 0;
}

/// Rows in the form `Plain`.
template <class T>
struct PlainRows {
  T* data;
  int count;
  int width;
  int pitch;

  __device__ T& operator()(Index row, Index column) const {
    return (data + static_cast<int>(column))[Index{static_cast<int>(row)} * pitch];
  }
  __device__ T& operator[](Cell cell) const { return (*this)(cell.row, cell.column); }
};

/// A tensor as a matrix: its last axis gives the columns, and all others the rows.
template <class T>
struct Rows {
  T* data = nullptr;
  Index count = 0;
  Index width = 0;
  Index step = 1;  // between columns
  OffsetMap offsets{};

  __device__ T& operator()(Index row, Index column) const {
    return data[offsets(row) + column * step];
  }
  __device__ T& operator[](Cell cell) const { return (*this)(cell.row, cell.column); }

  Index size() const { return count * width; }
  Rows<const T> read_only() const { return {data, count, width, step, offsets}; }

  bool is_packed() const {
    return (step == 1 || width <= 1) && (count <= 1 || offsets.has_only_stride(width));
  }

  /// All of a packed matrix as one row.
  Rows flattened() const { return {.data = data, .count = 1, .width = size()}; }

  Rows columns(Shard shard) const {
    const bool empty = count == 0 || shard.size == 0;
    return {empty ? data : data + shard.start * step, count, shard.size, step, offsets};
  }

  /// Each row cut into `parts` rows.
  Rows split(Index parts) const {
    Rows cut{data, count * parts, width / parts, step, offsets};
    cut.offsets.append(count, parts, cut.width * step);
    return cut;
  }

  /// Whether every row is a whole number of aligned Units.
  template <class Unit>
  bool is_made_of() const {
    constexpr Index ratio = bytes_of<Unit> / bytes_of<T>;
    return step == 1 && width % ratio == 0 && offsets.is_multiple_of(ratio) &&
           is_aligned_for<Unit>(data);
  }

  /// The same memory in Units, which are as large as T or pass `is_made_of`.
  template <class Unit>
  Rows<ConstAs<T, Unit>> as() const {
    constexpr Index ratio = bytes_of<Unit> / bytes_of<T>;
    return {reinterpret_cast<ConstAs<T, Unit>*>(data), count, width / ratio, step,
            offsets.divided_by(ratio)};
  }

  /// Whether `plainly_as<Unit>` can be used.
  template <class Unit>
  bool is_plain_in() const {
    return is_made_of<Unit>() && offsets.is_even() &&
           greater(greater(count, width), magnitude(offsets.even_stride())) <= INT32_MAX;
  }

  template <class Unit>
  PlainRows<ConstAs<T, Unit>> plainly_as() const {
    const auto units = as<Unit>();
    return {units.data, static_cast<int>(count), static_cast<int>(units.width),
            static_cast<int>(units.offsets.even_stride())};
  }

  template <Form F>
  bool fits(F /*form*/) const {
    return !F::is_plain || is_plain_in<Pack<std::remove_const_t<T>, F::lanes>>();
  }

  /// In the packs of a form that it `fits`.
  template <Form F>
  auto in(F /*form*/) const {
    using Unit = Pack<std::remove_const_t<T>, F::lanes>;
    if constexpr (F::is_plain) {
      return plainly_as<Unit>();
    } else {
      return as<Unit>();
    }
  }
};

template <class T, Form F, class Unit = ConstAs<T, Pack<std::remove_const_t<T>, F::lanes>>>
using RowsIn = std::conditional_t<F::is_plain, PlainRows<Unit>, Rows<Unit>>;

template <class T>
Rows<T> packed_rows(T* data, Index count, Index width) {
  return {.data = data, .count = count, .width = width, .offsets = OffsetMap(width)};
}

/// An absent view gives no rows.
template <class T>
Rows<Stored<T>> rows_of(const DeviceView<T>& view) {
  if (!view.present()) return {};
  const Layout& layout = layout_of(view);
  return {stored(view.data()), row_count(layout.shape), last_extent(layout), last_stride(layout),
          OffsetMap(layout, view.ndim() - 1)};
}

/// A tensor of one axis.
template <class T>
struct Strand {
  T* data = nullptr;
  Index step = 0;

  __device__ T& operator[](Index at) const { return data[at * step]; }
};

/// An absent view gives no data.
template <class T>
Strand<Stored<T>> strand_of(const DeviceView<T>& view) {
  if (!view.present()) return {};
  return {stored(view.data()), view.stride(0)};
}

/// The elements of a tensor of any shape, in row-major order.
template <class T>
struct Elements {
  T* data = nullptr;
  OffsetMap offsets{};

  __device__ T& operator[](Index at) const { return data[offsets(at)]; }
};

/// An absent view gives no data.
template <class T>
Elements<Stored<T>> elements_of(const DeviceView<T>& view) {
  if (!view.present()) return {};
  return {stored(view.data()), OffsetMap(layout_of(view), view.ndim())};
}

/// An IndexView, read in row-major order. All threads take the same branch on its type.
class Indices {
 public:
  explicit Indices(const IndexView<Device>& view)
      : data_(view.data()),
        size_(view.size()),
        type_(index_type(view)),
        offsets_(layout_of(view), view.ndim()) {}

  __host__ __device__ Index size() const { return size_; }

  template <Form F>
  bool fits(F /*form*/) const {
    return !F::is_plain || size_ <= 1 || offsets_.has_only_stride(1);
  }

  /// As the user gave it.
  template <Form F = AnyLayout>
  __device__ IndexValue exact(Index position, F /*form*/ = {}) const {
    const Index at = F::is_plain ? position : offsets_(position);
    if (type_.bits == 64) return {static_cast<const Index*>(data_)[at], type_};
    const std::int32_t narrow = static_cast<const std::int32_t*>(data_)[at];
    if (type_.kind == ElementKind::signed_int) return {narrow, type_};
    return {static_cast<std::uint32_t>(narrow), type_};
  }

  __device__ Index operator[](Index position) const { return saturated(exact(position)); }

 private:
  const void* data_;
  Index size_;
  ElementType type_;
  OffsetMap offsets_;
};

}  // namespace rankops::detail::on_gpu
