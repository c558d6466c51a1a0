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

/// The gradient of the sums, which the products of a backward pass read. Behind an activation it is
/// worked out for a few rows at a time, which stay in the worker's cache while they are used.
template <class S>
class SumGradients {
 public:
  SumGradients(Workspace& work, Activation activation, int workers, Index most_rows, Index columns)
      : activation_(columns > 0 ? activation : Activation::none),
        columns_(columns),
        copies_(work, workers, are_copies() ? most_rows * columns : 0) {}

  /// If not, they are grad_output itself.
  bool are_copies() const { return activation_ != Activation::none; }

  /// Returns `rows` of each of the `matrices`, as their first rows.
  Matrices<const S> of(const Matrices<const S>& grad, const Matrices<const S>& kept, Range matrices,
                       Range rows, int worker) const {
    if (!are_copies()) return {grad[matrices.begin].from(rows.begin, 0), grad.stride};
    const Index size = rows.size() * columns_;
    for (Index at = matrices.begin; at < matrices.end; ++at) {
      write(grad.rows_of(at), kept.rows_of(at), rows,
            copies_[worker] + (at - matrices.begin) * size);
    }
    return {{copies_[worker], columns_}, size};
  }

  /// The same for rows that are picked by an index.
  AdjacentRows<const S> of(const AdjacentRows<const S>& grad, const AdjacentRows<const S>& kept,
                           Range rows, int worker) const {
    if (!are_copies()) return grad.from(rows.begin, 0);
    write(grad, kept, rows, copies_[worker]);
    return {copies_[worker], columns_};
  }

 private:
  void write(const AdjacentRows<const S>& grad, const AdjacentRows<const S>& kept, Range rows,
             S* to) const {
    if (rows.size() == 0) return;
    run_kernel(DifferentiateRows<S>{rows.size(), columns_, activation_, grad.from(rows.begin, 0),
                                    kept.from(rows.begin, 0), to});
  }

  Activation activation_;
  Index columns_;
  WorkerBuffers<S> copies_;
};

/// Whether a call's tensors are too large to be in the cache, so that its kernels should prefetch.
template <class... T>
bool is_cold(const View<T>&... tensors) {
  return (... + (static_cast<double>(tensors.size()) * sizeof(T))) >= least_cold_bytes;
}

/// The ending of a forward pass, but for its output.
template <class Args>
auto ending_of(const Args& args) {
  const auto pre_activation = matrices_of(args.pre_activation);
  return Ending<std::remove_pointer_t<decltype(pre_activation.first.data)>>{args.activation,
                                                                            pre_activation};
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
                const Ending<Stored<T>>& ending = {}, Index block_rows = 1)
      : present_(target.view().size() > 0),
        staged_(is_staged(target.view())),
        from_elsewhere_(ending),
        buffers_(work, workers, staged_ ? part_size : 0) {
    from_elsewhere_.output = matrices_of(target.view(), block_rows);
    from_elsewhere_.accumulate = target.accumulates();
    ending_ = staged_ ? from_elsewhere_ : ending;
  }

  bool present() const { return present_; }
  bool staged() const { return staged_; }

  /// Whether the kernel has to add to the sums.
  bool accumulates() const { return from_elsewhere_.accumulate && !staged_; }

  /// How far the sums of the same part of the next matrix lie after these.
  Index step_from(const Part& part) const {
    return staged_ ? part.rows.size() * part.columns.size() : from_elsewhere_.output.stride;
  }

  AdjacentRows<Sum> sums(const Part& part, int worker) const {
    if constexpr (std::same_as<T, Sum>) {
      if (!staged_) {
        return from_elsewhere_.output.rows_of(part.matrix)
            .from(part.rows.begin, part.columns.begin);
      }
    }
    return {buffers_[worker], part.columns.size()};
  }

  /// For a job that completes a part's sums, and so ends them itself.
  Destination<Stored<T>> destination(const Part& part) const {
    return {&ending_, part.matrix, part.rows.begin, part.columns.begin};
  }

  /// Ends a part that several jobs have summed, and the same part of the matrices after it, `count`
  /// in all.
  void finish(Part part, int worker, Index count = 1) const {
    if (!staged_ && ending_.activation == Activation::none && !ending_.pre_activation.present()) {
      return;
    }
    for (Index at = 0; at < count; ++at) {
      run_kernel(Finish<Stored<T>>{part.rows.size(), part.columns.size(),
                                   sums(part, worker).from(0, at * step_from(part)),
                                   destination(part).from(at, 0, 0)});
    }
  }

  /// Ends a part whose sums lie elsewhere, and overwrites them.
  void finish(const Part& part, const AdjacentRows<Sum>& its_sums) const {
    run_kernel(
        Finish<Stored<T>>{part.rows.size(),
                          part.columns.size(),
                          its_sums,
                          {&from_elsewhere_, part.matrix, part.rows.begin, part.columns.begin}});
  }

 private:
  bool present_;
  bool staged_;
  Ending<Stored<T>> from_elsewhere_;  // always writes the output
  Ending<Stored<T>> ending_;
  WorkerBuffers<Sum> buffers_;
};

}  // namespace rankops::detail
