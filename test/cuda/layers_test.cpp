// layer_norm at the sizes that reach each size of squad, several strips, and several passes a
// piece.
#include <catch2/generators/catch_generators.hpp>

#include "on_device.hpp"
#include "support/plain_norm.hpp"

namespace rankops::test::layers {

inline Values values_of(const OnDevice<float>& tensor) {
  const std::vector<float> values = tensor.values();
  return Values(values.begin(), values.end());
}

TEST_CASE("a norm is right for rows that a thread, a warp or a block holds, and for wider ones",
          "[layers]") {
  const auto [rows, width] = GENERATE(
      table<Index, Index>({{600, 4}, {21, 260}, {9, 1100}, {5, 4100}, {11, 129}, {5, 1025}}));
  CAPTURE(rows, width);
  Backend backend;
  tuning_of(backend).norm_pieces = 2;
  const auto reals = [](Index seed) {
    return [seed](Index at) { return std::sin(static_cast<float>((at + seed) * at % 9973)); };
  };
  const Shape shape{rows, width}, row{width};
  const OnDevice<float> x(shape, reals(1)), dy(shape, reals(2)), y(shape), dx(shape);
  const OnDevice<float> weight(row, reals(3)), bias(row, reals(4)), dw(row), db(row);
  backend.run([&](Cuda& gpu) {
    layer_norm_forward(gpu, {x, {}, weight, bias, y});
    layer_norm_backward(gpu, {x, {}, weight, dy, dx, dw, db});
  });
  const PlainNorm plain(values_of(x), values_of(weight), values_of(bias), values_of(dy), 1e-5,
                        false);
  CHECK_NOTHROW(expect_values(values_of(y), plain.output, 1e-4));
  CHECK_NOTHROW(expect_values(values_of(dx), plain.grad_input, 1e-4));
  CHECK_NOTHROW(expect_values(values_of(dw), plain.grad_weight, 1e-4));
  CHECK_NOTHROW(expect_values(values_of(db), plain.grad_bias, 1e-4));
}

}  // namespace rankops::test::layers
