// A table of compiled kernels, with one entry for each type of job.
#pragma once

namespace rankops::detail {

template <class Job>
struct Kernel {
  void (*run)(const Job&);
};

template <class... Jobs>
struct Kernels : Kernel<Jobs>... {};

}  // namespace rankops::detail
