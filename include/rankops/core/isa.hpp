// Keeps code that was compiled with different instruction-set flags apart at link time.
//
// The linker keeps one copy of each inline function. Were that copy built with -mavx2, a file built
// for SSE2 would crash on an older processor. So free functions live in the inline namespace
// RANKOPS_ISA, and members of the types that such files share carry the tag RANKOPS_PER_ISA.
// Nothing else needs either: not a member of a type inside the namespace, nor one that only returns
// a field. Even a copy or a default constructor does, as it compiles to vector moves.
#pragma once

#if defined(__AVX512F__) && defined(__AVX512BW__) && defined(__AVX512DQ__) && defined(__AVX512VL__)
#define RANKOPS_DETAIL_BASE avx512
#elif defined(__AVX512F__)
#define RANKOPS_DETAIL_BASE avx512f
#elif defined(__AVX2__)
#define RANKOPS_DETAIL_BASE avx2
#elif defined(__AVX__)
#define RANKOPS_DETAIL_BASE avx
#elif defined(__SSE4_2__)
#define RANKOPS_DETAIL_BASE sse4_2
#elif defined(__SSE4_1__)
#define RANKOPS_DETAIL_BASE sse4_1
#elif defined(__SSSE3__)
#define RANKOPS_DETAIL_BASE ssse3
#elif defined(__SSE3__)
#define RANKOPS_DETAIL_BASE sse3
#elif defined(__SSE2__)
#define RANKOPS_DETAIL_BASE sse2
#elif defined(__aarch64__)
#define RANKOPS_DETAIL_BASE neon
#else
#define RANKOPS_DETAIL_BASE scalar
#endif

#if defined(__FMA__)
#define RANKOPS_DETAIL_FMA _fma
#else
#define RANKOPS_DETAIL_FMA
#endif

#if defined(__F16C__)
#define RANKOPS_DETAIL_F16C _f16c
#else
#define RANKOPS_DETAIL_F16C
#endif

#if defined(__BMI2__)
#define RANKOPS_DETAIL_EXTRA _bmi2
#elif defined(__ARM_FEATURE_SVE)
#define RANKOPS_DETAIL_EXTRA _sve
#else
#define RANKOPS_DETAIL_EXTRA
#endif

#if defined(RANKOPS_DISPATCH)
#define RANKOPS_DETAIL_ROLE dispatching_
#elif defined(RANKOPS_DETAIL_DISPATCHED_KERNELS)
#define RANKOPS_DETAIL_ROLE dispatched_
#else
#define RANKOPS_DETAIL_ROLE isa_
#endif

#define RANKOPS_DETAIL_PASTE(a, b, c, d, e) a##b##c##d##e
#define RANKOPS_DETAIL_JOIN(...) RANKOPS_DETAIL_PASTE(__VA_ARGS__)
#define RANKOPS_DETAIL_QUOTE(name) #name
#define RANKOPS_DETAIL_NAME(name) RANKOPS_DETAIL_QUOTE(name)

#define RANKOPS_ISA                                                                 \
  RANKOPS_DETAIL_JOIN(RANKOPS_DETAIL_ROLE, RANKOPS_DETAIL_BASE, RANKOPS_DETAIL_FMA, \
                      RANKOPS_DETAIL_F16C, RANKOPS_DETAIL_EXTRA)

// On member templates the tag makes nvcc 13.0 warn. Without it, the members that a .cu file uses
// still differ from those of every .cpp file.
#if defined(__NVCC__)
#define RANKOPS_PER_ISA
#else
#define RANKOPS_PER_ISA [[gnu::abi_tag(RANKOPS_DETAIL_NAME(RANKOPS_ISA))]]
#endif

// Marks a rule that CUDA kernels share with the CPU.
#if defined(__CUDACC__)
#define RANKOPS_HOST_DEVICE __host__ __device__
#else
#define RANKOPS_HOST_DEVICE
#endif
