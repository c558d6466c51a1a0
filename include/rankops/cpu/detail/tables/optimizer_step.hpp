// The sink that applies each sum to its row at once, so that no gradient is ever stored.
#pragma once

#include "rankops/cpu/detail/tables/sum_groups.hpp"
#include "rankops/ops/step_settings.hpp"

namespace rankops::detail {

/// Says where the weights and the state of a group's row lie. They need not be one tensor.
template <class Locator, class S>
concept TrainedRowLocator = requires(const Locator& locator, Index row) {
  { locator(row) } -> std::same_as<TrainedRow<S>>;
  { locator.strides() } -> std::same_as<TrainedStrides>;
};

/// The `TrainedRowLocator` of a table of any shape, and of a state that has its `state_shape`.
template <class T>
class TensorRows {
 public:
  TensorRows(const View<T>& table, const View<SumType<T>>& state, Index start_index)
      : weights_(stored(table.data())),
        layout_(&layout_of(table)),
        row_stride_(row_stride(*layout_)),
        start_index_(start_index),
        strides_{.weight = last_stride(*layout_)} {
    if (state.size() == 0) return;
    state_ = state.data();
    state_stride_ = state.stride(0);
    if (state.ndim() > 1) strides_.state = state.stride(state.ndim() - 1);
    if (state.ndim() > 2) strides_.between_states = state.stride(1);
  }

  TrainedRow<Stored<T>> operator()(Index row) const {
    return {weights_ + (row_stride_ ? row * *row_stride_ : row_offset(*layout_, row)),
            state_ + row * state_stride_, start_index_ + row};
  }

  TrainedStrides strides() const { return strides_; }

 private:
  Stored<T>* weights_;
  const Layout* layout_;
  std::optional<Index> row_stride_;
  SumType<T>* state_ = nullptr;
  Index state_stride_ = 0;
  Index start_index_;
  TrainedStrides strides_;
};

/// A sum is kept in `Computed<S>`, and never rounded to 16 bits.
template <KnownOptimizer Optimizer, class S, TrainedRowLocator<S> Locator>
class OptimizerStep {
  using Real = Computed<S>;

 public:
  static constexpr Index write_cost = 4;  // a row and its state are both read and written

  /// Takes the scratch for up to `most_groups`: room for one sum on each thread.
  OptimizerStep(Workspace& work, const StepSettings<Optimizer, Real>& settings,
                const Locator& locator, Index most_groups, Index columns)
      : locator_(locator),
        rule_(settings.rule()),
        stochastic_(settings.rounding == Rounding::stochastic),
        step_key_(settings.step_key()),
        sum_length_(round_up(greater(columns, 1), sum_unit)),
        sums_(work.take<Real>(lesser(work.threads(), most_groups) * sum_length_)) {}

  void begin(Workspace& /*work*/, const RowGroups& /*groups*/) const {}

  template <class U>
  void take(const GroupedTerms<U>& grouped, Range part, int worker) const {
    const Locator locator = locator_;
    const RowGroups groups = grouped.groups;
    TrainedRow<S> rows[located_rows + trained_rows_ahead];
    StepRows<Optimizer, S, U> job{.columns = grouped.columns,
                                  .rows = rows,
                                  .strides = locator.strides(),
                                  .sum = sums_ + worker * sum_length_,
                                  .rule = rule_,
                                  .stochastic = stochastic_,
                                  .step_key = step_key_};
    for (Index first = part.begin; first < part.end; first += located_rows) {
      job.count = lesser(located_rows, part.end - first);
      job.known = lesser(located_rows + trained_rows_ahead, part.end - first);
      for (Index at = 0, known = job.known; at < known; ++at) {
        rows[at] = locator(groups.rows != nullptr ? groups.rows[first + at] : first + at);
      }
      if (groups.starts != nullptr) {
        job.terms = {grouped.terms, groups.starts + first, groups.members, grouped.weights,
                     groups.starts[part.end] - 1};
      } else {
        job.terms = {grouped.terms.from(first, 0), counting.values, counting.values, nullptr,
                     job.known - 1};
      }
      run_kernel(job);
    }
  }

 private:
  static constexpr Index sum_unit = 4096;  // so that tables of all usual widths take equal scratch

  Locator locator_;
  StepRule<Optimizer, Real> rule_;
  bool stochastic_;
  std::uint32_t step_key_;
  Index sum_length_;
  Real* sums_;
};

}  // namespace rankops::detail
