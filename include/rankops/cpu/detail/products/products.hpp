// What the drivers of matrix products share: their operands as kernels take them, and scratch.
#pragma once

#include "rankops/cpu/detail/tensors/staging.hpp"

namespace rankops::detail {

/// Buffers of one size, one for each worker.
template <class T>
class WorkerBuffers {
 public:
  WorkerBuffers(Workspace& work, int workers, Index size)
      : size_(round_up(size, cache_line / bytes_of<T>)), data_(work.take<T>(workers * size_)) {}

  T* operator[](int worker) const { return data_ + worker * size_; }

 private:
  Index size_;
  T* data_;
};

/// Matrices of one shape, such as the slots of a tensor, that lie `stride` apart.
template <class S>
struct Matrices {
  Matrix<S> first{};
  Index stride = 0;

  Matrix<S> operator[](Index at) const {
    return {first.data + at * stride, first.row_stride, first.column_stride};
  }

  /// For matrices whose rows have adjacent elements.
  AdjacentRows<S> rows_of(Index at) const { return {first.data + at * stride, first.row_stride}; }

  Matrices transposed() const {
    return {{first.data, first.column_stride, first.row_stride}, stride};
  }
};

/// The slots of a view of three axes, or the blocks of `block_rows` rows of a view of two.
template <class T>
Matrices<StoredAs<T>> matrices_of(const View<T>& view, Index block_rows = 1) {
  if (!view.present()) return {};
  const int axes = view.shape().ndim();
  return {{stored(view.data()), view.stride(axes - 2), last_stride(layout_of(view))},
          view.stride(0) * block_rows};
}

/// An input whose rows have adjacent elements, copied only if the user's do not.
template <class T>
Matrices<const Stored<T>> read_rows(Workspace& work, const View<const T>& view) {
  return matrices_of(staged_input<T>(work, view, Need::unit_stride));
}

/// Weights are also read in place if it is their columns that have adjacent elements.
template <class T>
Matrices<const Stored<T>> read_weights(Workspace& work, const View<const T>& view,
                                       Index block_rows = 1) {
  const bool by_columns = view.size() > 0 && view.stride(view.shape().ndim() - 2) == 1;
  return matrices_of(by_columns ? view : staged_input<T>(work, view, Need::unit_stride),
                     block_rows);
}

/// What the products of a backward pass read in place of grad_output. Behind a ReLU that is a gated
/// copy of a few rows, which stays in the worker's cache while they use it.
template <class S>
class ReluGate {
 public:
  ReluGate(Workspace& work, Activation activation, int workers, Index most_rows, Index columns)
      : open_(activation == Activation::none || columns == 0),
        columns_(columns),
        copies_(work, workers, open_ ? 0 : most_rows * columns) {}

  bool is_open() const { return open_; }

  /// Returns `rows` of each of `count` matrices, as their first rows.
  Matrices<const S> pass(const Matrices<const S>& grad, const Matrices<const S>& output,
                         Range matrices, Range rows, int worker) const {
    if (open_) return {grad[matrices.begin].from(rows.begin, 0), grad.stride};
    const Index size = rows.size() * columns_;
    for (Index at = matrices.begin; at < matrices.end; ++at) {
      copy(grad.rows_of(at), output.rows_of(at), rows,
           copies_[worker] + (at - matrices.begin) * size);
    }
    return {{copies_[worker], columns_}, size};
  }

  /// The same for rows that are picked by an index.
  AdjacentRows<const S> pass(const AdjacentRows<const S>& grad, const AdjacentRows<const S>& output,
                             Range rows, int worker) const {
    if (open_) return grad.from(rows.begin, 0);
    copy(grad, output, rows, copies_[worker]);
    return {copies_[worker], columns_};
  }

 private:
  void copy(const AdjacentRows<const S>& grad, const AdjacentRows<const S>& output, Range rows,
            S* to) const {
    if (rows.size() == 0) return;
    run_kernel(GateRows<S>{rows.size(), columns_, grad.from(rows.begin, 0),
                           output.from(rows.begin, 0), to});
  }

  bool open_;
  Index columns_;
  WorkerBuffers<S> copies_;
};

/// The forward pass's output, if a backward pass needs it.
template <class Args>
auto needed_output(const Args& args) {
  return args.activation == Activation::none ? decltype(args.output){} : args.output;
}

/// Whether a call's tensors are too large to be in the cache, so that its kernels should prefetch.
template <class... T>
bool is_cold(const View<T>&... tensors) {
  return (... + (static_cast<double>(tensors.size()) * sizeof(T))) >= least_cold_bytes;
}

/// Whether `rows` rows go through B quicker as dot products than by transposing it.
template <class S>
constexpr bool suits_dots(const Matrix<S>& b, Index rows, Index terms, Index columns) {
  if (terms == 1 && columns == 1) return true;
  return b.row_stride == 1 && terms >= least_dot_terms &&
         (columns < dot_columns || rows <= (terms - least_dot_terms) / dot_terms_per_row);
}

/// Rows and columns of one of an output's matrices.
struct Part {
  Index matrix = 0;
  Range rows{};
  Range columns{};
};

/// An output that tasks sum a part at a time: in place if it holds rows of sums, and otherwise in
/// the worker's buffer, from which each part is rounded once.
template <RealElement T>
class ProductOutput {
 public:
  using Sum = SumType<T>;

  /// Whether the parts of this view pass through buffers.
  static bool is_staged(const View<T>& view) {
    return view.size() > 0 && (!std::same_as<T, Sum> || last_stride(layout_of(view)) != 1);
  }

  ProductOutput(Workspace& work, const Grad<T>& target, int workers, Index part_size,
                Index block_rows = 1)
      : present_(target.view().size() > 0),
        staged_(is_staged(target.view())),
        accumulate_(target.accumulates()),
        matrices_(matrices_of(target.view(), block_rows)),
        buffers_(work, workers, staged_ ? part_size : 0) {}

  bool present() const { return present_; }
  bool staged() const { return staged_; }

  /// Whether the kernel has to add to the sums.
  bool accumulates() const { return accumulate_ && !staged_; }

  /// How far the sums of the same part of the next matrix lie after these.
  Index step_from(const Part& part) const {
    return staged_ ? part.rows.size() * part.columns.size() : matrices_.stride;
  }

  AdjacentRows<Sum> sums(const Part& part, int worker) const {
    if constexpr (std::same_as<T, Sum>) {
      if (!staged_) return {target_of(part).data, matrices_.first.row_stride};
    }
    return {buffers_[worker], part.columns.size()};
  }

  /// Ends the work on a part, and on the same part of the matrices after it, `count` in all.
  void commit(Part part, int worker, Index count = 1) const {
    for (Index at = 0; staged_ && at < count; ++at, ++part.matrix) {
      write(part, {buffers_[worker] + at * step_from(part), part.columns.size()});
    }
  }

  /// Takes a part's sums from elsewhere.
  void write(const Part& part, const Matrix<const Sum>& sums) const {
    const Index rows = part.rows.size();
    const Index columns = part.columns.size();
    if constexpr (std::same_as<T, Sum>) {
      if (!accumulate_) return copy_matrix(sums, target_of(part), rows, columns);
    }
    run_kernel(Convert<Sum, Stored<T>>{rows, columns, sums, target_of(part), accumulate_});
  }

 private:
  Matrix<Stored<T>> target_of(const Part& part) const {
    return matrices_[part.matrix].from(part.rows.begin, part.columns.begin);
  }

  bool present_;
  bool staged_;
  bool accumulate_;
  Matrices<Stored<T>> matrices_;
  WorkerBuffers<Sum> buffers_;
};

}  // namespace rankops::detail
