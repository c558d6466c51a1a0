// Stands in for the choice at run time, to test a table that this processor would not get.
#include "rankops/cpu/detail/kernels/table.hpp"

namespace rankops::detail {

extern const KernelTable RANKOPS_TEST_KERNELS;

const KernelTable& dispatched_kernels() { return RANKOPS_TEST_KERNELS; }

}  // namespace rankops::detail
