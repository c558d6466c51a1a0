// Shapes, and the arithmetic on extents that may be dynamic.
#pragma once

#include <concepts>
#include <iterator>
#include <ostream>

#include "rankops/core/error.hpp"
#include "rankops/core/index.hpp"

namespace rankops {

/// The most axes that a tensor may have.
inline constexpr int max_ndim = 9;

namespace detail {

template <class R>
concept IntegerRange = requires(const R& range) {
  requires std::integral<std::remove_cvref_t<decltype(*std::begin(range))>>;
  std::end(range);
};

// A namespace of its own: argument-dependent lookup searches that of Shape's base, and would find
// our private functions in a user's unqualified calls.
namespace axes {

/// One integer for each axis: the common ground of shapes and strides.
class AxisList {
 public:
  constexpr AxisList() = default;

  template <std::integral... Values>
    requires(sizeof...(Values) > 0 && sizeof...(Values) <= max_ndim)
  constexpr AxisList(Values... values)
      : values_{static_cast<Index>(values)...}, ndim_(sizeof...(Values)) {}

  template <IntegerRange Range>
  constexpr AxisList(const Range& values) {
    for (const auto value : values) push_back(static_cast<Index>(value));
  }

  constexpr int ndim() const { return ndim_; }
  constexpr Index operator[](std::integral auto axis) const { return values_[axis]; }
  constexpr Index& operator[](std::integral auto axis) { return values_[axis]; }
  constexpr Index back() const { return values_[ndim_ - 1]; }
  constexpr Index& back() { return values_[ndim_ - 1]; }
  constexpr const Index* begin() const { return values_; }
  constexpr const Index* end() const { return values_ + ndim_; }

  constexpr void push_back(Index value) {
    require(ndim_ < max_ndim, "Shape", "a tensor has at most 9 axes", "axes", ndim_ + 1);
    values_[ndim_++] = value;
  }

 private:
  Index values_[max_ndim] = {};
  int ndim_ = 0;
};

inline std::ostream& operator<<(std::ostream& out, const AxisList& list) {
  out << '[';
  for (int axis = 0; axis < list.ndim(); ++axis) out << (axis > 0 ? ", " : "") << list[axis];
  return out << ']';
}

}  // namespace axes

using axes::AxisList;

constexpr bool same_list(const AxisList& a, const AxisList& b) {
  if (a.ndim() != b.ndim()) return false;
  for (int axis = 0; axis < a.ndim(); ++axis) {
    if (a[axis] != b[axis]) return false;
  }
  return true;
}

}  // namespace detail

/// Up to 9 extents: `Shape{2, n}`, or `Shape(x.shape())`. In shape helpers an extent may be
/// `dynamic`, which matches anything; `==` is exact.
class Shape : public detail::AxisList {
 public:
  constexpr Shape() = default;

  template <std::integral... Extents>
    requires(sizeof...(Extents) > 0 && sizeof...(Extents) <= max_ndim)
  constexpr Shape(Extents... extents) : AxisList(extents...) {
    check();
  }

  template <detail::IntegerRange Range>
  constexpr Shape(const Range& extents) : AxisList(extents) {
    check();
  }

  constexpr bool operator==(const Shape& other) const { return detail::same_list(*this, other); }

 private:
  constexpr void check() const {
    for (const Index extent : *this) {
      detail::require(extent >= dynamic, "Shape", "an extent must be at least 0, or dynamic",
                      "shape", *this);
    }
  }
};

/// One rank's part of a split.
struct Shard {
  Index start = 0;
  Index size = 0;

  constexpr bool operator==(const Shard&) const = default;
};

/// Splits `total` evenly; the first `total % nranks` ranks get one more.
constexpr Shard shard_of(Index total, Index nranks, Index rank) {
  detail::require(total >= 0, "shard_of", "total must be at least 0", "total", total);
  detail::require(nranks >= 1, "shard_of", "nranks must be at least 1", "nranks", nranks);
  detail::require(rank >= 0 && rank < nranks, "shard_of", "rank must lie in [0, nranks)", "rank",
                  rank, "nranks", nranks);
  const Index size = total / nranks;
  const Index longer = total % nranks;
  return {.start = rank * size + detail::lesser(rank, longer),
          .size = size + (rank < longer ? 1 : 0)};
}

namespace detail {

constexpr bool matches(Index a, Index b) { return a == b || a == dynamic || b == dynamic; }

constexpr bool matches(const Shape& a, const Shape& b) {
  if (a.ndim() != b.ndim()) return false;
  for (int axis = 0; axis < a.ndim(); ++axis) {
    if (!matches(a[axis], b[axis])) return false;
  }
  return true;
}

/// Of two extents that match, the one that is known.
constexpr Index known(Index a, Index b) { return a == dynamic ? b : a; }

constexpr Shape known(Shape a, const Shape& b) {
  for (int axis = 0; axis < a.ndim(); ++axis) a[axis] = known(a[axis], b[axis]);
  return a;
}

constexpr Index times(const char* op, Index a, Index b) {
  if (a == dynamic || b == dynamic) return dynamic;
  require(product_fits(a, b), op, "a product of extents must fit in 63 bits", "factor", a, "factor",
          b);
  return a * b;
}

constexpr Shape with_last(Shape shape, Index extent) {
  shape.back() = extent;
  return shape;
}

/// Returns the output's shape, with whatever `grad_output` adds to what is known of it.
constexpr Shape require_grad_output(const char* op, const Shape& grad_output, const Shape& output) {
  require(matches(grad_output, output), op, "grad_output must have the output's shape",
          "grad_output", grad_output, "output", output);
  return known(output, grad_output);
}

}  // namespace detail
}  // namespace rankops
