// Marks a rule that CUDA kernels share with the CPU.
#pragma once

#if defined(__CUDACC__)
#define RANKOPS_HOST_DEVICE __host__ __device__
#else
#define RANKOPS_HOST_DEVICE
#endif
