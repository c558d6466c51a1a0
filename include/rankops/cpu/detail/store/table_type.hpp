// A keyed table's template arguments as values, and the layout of its rows that follows from them.
#pragma once

#include "rankops/core/element_type.hpp"
#include "rankops/core/layout.hpp"
#include "rankops/cpu/detail/store/records.hpp"
#include "rankops/ops/optimizers.hpp"

namespace rankops::detail {

struct TableType {
  template <KnownOptimizer Optimizer, RealElement T>
  static constexpr TableType of() {
    return {
        StepRule<Optimizer, float>::name, element_type_of<T>, element_type_of<SumType<T>>,
        [](Index rows, Index width) { return rankops::state_shape(Optimizer{}, {rows, width}); }};
  }

  const char* optimizer;
  ElementType element;
  ElementType sum;  // of the state and of gradients
  Shape (*state_shape)(Index rows, Index width);
};

/// A row's record holds its head, its weights and its state. These are their sizes in bytes.
struct RecordFormat {
  RecordFormat(const TableType& type, Index width)
      : weights(width * type.element.bytes()),
        state(row_major(type.state_shape(1, width)).size * type.sum.bytes()),
        gradient(width * type.sum.bytes()),
        state_offset(bytes_of<RecordHead> + round_up(weights, type.sum.bytes())),
        whole(state_offset + state) {}

  void zero_state(std::byte* record) const {
    std::memset(record + state_offset, 0, to_size(state));
  }

  Index weights;
  Index state;
  Index gradient;      // of a row, which is not stored
  Index state_offset;  // from the record's start
  Index whole;
};

}  // namespace rankops::detail
