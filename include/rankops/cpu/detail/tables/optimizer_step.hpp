// The sink that applies each sum to its row at once, so that no gradient is ever stored.
#pragma once

#include "rankops/cpu/detail/tables/sum_groups.hpp"
#include "rankops/ops/step_settings.hpp"

namespace rankops::detail::inline RANKOPS_ISA {

/// Says where the weights and the state of a group's row lie. They need not be one tensor.
template <class Locator, class S>
concept RowLocator = requires(const Locator& locator, Index row) {
  { locator(row) } -> std::same_as<TrainedRow<S>>;
  { locator.strides() } -> std::same_as<TrainedStrides>;
};

/// The `RowLocator` of a table of any shape, and of a state that has its `state_shape`.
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

/// Each worker sums a few groups into a tile that stays in its first cache, and steps their rows.
/// The sums are those of `SparseGradient`, from the same kernel, but never rounded to 16 bits.
template <KnownOptimizer Optimizer, class S, RowLocator<S> Locator>
class OptimizerStep {
  using Real = Computed<S>;

 public:
  static constexpr Index write_cost = 4;

  /// Takes the scratch for up to `most_groups`.
  OptimizerStep(Workspace& work, const StepSettings<Optimizer, Real>& settings,
                const Locator& locator, Index most_groups, Index columns)
      : locator_(locator),
        job_{.columns = columns,
             .strides = locator.strides(),
             .rule = settings.rule(),
             .stochastic = settings.rounding == Rounding::stochastic,
             .step_key = settings.step_key()},
        tile_length_(round_up(greater(tile_bytes / bytes_of<Real>, columns), cache_line)),
        tiles_(work.take<Real>(lesser(work.threads(), most_groups) * tile_length_)) {}

  void begin(Workspace& /*work*/, const RowGroups& /*groups*/) const {}

  template <class U>
  void take(const GroupedTerms<U>& grouped, Range part, int worker) const {
    const Locator locator = locator_;
    const Index* const numbers = grouped.groups.rows;
    const Index tile_rows = lesser(tile_length_ / job_.columns, most_tile_rows);
    TrainedRow<S> rows[most_tile_rows + trained_rows_ahead];
    StepRows<Optimizer, S> job = job_;
    job.rows = rows;
    for (Index first = part.begin; first < part.end; first += tile_rows) {
      job.count = lesser(tile_rows, part.end - first);
      job.known = lesser(tile_rows + trained_rows_ahead, part.end - first);
      for (Index at = 0, known = job.known; at < known; ++at) {
        rows[at] = locator(numbers != nullptr ? numbers[first + at] : first + at);
      }
      job.gradients = sums_of(grouped, {first, first + job.count}, part.end, worker);
      run_kernel(job);
    }
  }

 private:
  static constexpr Index tile_bytes = 16384;
  static constexpr Index most_tile_rows = 256;

  /// A group of one term is its own sum, and is read where it lies if its type and layout allow.
  template <class U>
  Rows<const Real> sums_of(const GroupedTerms<U>& grouped, Range part, Index next_end,
                           int worker) const {
    const Matrix<Real> tile{tiles_ + worker * tile_length_, job_.columns};
    if (grouped.groups.starts != nullptr) {
      grouped.write_sums(part, next_end, tile);
      return {tile.data, tile.row_stride};
    }
    const Matrix<const U> terms = grouped.terms.from(part.begin, 0);
    if constexpr (std::same_as<U, Real>) {
      if (terms.column_stride == 1) return {terms.data, terms.row_stride};
    }
    run_kernel(Convert<U, Real>{part.size(), job_.columns, terms, tile});
    return {tile.data, tile.row_stride};
  }

  Locator locator_;
  StepRows<Optimizer, S> job_;
  Index tile_length_;
  Real* tiles_;
};

}  // namespace rankops::detail::inline RANKOPS_ISA
