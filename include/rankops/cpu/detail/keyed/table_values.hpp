// What ranks must agree on in a call on a keyed table. A call on several lists each in turn.
#pragma once

#include <array>
#include <bit>

#include "rankops/comm/agreed_values.hpp"
#include "rankops/cpu/detail/keyed/keyed_rows.hpp"

namespace rankops::detail {

inline void list_table(AgreedValues& values, const KeyedRows& table, ElementType element,
                       const char* optimizer) {
  const KeyedTableOptions& options = table.options();
  values.add("the element type", element);
  values.add("the optimiser", optimizer);
  values.add("the table's width", options.width);
  values.add("the table's seed", options.seed);
  values.add("init_scale", options.init_scale);
  values.add("rounding", options.rounding == Rounding::stochastic ? "stochastic" : "nearest");
  values.add("the table's steps()", table.steps());
}

/// The fields of an optimiser, which are all doubles, in their order.
template <KnownOptimizer Optimizer>
void list_settings(AgreedValues& values, const Optimizer& optimizer) {
  using Fields = std::array<double, sizeof optimizer / sizeof(double)>;
  values.add("the optimiser's settings", std::span<const double>(std::bit_cast<Fields>(optimizer)));
}

}  // namespace rankops::detail
