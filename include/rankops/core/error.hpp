// The exceptions, and the one way in which their messages are put together.
#pragma once

#include <sstream>
#include <stdexcept>

namespace rankops {

/// Base of everything that rankops throws.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// An argument is absent, or its shape, layout or value breaks a rule.
class ShapeError : public Error {
 public:
  using Error::Error;
};

/// An id, a peer or an offset inside a tensor breaks a rule.
class IndexError : public Error {
 public:
  using Error::Error;
};

/// A number inside a tensor breaks a rule, as a gradient of NaN does.
class ValueError : public Error {
 public:
  using Error::Error;
};

/// Another rank failed, disagreed, left or never arrived, or the transport failed.
class CommError : public Error {
 public:
  using Error::Error;
};

/// The transport failed in mid-transfer, and may go on using the memory that it was given. The
/// library then never frees its own part of that; keep the call's tensors alive as well.
class InFlightError : public CommError {
 public:
  using CommError::CommError;
};

/// There is no GPU, or CUDA or one of its libraries failed.
class CudaError : public Error {
 public:
  using Error::Error;
};

/// A checkpoint or a feed cannot be read or written, is damaged, or does not hold what was asked.
class FileError : public Error {
 public:
  using Error::Error;
};

namespace detail {

/// Throws an E that reads "op: " and then the pieces.
template <class E, class... Pieces>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const char* op, Pieces... pieces) {
  std::ostringstream text;
  text.exceptions(std::ios::badbit);  // or a failed allocation would leave the text without an end
  ((text << op << ": ") << ... << pieces) << '\0';
  throw E(text.view().data());
}

template <class Value, class... More>
void print_values(std::ostream& out, const char* name, const Value& value, const More&... more) {
  out << name << ' ' << value;
  if constexpr (sizeof...(more) > 0) print_values(out << ", ", more...);
}

template <class... Seen>
[[noreturn, gnu::cold, gnu::noinline]] void shape_rule_broken(const char* op, const char* rule,
                                                              const Seen&... seen) {
  std::ostringstream values;
  values.exceptions(std::ios::badbit);
  print_values(values, seen...);
  fail<ShapeError>(op, rule, " (got ", values.view(), ')');
}

/// Checks a shape rule; `seen` alternates names and values. Pass `rule` as a string literal: in a
/// constant expression the compiler then prints it, because the thrower is not constexpr.
template <class... Seen>
constexpr void require(bool holds, const char* op, const char* rule, const Seen&... seen) {
  if (!holds) shape_rule_broken(op, rule, seen...);
}

}  // namespace detail
}  // namespace rankops
