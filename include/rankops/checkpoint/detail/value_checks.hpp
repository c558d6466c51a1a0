// Keeps numbers that are not finite out of checkpoints and feeds. Each piece is checked on its way
// to the file, while it is in the cache.
#pragma once

#include "rankops/checkpoint/detail/json.hpp"
#include "rankops/checkpoint/detail/pieces.hpp"
#include "rankops/checkpoint/detail/reals.hpp"

namespace rankops::detail {

/// Which numbers a call refuses to store.
struct ValueRule {
  const char* op = "";
  bool refuses_nan = false;
  bool refuses_infinity = false;
  const char* advice = "";

  /// The first of `count` elements that it refuses, or `count`.
  Index first_refused(const void* data, ElementType type, Index count) const {
    if (!refuses_nan || !is_real(type)) return count;
    return first_not_finite(data, type, 0, count, /*nan_only=*/!refuses_infinity);
  }
};

/// As `stream_out`, but throws a `ValueError` in place of a piece that breaks the rule.
template <std::invocable<const std::byte*, Index> Take>
void stream_checked(const ValueRule& rule, const std::string& name, const BorrowedTensor& tensor,
                    std::byte* buffer, const Take& take) {
  Index before = 0;
  stream_out(tensor, buffer, [&](const std::byte* piece, Index bytes) {
    const Index count = bytes / tensor.type.bytes();
    if (const Index at = rule.first_refused(piece, tensor.type, count); at < count) {
      fail<ValueError>(rule.op, in_quotes(name), " holds ", real_at(piece, tensor.type, at),
                       " at position ", before + at, rule.advice);
    }
    take(piece, bytes);
    before += count;
  });
}

}  // namespace rankops::detail
