// Compiled once for each instruction set, each time into a table with another name.
#include "compiled.hpp"
#include "rankops/cpu/detail/kernels/table.hpp"

namespace rankops::detail {
namespace {

template <class... Groups>
constexpr KernelTable compiled(const KernelGroups<Groups...>* /*type*/) {
  return {compiled(static_cast<const Groups*>(nullptr))...,
          RANKOPS_DETAIL_NAME(RANKOPS_DETAIL_BASE)};
}

}  // namespace

// A constant, since code that ran at start-up would run on every processor.
extern constinit const KernelTable RANKOPS_DETAIL_DISPATCHED_KERNELS =
    compiled(static_cast<const KernelTable*>(nullptr));

}  // namespace rankops::detail
