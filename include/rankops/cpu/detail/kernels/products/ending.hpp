// The one way from a product's finished sums to its output, and its mirror in a backward pass.
#pragma once

#include "rankops/cpu/detail/kernels/abreast.hpp"
#include "rankops/cpu/detail/kernels/products/lookahead.hpp"

namespace rankops::detail {

/// Matrices of one shape, such as the slots of a tensor, that lie `stride` apart.
template <class S>
struct Matrices {
  Matrix<S> first{};
  Index stride = 0;

  RANKOPS_PER_ISA bool present() const { return first.data != nullptr; }

  RANKOPS_PER_ISA Matrix<S> operator[](Index at) const {
    return {first.data + at * stride, first.row_stride, first.column_stride};
  }

  /// For matrices whose rows have adjacent elements.
  AdjacentRows<S> rows_of(Index at) const { return {first.data + at * stride, first.row_stride}; }

  Matrices transposed() const {
    return {{first.data, first.column_stride, first.row_stride}, stride};
  }
};

/// output = activation(sums) · gate + residual, rounded once, for the whole of one output. What is
/// not present is left out.
template <class S>
struct Ending {
  Activation activation = Activation::none;
  Matrices<S> pre_activation{};
  Matrices<const S> gate{};
  Matrices<const S> residual{};
  Matrices<S> output{};     // not present if the sums lie in the output already
  bool accumulate = false;  // whether `output` is added to
};

/// Where in an output some sums belong. Without an ending they are only a part of its sums.
template <class S>
struct Destination {
  const Ending<S>* ending = nullptr;
  Index matrix = 0;
  Index row = 0;
  Index column = 0;

  RANKOPS_PER_ISA Destination from(Index matrices, Index rows, Index columns) const {
    return {ending, matrix + matrices, row + rows, column + columns};
  }
};

/// Ends sums that several jobs have added up, and overwrites them.
template <class S>
struct Finish {
  Index rows = 0;
  Index columns = 0;
  AdjacentRows<Computed<S>> sums{};
  Destination<S> destination{};
};

/// Writes rows of the gradient before an activation side by side, from that after it.
template <class S>
struct DifferentiateRows {
  Index rows = 0;
  Index columns = 0;
  Activation activation = Activation::none;
  AdjacentRows<const S> grad{};
  AdjacentRows<const S> kept{};
  S* target = nullptr;
};

inline namespace RANKOPS_ISA {

/// The part of an ending that a product kernel does in its registers, as it stores its sums.
struct Store {
  bool accumulate;
  bool rectify;

  /// load_c() returns what C holds now in the place of `sums`.
  template <class L, class LoadC>
  [[gnu::always_inline]] typename L::Vector operator()(L /*lanes*/, typename L::Vector sums,
                                                       const LoadC& load_c) const {
    if (accumulate) sums += load_c();
    return rectify ? ReluRule::value<L>(sums) : sums;
  }
};

template <class T>
[[gnu::noinline]] void activate(Activation activation, AdjacentRows<T> sums, Index rows,
                                Index columns) {
  const bool one_run = sums.is_one_run(columns);
  with_rule(activation, [=]<class Rule>(Rule) {
    if constexpr (Rule::kept != Kept::nothing) {
      for (Index row = 0; row < (one_run ? 1 : rows); ++row) {
        across_for_rule<Rule, T>(
            one_run ? rows * columns : columns,
            [own = sums[row]]<class L>(L lanes, Index at) __attribute__((always_inline)) {
              lanes.store(own + at, Rule::template value<L>(lanes.load(own + at)));
            });
      }
    }
  });
}

/// Ends blocks of sums, while they are in the first cache. L rounds them.
template <class L, class S>
class Finisher {
  using T = Computed<S>;

 public:
  /// `by_kernel` says that the sums come from a kernel, which is given `store(...)`.
  [[gnu::always_inline]] Finisher(const Ending<S>* ending, bool by_kernel) {
    if (ending == nullptr) return;
    rectify_ = by_kernel && tiles_rectify(ending->activation, ending->pre_activation.present());
    activate_ = ending->activation != Activation::none && !rectify_;
    staged_ = ending->output.present();
    any_ = activate_ || staged_ || ending->pre_activation.present() || ending->gate.present() ||
           ending->residual.present();
  }

  /// Whether the kernel leaves it anything to do.
  bool has_work() const { return any_; }

  /// Whether the sums lie in a buffer, which is free again once they are ended.
  bool is_staged() const { return staged_; }

  Store store(bool accumulate, bool last_terms) const {
    return {accumulate, rectify_ && last_terms};
  }

  /// Lists the memory beside the sums that ending a block will touch, for its tiles to prefetch.
  static void list_operands(const Finish<S>& block, Lookahead& list) {
    const Destination<S>& to = block.destination;
    const auto add = [&]<class E>(const Matrices<E>& all) {
      if (!all.present() || all.first.column_stride != 1 || list.is_full()) return;
      const Matrix<E> own = all[to.matrix].from(to.row, to.column);
      list.add<S>({own.data, own.row_stride}, block.rows, block.columns);
    };
    add(to.ending->pre_activation);
    add(to.ending->gate);
    add(to.ending->residual);
    add(to.ending->output);
  }

  [[gnu::always_inline]] void operator()(const Finish<S>& block) const {
    if (any_) finish(block);
  }

 private:
  [[gnu::noinline]] void finish(const Finish<S>& block) const {
    const Destination<S>& to = block.destination;
    const Ending<S>& ending = *to.ending;
    const auto own = [&]<class E>(const Matrices<E>& all) {
      return all.present() ? all[to.matrix].from(to.row, to.column) : Matrix<E>{};
    };
    if (ending.pre_activation.present()) round_into(own(ending.pre_activation), false, block);
    if (activate_) activate(ending.activation, block.sums, block.rows, block.columns);
    if constexpr (std::same_as<S, float>) {
      if (ending.gate.present() || ending.residual.present()) {
        combine(own(ending.gate), own(ending.residual), block);
      }
    }
    if (staged_) round_into(own(ending.output), ending.accumulate, block);
  }

  [[gnu::noinline]] static void round_into(const Matrix<S> target, bool accumulate,
                                           const Finish<S>& block) {
    const bool adjacent = target.column_stride == 1;
    const bool one_run =
        adjacent && target.row_stride == block.columns && block.sums.is_one_run(block.columns);
    const Index columns = one_run ? block.rows * block.columns : block.columns;
    for (Index row = 0; row < (one_run ? 1 : block.rows); ++row) {
      const T* const sums = block.sums[row];
      S* const first = target.at(row);
      const auto step = [=]<class Any>(Any lanes, Index at) __attribute__((always_inline)) {
        S* const out = first + (Any::width > 1 ? at : at * target.column_stride);
        const auto sum = lanes.load(sums + at);
        lanes.store(out, accumulate ? lanes.load(out) + sum : sum);
      };
      adjacent ? in_vectors<L>(columns, step) : in_vectors<Scalar<T>>(columns, step);
    }
  }

  static void combine(const Matrix<const S> gate, const Matrix<const S> residual,
                      const Finish<S>& block) {
    const bool adjacent = gate.column_stride == 1 && residual.column_stride == 1;
    for (Index row = 0; row < block.rows; ++row) {
      const auto step = [=, sums = block.sums[row]]<class Any>(
                            Any lanes, Index at) __attribute__((always_inline)) {
        const auto load_or = [&](const Matrix<const S>& from, T absent) {
          return from.data != nullptr ? lanes.load(element<Any>(from, row, at))
                                      : Any::splat(absent);
        };
        lanes.store(sums + at, Any::multiply_add(lanes.load(sums + at), load_or(gate, 1),
                                                 load_or(residual, -T{0})));
      };
      across_row<T>(block.columns, adjacent, step);
    }
  }

  bool rectify_ = false;
  bool activate_ = false;
  bool staged_ = false;
  bool any_ = false;
};

template <class S>
void execute(const DifferentiateRows<S>& shared_job) {
  const DifferentiateRows<S> job = shared_job;
  const bool one_run = job.grad.is_one_run(job.columns) && job.kept.is_one_run(job.columns);
  with_rule(job.activation, [=]<class Rule>(Rule) {
    if constexpr (Rule::kept != Kept::nothing) {
      for (Index row = 0; row < (one_run ? 1 : job.rows); ++row) {
        const S* const grad = job.grad[row];
        const S* const kept = job.kept[row];
        S* const target = job.target + row * job.columns;
        across_for_rule<Rule, Computed<S>>(
            one_run ? job.rows * job.columns : job.columns,
            [=]<class L>(L lanes, Index at) __attribute__((always_inline)) {
              lanes.store(target + at,
                          Rule::template gradient<L>(lanes.load(grad + at), lanes.load(kept + at)));
            });
      }
    }
  });
}

}  // namespace
}  // namespace rankops::detail
