// Tensors of any shape that a call may leave out, read and written in the packs of a form.
#pragma once

#include "rankops/core/grad.hpp"
#include "rankops/cuda/detail/runtime/instructions.cuh"
#include "rankops/cuda/detail/tensors/rows.cuh"

namespace rankops::detail::on_gpu {

/// A tensor's elements in row-major order, cut into rows that may span several axes.
template <class T>
class OptionalRows {
 public:
  OptionalRows(const Elements<T>& elements, Index width)
      : elements_(elements), width_(width), pitch_(elements.offsets.pitch_of_runs(width)) {}

  __host__ __device__ bool present() const { return elements_.data != nullptr; }

  template <Form F>
  bool fits(F /*form*/) const {
    return !present() || (pitch_ != OffsetMap::no_pitch && (width_ | pitch_) % F::lanes == 0 &&
                          is_aligned_for<Pack<std::remove_const_t<T>, F::lanes>>(elements_.data));
  }

  template <Form F, class Unit = ConstAs<T, Pack<std::remove_const_t<T>, F::lanes>>>
  __device__ Unit& pack(Cell cell, F /*form*/) const {
    if constexpr (F::is_plain) {
      return reinterpret_cast<Unit*>(elements_.data + cell.row * pitch_)[cell.column];
    } else {
      return reinterpret_cast<Unit&>(elements_[cell.row * width_ + cell.column]);
    }
  }

 private:
  Elements<T> elements_;
  Index width_;
  Index pitch_;
};

/// An input, or one value if it is absent.
template <class T>
struct InputOr {
  OptionalRows<const T> rows;
  T absent;

  bool fits(Form auto form) const { return rows.fits(form); }

  template <Form F>
  __device__ Loaded<T, F::lanes> load(Cell cell, F form) const {
    Pack<T, F::lanes> filled;
    for (int lane = 0; lane < F::lanes; ++lane) filled[lane] = absent;
    auto loaded = with_bits_of<Loaded<T, F::lanes>>(filled);
    if (rows.present()) loaded = start_load(rows.pack(cell, form));
    return loaded;
  }

  __device__ void expect(Cell cell, Form auto form) const {
    if (rows.present()) prefetch(&rows.pack(cell, form));
  }
};

template <class T>
InputOr<Stored<T>> input_or(const DeviceView<const T>& view, Index width, float absent = 0) {
  return {{elements_of(view), width}, static_cast<Stored<T>>(absent)};
}

/// What is written to an absent output is thrown away.
template <class T>
struct OptionalOutput {
  OptionalRows<T> rows;
  bool adds;

  bool fits(Form auto form) const { return rows.fits(form); }

  template <Form F>
  __device__ void write(Cell cell, const Pack<SumType<T>, F::lanes>& sums, F form) const {
    if (rows.present()) deliver(rows.pack(cell, form), sums, adds);
  }
};

template <class T>
OptionalOutput<Stored<T>> optional_output(const Grad<T, Device>& grad, Index width) {
  return {{elements_of(grad.view()), width}, grad.accumulates()};
}

}  // namespace rankops::detail::on_gpu
