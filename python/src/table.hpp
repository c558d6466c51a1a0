// A keyed table whose element type and optimiser are known only at run time.
#pragma once

#include <rankops/cpu/keyed.hpp>

#include "tensors.hpp"

namespace rankops_torch {

/// Python holds it by a handle, and lets one thread at a time use it.
struct Table {
  std::unique_ptr<rankops::detail::KeyedStore> store;  // `fill_table` replaces it
  ScalarType type{};
  rankops::detail::DrawRow draw = nullptr;
  decltype(rankops::detail::PushCall::prepare) prepare_step = nullptr;
  rankops::detail::PullState pulled;
};

}  // namespace rankops_torch
