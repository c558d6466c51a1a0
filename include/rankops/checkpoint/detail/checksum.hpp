// The checksum of a file: XXH3, of 64 bits.
#pragma once

#if !defined(XXH_INLINE_ALL)
#define XXH_INLINE_ALL
#endif
#include <xxhash.h>

#include <cinttypes>
#include <cstdio>
#include <string>

#include "rankops/core/index.hpp"

namespace rankops::detail {

static_assert(XXH_VERSION_NUMBER >= 800, "rankops needs xxHash 0.8 or later, which fixed XXH3");

/// 16 digits, in lower case.
inline std::string hexadecimal(std::uint64_t value) {
  char digits[17];
  std::snprintf(digits, sizeof digits, "%016" PRIx64, value);
  return digits;
}

class Checksum {
 public:
  Checksum() { XXH3_64bits_reset(&state_); }

  void add(const void* bytes, Index count) { XXH3_64bits_update(&state_, bytes, to_size(count)); }
  std::uint64_t value() const { return XXH3_64bits_digest(&state_); }

 private:
  XXH3_state_t state_{};
};

}  // namespace rankops::detail
