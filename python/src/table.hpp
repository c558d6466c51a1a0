// A keyed table as Python holds it, by a handle.
#pragma once

#include <mutex>
#include <rankops/cpu/detail/keyed/any_table.hpp>

#include "names.hpp"
#include "process_group.hpp"

namespace rankops_torch {

using rankops::detail::AnyKeyedTable;
using rankops::detail::AnyPulled;

/// The rank whose keys something holds, and the number of ranks.
using Share = rankops::detail::Placement;

/// Copies of the keys, rows and idle steps, and of the waiting keys, counts and idle steps.
using Contents = TensorList;

struct OptimizerState {
  Tensor keys;
  Tensor state;
  Index steps = 0;
  Share share;
};

/// Use it only while a `Turn` holds it, because calls release the GIL.
class Table {
 public:
  Table(ScalarType type, const rankops::KeyedTableOptions& options);

  AnyKeyedTable& rows() { return rows_; }
  ScalarType type() const { return type_; }

  /// The table for anything that makes, steps, drops or stores rows.
  AnyKeyedTable& resumed();

  Contents contents() const;
  OptimizerState optimizer_state() const;

  /// A table with those of the keys that are `own`, the type of these rows, and no optimiser state.
  AnyKeyedTable filled(const Contents& contents, std::uint64_t seed, Share stored, Share own) const;

  /// Takes such a table. As in PyTorch, loading weights leaves the optimiser's state as it is.
  void replace(AnyKeyedTable rows, ScalarType type, OptimizerState state);

  /// The state takes effect when training goes on, because its rows may be loaded after it.
  void load_state(OptimizerState state) { loaded_state_ = std::move(state); }

  /// Starts the state of another optimiser, at step 0.
  void restart(const std::string& optimizer);

  /// Memory for a pull. Two take turns, since a gradient may last beyond the next forward pass.
  std::shared_ptr<AnyPulled> unused_pull();

  /// The pull whose own `grad_rows` these are, if it can still be pushed.
  std::shared_ptr<AnyPulled> pull_of(const Tensor& gradient, Share caller) const;

 private:
  friend class Turn;

  AnyKeyedTable rebuilt(const std::string& optimizer, Index steps) const;

  std::mutex mutex_;
  ScalarType type_;
  AnyKeyedTable rows_;
  std::optional<OptimizerState> loaded_state_;
  std::array<std::shared_ptr<AnyPulled>, 2> pulls_;
};

/// Holds the tables of these handles for the calling thread.
class Turn {
 public:
  explicit Turn(const TensorList& handles) {
    for (const Tensor& handle : handles) tables_.push_back(&held_by<Table>(handle));
    std::vector<Table*> ordered = tables_;  // so that two threads cannot wait for each other
    std::ranges::sort(ordered);
    ordered.erase(std::unique(ordered.begin(), ordered.end()), ordered.end());
    for (Table* const table : ordered) locks_.emplace_back(table->mutex_);
  }

  Table& operator[](std::size_t place) const { return *tables_.at(place); }

  /// The first table.
  Table* operator->() const { return tables_.at(0); }

 private:
  std::vector<Table*> tables_;
  std::vector<std::unique_lock<std::mutex>> locks_;
};

inline rankops::IndexView<> keys_of(const Tensor& keys) {
  return HostTensors<float>("rankops_torch", keys).indices("keys", keys);
}

/// Tensors over a pull's keys and its `grad_rows`, which keep the pull from being used again.
inline std::pair<Tensor, Tensor> gradient_of(const std::shared_ptr<AnyPulled>& pull,
                                             ScalarType type) {
  return {tensor_over(pull->keys().data(), pull->keys().shape(), ScalarType::Long, pull),
          tensor_over(pull->grad_rows<float>().data(), pull->shape(), sum_type(type), pull)};
}

}  // namespace rankops_torch
