#include <bit>
#include <xtl/xhalf_float.hpp>

#include "support/checks.hpp"

namespace rankops::test::half_tests {
namespace {

static_assert(half_format<xtl::half_float> == HalfFormat::fp16);
static_assert(!HalfElement<std::int16_t> && !SummableElement<bool> &&
              std::same_as<SumType<Bf16>, float>);

/// The value of a finite, positive 16-bit pattern, from the format's definition.
template <class T>
double value_of(Index bits) {
  const int fraction_bits = half_format<T> == HalfFormat::fp16 ? 10 : 7;
  const Index bias = half_format<T> == HalfFormat::fp16 ? 15 : 127;
  const Index exponent = bits >> fraction_bits;
  const Index fraction =
      (bits & ((1 << fraction_bits) - 1)) + (exponent > 0 ? 1 << fraction_bits : 0);
  return std::ldexp(static_cast<double>(fraction),
                    static_cast<int>(std::max<Index>(exponent, 1) - bias) - fraction_bits);
}

template <class From, class To>
std::vector<To> converted(const std::vector<From>& values, Index row_length) {
  std::vector<To> result(values.size());
  const Index rows = std::ssize(values) / row_length;
  using namespace detail;
  run_kernel(Convert<Stored<From>, Stored<To>>{
      rows, row_length, {stored(values.data()), row_length}, {stored(result.data()), row_length}});
  return result;
}

// Rows of 1 take the scalar path and rows of 16 the vector one.
TEMPLATE_TEST_CASE("every 16-bit value converts exactly, and floats round to nearest even",
                   "[half]", Fp16, Bf16) {
  const Index infinity = half_format<TestType> == HalfFormat::fp16 ? 0x7C00 : 0x7F80;
  std::vector<TestType> halves;
  std::vector<float> exact;
  std::vector<float> probes;
  std::vector<std::uint16_t> rounded;
  for (Index bits = 0; bits < infinity; ++bits) {
    for (const Index sign : {0, 0x8000}) {
      const float side = sign == 0 ? 1 : -1;
      const auto middle =
          static_cast<float>((value_of<TestType>(bits) + value_of<TestType>(bits + 1)) / 2);
      halves.push_back(std::bit_cast<TestType>(static_cast<std::uint16_t>(bits | sign)));
      exact.push_back(side * static_cast<float>(value_of<TestType>(bits)));
      probes.insert(probes.end(), {exact.back(), side * std::nextafter(middle, 0.F), side * middle,
                                   side * std::nextafter(middle, INFINITY)});
      for (const Index up : {Index{0}, Index{0}, bits % 2, Index{1}}) {
        rounded.push_back(static_cast<std::uint16_t>((bits + up) | sign));
      }
    }
  }
  for (const Index row_length : {1, 16}) {
    CHECK(std::memcmp(converted<TestType, float>(halves, row_length).data(), exact.data(),
                      4 * exact.size()) == 0);
    CHECK(std::memcmp(converted<float, TestType>(probes, row_length).data(), rounded.data(),
                      2 * rounded.size()) == 0);
    std::vector<float> special(16, -INFINITY);
    special[1] = std::bit_cast<float>(0x7F800001U);
    special[2] = std::bit_cast<float>(0x7FF10000U);
    const auto back =
        converted<TestType, float>(converted<float, TestType>(special, row_length), row_length);
    CHECK(back[0] == -INFINITY);
    CHECK(std::isnan(back[1]));
    CHECK(std::bit_cast<std::uint32_t>(back[2]) == 0x7FF10000U);
  }
}

TEST_CASE("another library's 16-bit type works as it is", "[half]") {
  using Half = xtl::half_float;
  const Tensor<Half> ones({1, 1, 3000}, Values(3000, 1));
  const Tensor<Half> output({1, 1, 1});
  Cpu cpu;
  batch_fc_forward<Half>(cpu, {ones.view(), ones.view().transposed(1, 2), {}, output.view()});
  CHECK(output.values() == Values{3000});
}

}  // namespace
}  // namespace rankops::test::half_tests
