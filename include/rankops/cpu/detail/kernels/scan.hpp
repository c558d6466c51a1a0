// Passes over ids and offsets that have to keep up with the copies that they guard.
#pragma once

#include "rankops/core/index_view.hpp"
#include "rankops/cpu/detail/kernels/memory.hpp"

namespace rankops::detail {

/// to[i] = from[i · stride]. Unsigned values past 2⁶³ saturate.
struct WidenIndices {
  Index count = 0;
  const void* from = nullptr;
  Index stride = 1;
  ElementType type = element_type_of<Index>;
  Index* to = nullptr;
};

/// Whether any value lies outside [low, high], for −1 <= low and −1 <= high.
struct AnyOutside {
  Index count = 0;
  const Index* values = nullptr;
  Index low = 0;
  Index high = 0;
  bool* found = nullptr;
};

/// Whether any of the `count` steps from one value to the next lies outside [0, longest], or, if
/// they must be `exact`, is neither of the two; or any value is negative.
struct AnyBadStep {
  Index count = 0;
  const Index* values = nullptr;
  Index longest = 0;
  bool exact = false;
  bool* found = nullptr;
};

inline namespace RANKOPS_ISA {

template <class T>
void widen_from(const char* __restrict from, Index stride, Index count, Index* __restrict to) {
  // As bytes, because the user's 64-bit type may be `long long` where Index is `long`.
  const auto read = [from](Index at) {
    T value;
    __builtin_memcpy(&value, from + at * bytes_of<T>, sizeof value);
    return saturated({static_cast<Index>(value), element_type_of<T>});
  };
  if (stride == 1) {
    in_blocks(count, [&](Index at) { to[at] = read(at); });
  } else {
    for (Index at = 0; at < count; ++at) to[at] = read(at * stride);
  }
}

inline void execute(const WidenIndices& job) {
  const char* const from = static_cast<const char*>(job.from);
  const bool is_signed = job.type.kind == ElementKind::signed_int;
  if (job.type.bits == 32) {
    return is_signed ? widen_from<std::int32_t>(from, job.stride, job.count, job.to)
                     : widen_from<std::uint32_t>(from, job.stride, job.count, job.to);
  }
  return is_signed ? widen_from<std::int64_t>(from, job.stride, job.count, job.to)
                   : widen_from<std::uint64_t>(from, job.stride, job.count, job.to);
}

// Both scans collect sign bits of wrapping differences: SSE2 cannot compare 64-bit integers.

inline void execute(const AnyOutside& job) {
  const auto low = static_cast<std::uint64_t>(job.low);
  const auto high = static_cast<std::uint64_t>(job.high);
  std::uint64_t signs = 0;
  in_blocks(job.count, [&](Index at) {
    const auto value = static_cast<std::uint64_t>(job.values[at]);
    signs |= (value - low) | (high - value);
  });
  *job.found = signs >> 63U != 0;
}

inline void execute(const AnyBadStep& job) {
  const auto longest = static_cast<std::uint64_t>(job.longest);
  const std::uint64_t exact = job.exact ? ~std::uint64_t{0} : 0;
  auto signs = static_cast<std::uint64_t>(job.values[0]);
  in_blocks(job.count, [&](Index at) {
    const auto end = static_cast<std::uint64_t>(job.values[at + 1]);
    const std::uint64_t step = end - static_cast<std::uint64_t>(job.values[at]);
    signs |= end | step | (longest - step) | (exact & (0 - step) & (step - longest));
  });
  *job.found = signs >> 63U != 0;
}

}  // namespace
}  // namespace rankops::detail
