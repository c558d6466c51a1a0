// Names the CPU kernels after the instruction set that they are compiled for.
//
// The linker keeps one copy of each inline function. rankops::dispatch compiles the kernels for
// several sets, and a copy that was built for AVX2 must never serve an older processor. So the
// kernels, and the free functions that they inline, live in the inline namespace RANKOPS_ISA. A job
// is shared by all sets, and a member of it that a kernel calls carries the tag RANKOPS_PER_ISA.
// No other code needs either, and the test isa.weak_symbols finds what is missing.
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

#if defined(__AVX512BF16__) && defined(__AVX512VNNI__)
#define RANKOPS_DETAIL_DOTS _bf16_vnni
#elif defined(__AVX512BF16__)
#define RANKOPS_DETAIL_DOTS _bf16
#elif defined(__AVX512VNNI__)
#define RANKOPS_DETAIL_DOTS _vnni
#else
#define RANKOPS_DETAIL_DOTS
#endif

#if defined(RANKOPS_DISPATCH)
#define RANKOPS_DETAIL_ROLE dispatching_
#elif defined(RANKOPS_DETAIL_DISPATCHED_KERNELS)
#define RANKOPS_DETAIL_ROLE dispatched_
#else
#define RANKOPS_DETAIL_ROLE isa_
#endif

#define RANKOPS_DETAIL_PASTE(a, b, c, d, e, f) a##b##c##d##e##f
#define RANKOPS_DETAIL_JOIN(...) RANKOPS_DETAIL_PASTE(__VA_ARGS__)
#define RANKOPS_DETAIL_QUOTE(name) #name
#define RANKOPS_DETAIL_NAME(name) RANKOPS_DETAIL_QUOTE(name)

#define RANKOPS_ISA                                                                 \
  RANKOPS_DETAIL_JOIN(RANKOPS_DETAIL_ROLE, RANKOPS_DETAIL_BASE, RANKOPS_DETAIL_FMA, \
                      RANKOPS_DETAIL_F16C, RANKOPS_DETAIL_EXTRA, RANKOPS_DETAIL_DOTS)

// On member templates the tag makes nvcc 13.0 warn, and no CPU kernel is built by nvcc.
#if defined(__NVCC__)
#define RANKOPS_PER_ISA
#else
#define RANKOPS_PER_ISA [[gnu::abi_tag(RANKOPS_DETAIL_NAME(RANKOPS_ISA))]]
#endif
