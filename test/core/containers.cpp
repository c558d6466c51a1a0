// Views of ranges and mdspans.
#include <array>
#include <deque>
#include <span>
#include <string_view>
#include <vector>

#include "support/checks.hpp"

namespace rankops::test::containers_tests {
namespace {

using Floats = std::vector<float>;
using Input = View<const float>;

template <class From, class To>
constexpr bool becomes = std::is_convertible_v<From, To>;

template <class X>
concept AddsTo = requires(X&& target) { add_to(std::forward<X>(target)); };

/// The members of `std::mdspan`, which C++20 lacks.
template <class T, class Reference = T&>
struct Mdspan {
  using reference = Reference;

  T* const& data_handle() const { return data; }
  static constexpr std::size_t rank() { return 2; }
  int extent(std::size_t axis) const { return extents[axis]; }
  int stride(std::size_t axis) const { return strides[axis]; }
  bool is_strided() const { return strided; }

  T* data;
  std::array<int, 2> extents;
  std::array<int, 2> strides;
  bool strided = true;
};

struct Shaped : Floats {
  Shape shape() const;
};

struct Square : std::array<float, 4> {
  operator Input() const { return {data(), {2, 2}}; }
};

static_assert(becomes<Floats&, View<float>> && becomes<const Floats&, Input>);
static_assert(becomes<std::array<float, 2>&, Input> && becomes<float (&)[2], Input>);
static_assert(becomes<std::span<float>, View<float>> && becomes<std::span<float>, Grad<float>>);
static_assert(becomes<std::string_view, View<const char>>);
static_assert(becomes<const std::vector<std::uint32_t>&, IndexView<>>);
static_assert(becomes<Mdspan<float>, Grad<float>> && becomes<Mdspan<const int>, IndexView<>>);
static_assert(AddsTo<Floats&> && AddsTo<std::span<float>> && AddsTo<Mdspan<float>>);

// Temporaries that own their memory.
static_assert(!becomes<Floats, Input> && !becomes<const Floats, Input>);
static_assert(!becomes<std::array<float, 2>, Input> && !becomes<Floats, Grad<float>>);
static_assert(!becomes<std::vector<int>, IndexView<>> && !AddsTo<Floats>);
static_assert(!std::is_constructible_v<Input, Floats> &&
              !std::is_constructible_v<Input, Floats, Shape>);

// Another type, constness or space.
static_assert(!becomes<std::vector<double>&, Input> && !becomes<Floats&, IndexView<>>);
static_assert(!becomes<const Floats&, View<float>> && !AddsTo<const Floats&>);
static_assert(!becomes<Floats&, DeviceView<float>> && !becomes<Floats&, Grad<float, Device>>);
static_assert(!becomes<std::vector<int>&, IndexView<Device>>);

// No plain memory, or not meant as a flat list.
static_assert(!becomes<std::deque<float>&, Input> && !becomes<Mdspan<float, float>, Input>);
static_assert(!becomes<Shape&, IndexView<>> && !becomes<Shaped&, Input>);
static_assert(!becomes<float*, Input> && !becomes<std::initializer_list<int>, IndexView<>>);
static_assert(!becomes<std::vector<short>&, IndexView<>> && !becomes<DeviceView<float>, Input>);

// A user's own overloads, deduction and requires-expressions see which conversions exist.
struct Overloads {
  int operator()(Input) const;
  long operator()(View<const double>) const;
  char operator()(const IndexView<>&) const;
};
[[maybe_unused]] constexpr Overloads chosen;
[[maybe_unused]] constexpr double* no_doubles = nullptr;
static_assert(std::same_as<decltype(chosen(std::span<double>())), long>);
static_assert(std::same_as<decltype(chosen({std::span<double>()})), long>);
static_assert(std::same_as<decltype(chosen({no_doubles, {2, 2}})), long>);
static_assert(std::same_as<decltype(chosen(View<int>())), char>);
static_assert(std::same_as<decltype(IndexView(DeviceView<int>())), IndexView<Device>>);
static_assert(!std::is_constructible_v<Input, View<double>> &&
              !std::is_constructible_v<IndexView<>, Floats&> &&
              !std::is_constructible_v<Grad<float>, const float*, Shape>);

struct OwnDeviceTensor : std::span<float> {
  operator DeviceView<float>() const;
};
static_assert(std::is_constructible_v<DeviceView<float>, OwnDeviceTensor> &&
              std::is_constructible_v<Grad<float, Device>, OwnDeviceTensor>);

template <class Context, class Table>
concept LooksUp = requires(Context& cpu, Table table, IndexView<> ids, View<float> output) {
  c_embedding_forward(cpu, {.table = table, .ids = ids, .output = output});
};
struct OwnContext : Cpu {};
static_assert(LooksUp<Cpu, Floats> && LooksUp<OwnContext, Floats> && !LooksUp<const Cpu, Floats> &&
              !LooksUp<Cpu, std::vector<double>>);
static_assert(
    std::same_as<decltype(&batch_fc_forward<float>), void (*)(Cpu&, const BatchFcForwardArgs<>&)>);

constexpr std::array<int, 6> constants{};
static_assert(View(constants, {2, 3}).stride(0) == 3 && IndexView<>(constants).size() == 6);

TEST_CASE("a range is a view of one axis, or of a shape of its size", "[core]") {
  Floats values(6);
  const View flat(values);
  CHECK((flat.data() == values.data() && flat.shape() == Shape{6} && flat.stride(0) == 1));
  CHECK(View(std::span(values).subspan(2), {2, 2}).data() == &values[2]);
  CHECK(Grad<float>(values, {3, 2}).view().shape() == Shape{3, 2});
  const Grad<float> added = add_to(values, {2, 3});
  CHECK((added.accumulates() && added.view().data() == values.data() &&
         added.view().shape() == Shape{2, 3}));
  expect_error<ShapeError>([&] { View(values, {2, 2}).size(); }, {"size 6", "shape [2, 2]"});
  expect_error<ShapeError>([&] { Grad<float>(values, {7}).present(); }, {"size 6", "shape [7]"});
  expect_error<ShapeError>([&] { IndexView<>(constants, {5}).size(); }, {"size 6", "shape [5]"});

  const Floats none;
  CHECK((Input(none).present() && Input(none).shape() == Shape{0}));
}

TEST_CASE("what made a view by other means keeps its meaning", "[core]") {
  float spare[8] = {};
  CHECK(View(spare, {2, 3}).size() == 6);
  Square square{};
  const Input converted = square;
  CHECK(converted.shape() == Shape{2, 2});
}

TEST_CASE("operators read and write ranges and mdspans where they lie", "[core]") {
  const std::array<float, 6> by_column = {0, 1, 2, 10, 11, 12};
  Mdspan<const float> table{by_column.data(), {3, 2}, {1, 3}};
  const std::vector<int> ids = {2, 0};
  Floats output(4);
  Cpu cpu;
  c_embedding_forward(cpu, {.table = table, .ids = ids, .output = {output, {2, 2}}});
  CHECK(output == Floats{2, 12, 0, 10});

  const std::array<Index, 2> offsets = {0, 2};
  const Floats ones = {1, 1};
  Floats grad_weights = {100, 200};
  embedding_bag_backward(cpu, {.table = table,
                               .ids = std::span(ids),
                               .offsets = offsets,
                               .weights = ones,
                               .grad_output = {ones, {1, 2}},
                               .grad_weights = add_to(grad_weights)});
  CHECK(grad_weights == Floats{114, 210});

  table.strided = false;
  expect_error<ShapeError>([&] { Input(table).size(); }, {"must be strided"});
}

TEST_CASE("an AlignedVector starts on a cache line, however it grows", "[core]") {
  AlignedVector<char> bytes;
  for (int count = 0; count < 1000; ++count) {
    bytes.push_back(0);
    expect(reinterpret_cast<std::uintptr_t>(View(bytes).data()) % 64 == 0, "it is aligned");
  }
}

}  // namespace
}  // namespace rankops::test::containers_tests
