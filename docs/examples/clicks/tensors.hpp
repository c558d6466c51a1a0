// Tensors that own the machine's memory: the model's parameters, and a click log.
#pragma once

#include <array>
#include <cmath>
#include <numbers>
#include <random>
#include <vector>

#include "click_log.hpp"

#if defined(CLICKS_ON_CUDA)
#include "cuda_machine.cuh"
#else
#include "cpu_machine.hpp"
#endif

namespace clicks {

using rankops::Index;
using rankops::Shape;

template <class T>
using View = rankops::View<T, Machine::Space>;

template <class T>
class Tensor {
 public:
  explicit Tensor(Machine& machine) : machine_(machine) {}

  /// Zeros, unless there are `values`.
  Tensor(Machine& machine, const Shape& shape, std::vector<T> values = {}) : machine_(machine) {
    values.resize(static_cast<std::size_t>(resized(shape).size()));
    assign(values);
  }

  /// Keeps its memory from batch to batch, but not its values.
  View<T> resized(const Shape& shape) {
    const auto bytes = static_cast<std::size_t>(View<T>(nullptr, shape).size()) * sizeof(T);
    if (bytes > capacity_) {
      memory_ = machine_.allocate(bytes);
      capacity_ = bytes;
    }
    return view_ = View<T>(static_cast<T*>(memory_.get()), shape);
  }

  const View<T>& view() const { return view_; }

  void assign(const std::vector<T>& values) const {
    machine_.copy(view_.data(), values.data(), values.size() * sizeof(T));
  }

  std::vector<T> values() const {
    std::vector<T> values(static_cast<std::size_t>(view_.size()));
    machine_.copy(values.data(), view_.data(), values.size() * sizeof(T));
    return values;
  }

 private:
  Machine& machine_;
  std::shared_ptr<void> memory_;
  std::size_t capacity_ = 0;
  View<T> view_;
};

/// N(0, 0.1²), from the element's place in the unsharded model alone.
inline double first_value(Index parameter, Index element) {
  std::seed_seq seed{parameter, element};
  std::array<std::uint32_t, 2> bits{};
  seed.generate(bits.begin(), bits.end());
  const double radius = std::sqrt(-2 * std::log((bits[0] + 1.0) / 0x1p32));
  return 0.1 * radius * std::cos(2 * std::numbers::pi * bits[1] / 0x1p32);
}

/// Fills a shard of a parameter. `global_index` maps its elements to the whole parameter's.
template <class T, std::invocable<Index> GlobalIndex>
void randomise(const Tensor<T>& shard, Index parameter, const GlobalIndex& global_index) {
  std::vector<T> values;
  for (Index at = 0; at < shard.view().size(); ++at) {
    values.emplace_back(static_cast<rankops::SumType<T>>(first_value(parameter, global_index(at))));
  }
  shard.assign(values);
}

using Optimizer = rankops::Adagrad;

/// A dense layer's weights or bias.
template <class T>
struct Parameter {
  Parameter(Machine& machine, const Shape& shape)
      : value(machine, shape),
        grad(machine, shape),
        state(machine, rankops::state_shape(Optimizer(), shape)) {}

  Tensor<T> value;
  Tensor<T> grad;
  Tensor<T> state;
};

/// One batch of a log.
template <class T>
struct Items {
  Index count;
  View<const std::int32_t> page;
  View<const std::int32_t> position;
  View<const std::int32_t> ids;  // [2, N]
  View<const T> click;
  View<const T> history;
  View<const std::int32_t> history_lod;
};

/// A whole log in the machine's memory, so that a step copies nothing to it.
template <class T>
class Log {
 public:
  Log(Machine& machine, const ClickLog& log)
      : page_(machine, {log.page.size()}, log.page),
        position_(machine, {log.page.size()}, log.position),
        ids_(machine, {log.page.size(), 2}, log.ids),
        history_lod_(machine, {log.history_lod.size()}, log.history_lod),
        click_(machine, {log.page.size()}, {log.click.begin(), log.click.end()}),
        history_(machine, {log.history.size() / 2, 2}, {log.history.begin(), log.history.end()}) {}

  Items<T> operator[](const Batch& batch) const {
    const auto rows = [&](const auto& all) { return all.view().sliced(0, batch.begin, batch.end); };
    return {batch.rows(),
            rows(page_),
            rows(position_),
            rows(ids_).transposed(),
            rows(click_),
            history_.view().sliced(0, batch.history_begin, batch.history_end),
            history_lod_.view().sliced(0, batch.begin, batch.end + 1)};
  }

 private:
  Tensor<std::int32_t> page_, position_, ids_, history_lod_;
  Tensor<T> click_, history_;
};

}  // namespace clicks
