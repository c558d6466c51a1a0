// The header that ranks exchange before a collective, so that a fault throws on all of them.
#pragma once

#include <cstring>
#include <exception>
#include <span>

#include "rankops/core/element_type.hpp"
#include "rankops/core/hash.hpp"
#include "rankops/core/shape.hpp"

namespace rankops::detail {

/// One rank's view of a call. Fixed in size, so exchanging it cannot itself go wrong.
struct CallHeader {
  char op[32] = {};
  ElementType element;
  Shape shape;  // of the tensor that is whole on every rank
  Index vocab_size = dynamic;
  std::uint64_t ids_hash = 0;  // of the ids, or of what else is too long to be here
  bool zero_bad_ids = false;
  bool native_sums = false;
  bool refused = false;
  char refusal[253] = {};
};

template <std::size_t Capacity>
void copy_text(char (&to)[Capacity], const char* text) {
  std::memcpy(to, text, strnlen(text, Capacity - 1));
}

template <class T>
CallHeader call_header(const char* op, const Shape& shape) {
  CallHeader header;
  copy_text(header.op, op);
  header.element = element_type_of<T>;
  header.shape = shape;
  return header;
}

/// Runs a rank's own checks. Returns what they threw, and notes it in the header for the others.
template <std::invocable Checks>
std::exception_ptr note_refusal(CallHeader& header, const Checks& checks) {
  try {
    checks();
    return nullptr;
  } catch (const std::exception& error) {
    header.refused = true;
    copy_text(header.refusal, error.what());
    return std::current_exception();
  }
}

/// Compares rank 0's value of something with that of `rank`.
template <class Value>
void require_agreement(const char* op, const char* what, const Value& first, int rank,
                       const Value& other) {
  if (first == other) return;
  fail<CommError>(op, "ranks must agree on ", what, ", but rank 0 has ", first, " and rank ", rank,
                  " has ", other);
}

/// Throws the same `CommError` on every rank if one refused the call or two disagree on it. Returns
/// the first rank whose ids differ from rank 0's, or 0, for the caller to find the difference.
inline int judge_headers(const char* op, std::span<const CallHeader> headers) {
  const int nranks = static_cast<int>(headers.size());
  for (int rank = 0; rank < nranks; ++rank) {
    const CallHeader& header = headers[to_size(rank)];
    if (header.refused) fail<CommError>(op, "rank ", rank, " refused the call: ", header.refusal);
  }
  const CallHeader& first = headers[0];
  int other_ids = 0;
  for (int rank = nranks - 1; rank > 0; --rank) {
    if (headers[to_size(rank)].ids_hash != first.ids_hash) other_ids = rank;
  }
  for (int rank = 1; rank < nranks; ++rank) {
    const CallHeader& other = headers[to_size(rank)];
    const auto agree = [&](const char* what, const auto& ours, const auto& theirs) {
      require_agreement(op, what, ours, rank, theirs);
    };
    const auto bad_ids = [](const CallHeader& header) {
      return std::string_view(header.zero_bad_ids ? "BadIds::zero" : "BadIds::error");
    };
    agree("the operator", std::string_view(first.op), std::string_view(other.op));
    agree("the element type", first.element, other.element);
    agree("the whole tensor's shape", first.shape, other.shape);
    agree("vocab_size", first.vocab_size, other.vocab_size);
    agree("bad_ids", bad_ids(first), bad_ids(other));
    agree("native_sums", first.native_sums, other.native_sums);
  }
  return other_ids;
}

/// Names the first difference between rank 0's ids and those of `rank`.
[[noreturn]] inline void refuse_other_ids(const char* op, int rank, std::span<const Index> first,
                                          std::span<const Index> other) {
  std::size_t at = 0;
  while (at + 1 < first.size() && first[at] == other[at]) ++at;
  fail<CommError>(op, "ranks must agree on the ids, but at position ", at, " rank 0 has ",
                  first[at], " and rank ", rank, " has ", other[at]);
}

}  // namespace rankops::detail
