// Takes tensors of one shape through a kernel in bands of rows, which fit the first cache.
//
// The kernel sees only float or double rows of adjacent elements, and all of its tensors. A band of
// any other type or layout passes through a buffer, and so does one of a tensor that is absent.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "rankops/core/grad.hpp"
#include "rankops/cpu/detail/tensors/copy.hpp"

namespace rankops::detail {

/// Larger bands need fewer calls, but the buffers of 16-bit tensors then leave the first cache.
inline constexpr Index band_elements = 2048;

/// The layouts of a call's tensors. Those of absent tensors have no elements, and are passed over.
using Layouts = std::initializer_list<const Layout*>;

/// Some axes of a shape, with neighbours joined where every tensor can walk them with one stride.
class JoinedAxes {
 public:
  JoinedAxes(const Shape& shape, Range axes, Layouts layouts) {
    for (Index axis = axes.begin; axis < axes.end; ++axis) {
      if (shape[axis] == 1) continue;
      const auto continues = [&](const Layout* layout) {
        return layout->size == 0 ||
               layout->strides[last_.back()] == layout->strides[axis] * shape[axis];
      };
      if (last_.ndim() == 0 || !std::all_of(layouts.begin(), layouts.end(), continues)) {
        extents_.push_back(1);
        last_.push_back(0);
      }
      extents_.back() *= shape[axis];
      last_.back() = axis;
    }
  }

  const Shape& extents() const { return extents_; }

  /// The first of the shape's axes that lies in the last `count` joined ones.
  Index start_of_last(int count) const {
    return count < last_.ndim() ? last_[last_.ndim() - count - 1] + 1 : 0;
  }

  /// Puts the longest axis last.
  void end_with_longest() {
    const auto longest = std::max_element(extents_.begin(), extents_.end()) - extents_.begin();
    std::swap(extents_[longest], extents_.back());
    std::swap(last_[longest], last_.back());
  }

  Layout of(const Layout& tensor) const {
    Layout joined{.shape = extents_, .strides = last_};
    for (int axis = 0; axis < last_.ndim(); ++axis) {
      joined.strides[axis] = tensor.strides[last_[axis]];
    }
    return joined;
  }

 private:
  Shape extents_;
  AxisList last_;  // the last of the shape's axes in each
};

/// Evenly spaced rows. A `sheet` is one index into all the outer axes but that of the rows.
struct Band {
  Index sheet = 0;
  Range rows{};
  Range columns{};
};

/// The bands of a shape that is not empty. They depend on shapes and layouts, never on threads.
class Bands {
 public:
  /// For a norm, whose rows are the last `axes` axes, and stay whole.
  static Bands of_rows(const Shape& shape, Index axes, Layouts layouts) {
    return {shape,
            shape.ndim() - axes,
            {most_normalised_rows, normalised_together, max_index},
            layouts};
  }

  /// For a kernel that treats each element alone. Long rows are cut, and very short ones joined.
  static Bands of_elements(const Shape& shape, Layouts layouts) {
    constexpr Index short_row = 16;
    const JoinedAxes all(shape, {0, shape.ndim()}, layouts);
    const Shape& extents = all.extents();
    const bool joins = extents.ndim() > 1 && extents.back() < short_row &&
                       extents.back() * extents[extents.ndim() - 2] <= band_elements;
    return {shape, all.start_of_last(joins ? 2 : 1), {band_elements, 1, band_elements}, layouts};
  }

  Index count() const { return sheets_ * pieces_ * ceil_div(rows_, band_rows_); }
  Index most_rows() const { return band_rows_; }
  Index most_columns() const { return band_columns_; }

  /// Sheets change fastest. In token mixing they read the same cache lines, each a few bytes.
  Band operator[](Index at) const {
    const Index place = at / sheets_;
    return {at % sheets_, nth_range(place / pieces_, band_rows_, rows_),
            nth_range(place % pieces_, band_columns_, columns_)};
  }

  /// Where a tensor's rows start, and where a row's elements lie.
  Layout rows_of(const Layout& tensor) const { return outer_.of(tensor); }
  Layout row_of(const Layout& tensor) const {
    return JoinedAxes(tensor.shape, {first_row_axis_, tensor.shape.ndim()}, {&tensor}).of(tensor);
  }

 private:
  /// The most that a band has. Its rows are a multiple of `row_group`, unless they run out.
  struct Limits {
    Index rows;
    Index row_group;
    Index columns;
  };

  Bands(const Shape& shape, Index first_row_axis, const Limits& limits, Layouts layouts)
      : outer_(shape, {0, first_row_axis}, layouts), first_row_axis_(first_row_axis) {
    for (Index axis = first_row_axis; axis < shape.ndim(); ++axis) columns_ *= shape[axis];
    band_columns_ = lesser(columns_, limits.columns);
    pieces_ = ceil_div(columns_, band_columns_);
    band_rows_ =
        lesser(greater(band_elements / band_columns_ / limits.row_group, 1) * limits.row_group,
               limits.rows);
    if (outer_.extents().ndim() > 0) {
      if (outer_.extents().back() < band_rows_) outer_.end_with_longest();
      rows_ = outer_.extents().back();
      sheets_ = row_count(outer_.extents());
    }
    band_rows_ = lesser(band_rows_, rows_);
  }

  JoinedAxes outer_;
  Index first_row_axis_;
  Index sheets_ = 1;
  Index rows_ = 1;
  Index columns_ = 1;
  Index pieces_ = 1;  // of a row
  Index band_rows_ = 1;
  Index band_columns_ = 1;
};

/// Room for one band, for each worker.
template <class T>
class BandBuffers {
 public:
  BandBuffers() = default;
  BandBuffers(Workspace& work, const Bands& bands, int workers)
      : size_(round_up(bands.most_rows() * bands.most_columns(), cache_line)),
        data_(work.take<T>(size_ * workers)) {}

  Matrix<T> operator()(const Band& band, int worker) const {
    return {data_ + worker * size_, band.columns.size()};
  }

 private:
  Index size_ = 0;
  T* data_ = nullptr;
};

/// Where the bands of one tensor lie. A row consists of runs, each of evenly spaced elements.
template <class S>
class BandPlaces {
 public:
  BandPlaces(const Bands& bands, S* data, const Layout& layout) : data_(data) {
    if (data == nullptr) return;
    rows_ = bands.rows_of(layout);
    row_ = bands.row_of(layout);
    runs_ = row_count(row_.shape);
  }

  bool present() const { return data_ != nullptr; }
  bool has_adjacent_rows() const { return runs_ == 1 && last_stride(row_) == 1; }

  /// The band's first run.
  Matrix<S> operator[](const Band& band) const {
    const Matrix<S> sheet{data_ + row_offset(rows_, band.sheet), last_stride(rows_),
                          last_stride(row_)};
    return sheet.from(band.rows.begin, band.columns.begin);
  }

  /// Calls use(run of the band, its columns in the band). Only rows of one run are ever cut.
  template <std::invocable<Matrix<S>, Range> Use>
  void for_runs(const Band& band, const Use& use) const {
    const Index length = band.columns.size() / runs_;
    const Matrix<S> first = (*this)[band];
    for (Index run = 0; run < runs_; ++run) {
      use(Matrix<S>{first.data + row_offset(row_, run), first.row_stride, first.column_stride},
          Range{run * length, (run + 1) * length});
    }
  }

 private:
  S* data_;
  Layout rows_;
  Layout row_;
  Index runs_ = 0;
};

template <class From, class To>
void convert_band(Index rows, Index columns, Matrix<const From> from, Matrix<To> to,
                  bool accumulate) {
  const bool one_run = from.row_stride == columns * from.column_stride &&
                       to.row_stride == columns * to.column_stride;
  run_kernel(Convert<From, To>{one_run ? 1 : rows, one_run ? rows * columns : columns, from, to,
                               accumulate});
}

/// `copy_matrix`, with loops of its own for the short runs of token mixing, which would take less
/// time than the call of a kernel.
template <class S, Index Bytes = 32>
void copy_runs(Matrix<const S> from, Matrix<S> to, Index rows, Index columns) {
  const Index bytes = columns * bytes_of<S>;
  if constexpr (Bytes < greater(4, bytes_of<S>)) {
    copy_strided(from, to, rows, columns);
  } else if (from.column_stride != 1 || bytes > 2 * Bytes) {
    copy_matrix(from, to, rows, columns);
  } else if (bytes < Bytes) {
    copy_runs<S, Bytes / 2>(from, to, rows, columns);
  } else if (bytes == Bytes) {
    RANKOPS_UNROLL_BY_4
    for (Index row = 0; row < rows; ++row) std::memcpy(to.at(row), from.at(row), Bytes);
  } else {
    const Index last = columns - Bytes / bytes_of<S>;  // the two pieces may overlap
    for (Index row = 0; row < rows; ++row) {
      std::memcpy(to.at(row), from.at(row), Bytes);
      std::memcpy(to.at(row) + last, from.at(row) + last, Bytes);
    }
  }
}

template <class S>
class BandReader {
  using Real = Computed<S>;

 public:
  /// A tensor that is absent reads as `absent` everywhere.
  template <class T>
  BandReader(Workspace& work, const Bands& bands, int workers, const View<const T>& view,
             Real absent = 0)
      : places_(bands, stored(view.data()), layout_of(view)) {
    if (!places_.present()) {
      constant_ = work.take<Real>(bands.most_columns());
      std::fill_n(constant_, bands.most_columns(), absent);
      return;
    }
    if (!places_.has_adjacent_rows()) gathered_ = {work, bands, workers};
    if (HalfBits<S>) widened_ = {work, bands, workers};
  }

  Matrix<const Real> read(const Band& band, int worker) const {
    if (!places_.present()) return {constant_, 0};
    const Matrix<const S> rows = places_.has_adjacent_rows() ? places_[band] : gather(band, worker);
    if constexpr (HalfBits<S>) {
      const Matrix<Real> wide = widened_(band, worker);
      convert_band(band.rows.size(), band.columns.size(), rows, wide, false);
      return {wide.data, wide.row_stride};
    } else {
      return rows;
    }
  }

 private:
  Matrix<const S> gather(const Band& band, int worker) const {
    const Matrix<S> buffer = gathered_(band, worker);
    places_.for_runs(band, [&](Matrix<const S> run, Range columns) {
      copy_runs(run, buffer.from(0, columns.begin), band.rows.size(), columns.size());
    });
    return {buffer.data, buffer.row_stride};
  }

  BandPlaces<const S> places_;
  BandBuffers<S> gathered_;
  BandBuffers<Real> widened_;
  Real* constant_ = nullptr;
};

/// Write a band to `target`, and then `commit` it. That of an absent tensor is thrown away.
template <class S>
class BandWriter {
  using Real = Computed<S>;

 public:
  template <class T>
  BandWriter(Workspace& work, const Bands& bands, int workers, const Grad<T>& grad)
      : places_(bands, stored(grad.view().data()), layout_of(grad.view())),
        accumulate_(grad.accumulates()),
        buffered_(HalfBits<S> || accumulate_ || !places_.has_adjacent_rows()) {
    if (buffered_) buffers_ = {work, bands, workers};
  }

  Matrix<Real> target(const Band& band, int worker) const {
    if constexpr (!HalfBits<S>) {
      if (!buffered_) return places_[band];
    }
    return buffers_(band, worker);
  }

  void commit(const Band& band, int worker) const {
    if (!buffered_ || !places_.present()) return;
    const Matrix<Real> buffer = buffers_(band, worker);
    places_.for_runs(band, [&](Matrix<S> run, Range columns) {
      convert_band<Real, S>(band.rows.size(), columns.size(),
                            {buffer.at(0, columns.begin), buffer.row_stride}, run, accumulate_);
    });
  }

 private:
  BandPlaces<S> places_;
  BandBuffers<Real> buffers_;
  bool accumulate_;
  bool buffered_;
};

}  // namespace rankops::detail
