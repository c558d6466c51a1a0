#include "support/edges.hpp"

namespace rankops::test::unzip_tests {

template <class T>
void forward(Backend& backend, const UnzipForwardArgs<T, Space>& args) {
  backend.run([&](auto& context) { unzip_forward(context, args); });
}

template <class T>
void backward(Backend& backend, const UnzipBackwardArgs<T, Space>& args) {
  backend.run([&](auto& context) { unzip_backward(context, args); });
}

/// A random valid call of either form, and the input element behind each output element, or −1.
struct Segments {
  static Segments any(Random& random) {
    const bool many = random.between(0, 5) == 0;
    const Index count = many ? 2500 : random.between(0, 12);
    const Index width = many ? random.between(1, 5) : any_width(random);
    const Index spare = random.between(0, 2);
    return {random, count, width, spare, Given{random.between(0, 7)}};
  }

  /// The input has `spare` rows or elements after those in use. `form` picks rows or a flat input,
  /// truncation, and whether the offsets start at 0.
  Segments(Random& random, Index count, Index width, Index spare, Given form)
      : has_rows(form[0]), truncate(form[1]), lod{form[2] ? 0 : random.between(1, 3)} {
    Index filled = 0;
    for (Index segment = 0; segment < count; ++segment) {
      const Index length =
          has_rows ? width * random.between(0, 1) : random.between(0, width + (truncate ? 3 : 0));
      const Index first = has_rows ? filled * width : lod.back();
      for (Index at = 0; at < width; ++at) sources.push_back(at < length ? first + at : -1);
      filled += length > 0 ? 1 : 0;
      lod.push_back(lod.back() + length);
    }
    input = has_rows ? Shape{filled + spare, width} : Shape{lod.back() + spare};
    output = {count, width};
  }

  bool has_rows;
  bool truncate;
  Integers lod;
  Integers sources;
  Shape input;
  Shape output;
};

template <class T>
void compare_forward_with_loop(Backend& backend, Random& random, const Segments& segments) {
  const auto lod = Indices::any(random, {segments.lod.count()}, segments.lod);
  const auto input = Tensor<T>::input(random, segments.input);
  const auto output = Tensor<T>::output(random, segments.output);
  forward<T>(backend, {input.view(), lod.view(), output.view(), segments.truncate});
  const Values x = input.values();
  Values y;
  for (const Index source : segments.sources) y.push_back(source < 0 ? 0 : x[source]);
  expect_values(output, y);
}

template <class T>
void compare_backward_with_loop(Backend& backend, Random& random, const Segments& segments) {
  const auto lod = Indices::any(random, {segments.lod.count()}, segments.lod);
  const auto grad_output = Tensor<T>::input(random, segments.output);
  const GradTarget<T> grad_input(random, segments.input, false);
  backward<T>(backend, {lod.view(), grad_output.view(), grad_input.grad(), segments.truncate});
  const Values dy = grad_output.values();
  Values dx = Values::zeros(size_of(segments.input));
  for (Index at = 0; at < dy.count(); ++at) {
    if (segments.sources[at] >= 0) dx[segments.sources[at]] = dy[at];
  }
  grad_input.expect_gradient(dx);
}

TEMPLATE_TEST_CASE("unzip equals a plain loop in both forms", "[unzip]", float, double,
                   std::int32_t, std::int64_t, bool, Fp16, Bf16) {
  Backend backend;
  for_seeds(40, [&](Random& random) {
    compare_forward_with_loop<TestType>(backend, random, Segments::any(random));
  });
}

TEMPLATE_TEST_CASE("unzip's gradient equals a plain loop in both forms", "[unzip]", float, double,
                   std::int32_t, Fp16, Bf16) {
  Backend backend;
  for_seeds(40, [&](Random& random) {
    compare_backward_with_loop<TestType>(backend, random, Segments::any(random));
  });
}

TEMPLATE_TEST_CASE("unzip equals plain loops with any extent at 0 or 1", "[unzip]", float, Bf16) {
  Backend backend;
  for_edges({5, 17, 2}, 3, [&](Random& random, const Shape& size, Given form) {
    const Segments segments(random, size[0], size[1], size[2], form);
    compare_forward_with_loop<TestType>(backend, random, segments);
    compare_backward_with_loop<TestType>(backend, random, segments);
  });
}

TEST_CASE("unzip's gradient equals finite differences", "[unzip]") {
  Backend backend;
  for_seeds(2, [&](Random& random) {
    for (const Shape& shape : {Shape{3, 2}, Shape{7}}) {
      const Indices lod(shape.ndim() == 2 ? Integers{0, 2, 2, 4} : Integers{1, 2, 2, 6});
      const auto input = real_tensor(random, shape);
      const auto grad_output = real_tensor(random, {3, 2});
      const Tensor<double> output({3, 2});
      const Tensor<double> grad_input(shape);
      backward<double>(backend, {lod.view(), grad_output.view(), grad_input.view(), true});
      const Values differences = finite_differences(input, output, grad_output, [&] {
        forward<double>(backend, {input.view(), lod.view(), output.view(), true});
      });
      expect_values(grad_input, differences, difference_tolerance);
    }
  });
}

TEST_CASE("unzip gives each non-empty segment the next row", "[unzip]") {
  Backend backend;
  const Tensor<float> input({3, 4}, {1, 2, 3, 4, 10, 20, 30, 40, 100, 200, 300, 400});
  const Indices lod({0, 4, 4, 8, 8, 8, 8, 12, 12, 12, 12});
  const Tensor<float> output({10, 4});
  forward<float>(backend, {input.view(), lod.view(), output.view()});
  CHECK(output.values() == Values{1, 2, 3, 4, 0, 0, 0, 0, 10, 20, 30,  40,  0,   0,
                                  0, 0, 0, 0, 0, 0, 0, 0, 0,  0,  100, 200, 300, 400,
                                  0, 0, 0, 0, 0, 0, 0, 0, 0,  0,  0,   0});
}

TEST_CASE("unzip pads the segments of a flat input", "[unzip]") {
  Backend backend;
  const Tensor<float> input({3}, {1, 2, 3});
  const Indices lod(Integers{0, 2, 2, 3});
  const Tensor<float> grad_output({3, 2}, {1, 2, 3, 4, 5, 6});
  const Tensor<float> output({3, 2});
  const Tensor<float> grad_input(Shape{3});
  forward<float>(backend, {input.view(), lod.view(), output.view()});
  backward<float>(backend, {lod.view(), grad_output.view(), grad_input.view()});
  CHECK(output.values() == Values{1, 2, 0, 0, 3, 0});
  CHECK(grad_input.values() == Values{1, 2, 5});
}

TEST_CASE("unzip refuses bad offsets in both directions", "[unzip]") {
  Backend backend;
  const auto refuses = [&](const Shape& shape, Index width, const Integers& offsets,
                           std::string_view words) {
    const Indices lod(offsets);
    const Tensor<float> packed(shape);
    const Tensor<float> spread({offsets.count() - 1, width});
    expect_error<IndexError>(
        [&] { forward<float>(backend, {packed.view(), lod.view(), spread.view()}); },
        {"unzip_forward", words});
    expect_error<IndexError>(
        [&] { backward<float>(backend, {lod.view(), spread.view(), packed.view()}); },
        {"unzip_backward", words});
    expect_untouched(packed);
    expect_untouched(spread);
  };
  constexpr Index lowest = std::numeric_limits<Index>::min();
  CHECK_NOTHROW(refuses({3}, 4, {0, 3, 2}, "lod[2] is 2 after 3, but offsets must not decrease"));
  CHECK_NOTHROW(refuses({3}, 4, {0, 4}, "lod[1] is 4, but offsets must lie within the input's 3"));
  CHECK_NOTHROW(refuses({3}, 4, {4}, "lod[0] is 4"));
  CHECK_NOTHROW(refuses({3}, 4, {-1, 0}, "lod[0] is -1, but offsets must not be negative"));
  CHECK_NOTHROW(refuses({3}, 4, {0, 1, lowest, 3}, "lod[2] is -9223372036854775808"));
  CHECK_NOTHROW(refuses({2, 4}, 4, {-(lowest + 1), -(lowest + 1)}, "must lie below 2^63 - 1"));
  CHECK_NOTHROW(refuses({3}, 2, {0, 3}, "unless truncate is set"));
  CHECK_NOTHROW(refuses({3}, 0, {0, 1}, "longer than len 0"));
  CHECK_NOTHROW(refuses({2, 4}, 4, {0, 1, 1, 2}, "offsets count elements, not rows"));
  CHECK_NOTHROW(refuses({2, 4}, 4, {0, 4, 8, 12}, "than the input's 2 rows"));
}

TEST_CASE("unzip names a broken shape rule", "[unzip]") {
  Backend backend;
  const Tensor<float> input({2, 2});
  const Tensor<float> output({1, 3});
  const auto call = [&](const Indices& lod) {
    forward<float>(backend, {input.view(), lod.view(), output.view()});
  };
  expect_error<ShapeError>([&] { call(Indices(Integers{0, 2})); },
                           {"output must have shape [1, 2]"});
  expect_error<ShapeError>([&] { call(Indices(Integers{})); }, {"at least one offset"});
  CHECK(output.untouched());
}

}  // namespace rankops::test::unzip_tests
