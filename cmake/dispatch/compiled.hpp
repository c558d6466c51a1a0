// Fills a table with the kernels of the instruction set that its file is compiled for.
#pragma once

#include "rankops/cpu/detail/kernels/kernel.hpp"

namespace rankops::detail {
namespace {  // NOLINT(google-build-namespaces): each set needs a copy of its own

template <class... Jobs>
constexpr Kernels<Jobs...> compiled(const Kernels<Jobs...>* /*type*/) {
  return {Kernel<Jobs>{[](const Jobs& job) { execute(job); }}...};
}

}  // namespace
}  // namespace rankops::detail
