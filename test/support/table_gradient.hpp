// What the tests of plain and of pooled lookups share.
#pragma once

#include <set>

#include "support/draw.hpp"

namespace rankops::test {

/// Draws 1 extent. The ids have 0 to 3 axes.
inline Shape any_ids_shape(Draw& draw) {
  const Index count = draw.extent(draw.random.pick<Index>({5, 17, 45}));
  if (count == 1 && draw.random.coin()) return {};
  return draw.random.pick<Shape>({{count}, {count}, {count, 2}, {2, 1, count}});
}

/// A random shard of a random vocabulary, and ids in and around it. Draws 1 extent.
struct ShardedIds {
  ShardedIds(Draw& draw, Index count)
      : rows(draw.extent(draw.random.pick<Index>({1, 5, 40, 300}))),
        start(draw.random.between(0, 6)),
        bad_ids(draw.random.coin() ? BadIds::error : BadIds::zero) {
    Random& random = draw.random;
    // Under BadIds::zero the shard may reach past the vocabulary, as a padded one does.
    whole = std::max<Index>(1, start + rows + random.between(bad_ids == BadIds::zero ? -2 : 0, 4));
    vocab_size = random.between(0, 3) == 0 ? dynamic : whole;
    const Index spill = vocab_size == dynamic || bad_ids == BadIds::zero ? 2 : 0;
    ids = random.integers(count, -spill, whole - 1 + spill);
  }

  /// Whether a call with these arguments needs a context without `strict`.
  bool is_loose() const { return vocab_size == dynamic && bad_ids == BadIds::error; }

  /// The shard's row for the id at a position, or −1.
  Index row(Index position) const {
    const Index id = ids[position];
    if (vocab_size != dynamic && id >= vocab_size) return -1;
    return id >= start && id < start + rows ? id - start : -1;
  }

  Index rows;
  Index start;
  BadIds bad_ids;
  Index whole = 0;  // the vocabulary, even where the call is not told
  Index vocab_size = dynamic;
  Integers ids;
};

/// The default back end, and one without `strict` for the draws that need it.
struct Backends {
  Backend& operator()(bool loose) { return loose ? lenient : strict; }

  Backend strict;
  Backend lenient = Backend::lenient();
};

/// The outputs of a sparse backward pass.
template <class T>
struct SparseTarget {
  SparseTarget(Random& random, Index least, Index width, bool with_count)
      : rows(Tensor<Index>::output(random, {least + random.between(0, 2)})),
        grad_rows(Tensor<T>::output(random, {rows.size(), width})),
        count(Shape{1}),
        counted(with_count) {}

  View<Index, Space> count_view() const { return given(counted, count.view()); }

  void expect_gradient(const std::set<Index>& touched, const Values& dense,
                       double tolerance = 0) const {
    const Index width = grad_rows.shape()[1];
    Values expected_rows(touched.begin(), touched.end());
    if (counted) expect_values(count, {static_cast<double>(touched.size())});
    expected_rows.resize(static_cast<std::size_t>(rows.size()), -1);
    expect_values(rows, expected_rows);
    Values expected;
    for (const Index row : touched) {
      for (Index d = 0; d < width; ++d) {
        expected.push_back(to_double(from_double<T>(dense[row * width + d])));
      }
    }
    Values got = grad_rows.values();
    got.resize(expected.size());
    expect_values(got, expected, tolerance);
  }

  Tensor<Index> rows;
  Tensor<T> grad_rows;
  Tensor<Index> count;
  bool counted;
};

}  // namespace rankops::test
