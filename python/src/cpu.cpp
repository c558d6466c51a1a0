// The four operators for CPU tensors.
#include <rankops/rankops.hpp>

#include "on_cpu.hpp"
#include "operators.hpp"

namespace rankops_torch {
namespace {

STABLE_TORCH_LIBRARY_FRAGMENT(rankops, library) {
  library.def("_prefer_huge_pages(Tensor table) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(rankops, CPU, library) {
  Operators<OnCpu>::register_in(library);
  library.impl("_prefer_huge_pages", TORCH_BOX(&prefer_huge_pages));
}

}  // namespace
}  // namespace rankops_torch
