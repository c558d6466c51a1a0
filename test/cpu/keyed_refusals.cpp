// A refusal of a keyed call says which table and which key it is about, and changes nothing.
#include <rankops/comm/thread.hpp>

#include "support/keyed.hpp"

namespace rankops::test::keyed_refusal_tests {
namespace {

using Table = KeyedTable<Sgd>;

TEST_CASE("a refused joint pull names the table's place", "[keyed]") {
  Cpu cpu;
  Table first({.width = 2}), second({.width = 3, .max_rows = 2});
  Pulled<> one, other;
  const Keys keys{7, 8, 9};
  const std::int32_t narrow = 1;
  const auto pull_with = [&](const Pull& last) {
    pull_rows(cpu, std::array{Pull(first, one, {.keys = view_of_keys(keys)}), last});
  };
  expect_error<Error>([&] { pull_with(Pull(second, other, {.keys = view_of_keys(keys)})); },
                      {"pull_rows: table 1 of the list: the table is full"});
  expect_error<ShapeError>([&] { pull_with(Pull(second, other, {})); },
                           {"pull_rows: table 1 of the list: keys"});
  expect_error<ShapeError>(
      [&] {
        pull_with(Pull(second, other, {.keys = {&narrow, {1}}, .padding_key = Key{1} << 40U}));
      },
      {"pull_rows: table 1 of the list: ", "padding_key"});
  expect_error<ShapeError>(
      [&] { pull_with(Pull(std::as_const(second), other, {.keys = view_of_keys(keys)})); },
      {"pull_rows: table 1 of the list: a const table"});
  CHECK(first.size() + second.size() == 0);
}

TEST_CASE("a refused joint push names the table's place, and a bad gradient its key", "[keyed]") {
  Cpu cpu;
  Table first({.width = 2, .init_scale = 0}), second({.width = 3, .init_scale = 0});
  Pulled<> one, other, unused;
  const Keys keys{70, 80, 90};
  pull_rows(cpu, first, one, {.keys = view_of_keys(keys)});
  pull_rows(cpu, second, other, {.keys = view_of_keys(keys)});
  one.grad_rows().data()[0] = 1;
  const auto push_with = [&](const Push& last) {
    push_rows(cpu, std::array{Push(first, one, Sgd{1}), last});
  };
  expect_error<ShapeError>([&] { push_with(Push(second, unused, Sgd{1})); },
                           {"push_rows: table 1 of the list: the Pulled holds no rows"});
  expect_error<ShapeError>([&] { push_with(Push(second, one, Sgd{1})); },
                           {"push_rows: table 1 of the list: ", "another table"});
  expect_error<ShapeError>([&] { push_with(Push(second, other, Sgd{-1})); },
                           {"push_rows: table 1 of the list: learning_rate"});
  other.grad_rows().data()[5] = NAN;
  expect_error<ValueError>([&] { push_with(Push(second, other, Sgd{1})); },
                           {"push_rows: table 1 of the list: ", "nan", "for key 80"});
  expect_error<ValueError>([&] { push_rows(cpu, second, other, Sgd{1}); },
                           {"push_rows: grad_rows() holds", "for key 80"});
  CHECK(contents_of(first).at(70) == Values{0, 0});
}

TEMPLATE_TEST_CASE("assign_rows refuses a row that is not finite", "[keyed]", float, double, Fp16,
                   Bf16) {
  Cpu cpu;
  KeyedTable<Sgd, TestType> table({.width = 2});
  const Keys keys{70, 80, 90};
  const auto assign_with = [&](Cpu& context, double value) {
    const Tensor<TestType> rows({3, 2}, Values{1, 2, 3, value, 5, 6});
    assign_rows(context, table, {view_of_keys(keys), rows.view()});
  };
  for (const double bad : {std::nan(""), HUGE_VAL, -HUGE_VAL}) {
    expect_error<ValueError>([&] { assign_with(cpu, bad); }, {"key 80", "finite"});
  }
  CHECK(table.size() == 0);
  assign_with(cpu, -32768);
  CHECK(contents_of(table).at(80) == Values{3, -32768});
  Cpu lax({.strict = false});
  assign_with(lax, HUGE_VAL);
  CHECK(contents_of(table).at(80) == Values{3, HUGE_VAL});
}

TEST_CASE("a row that one rank cannot assign is refused on all", "[keyed]") {
  run_ranks(2, [](ThreadComm& comm) {
    Cpu cpu;
    Table table({.width = 1});
    const Keys keys = keys_from(10 * static_cast<Key>(comm.rank()), 2);
    const float rows[] = {std::numeric_limits<float>::max(), comm.rank() == 1 ? INFINITY : 1};
    const auto assign = [&] {
      assign_rows(cpu, comm, table, {view_of_keys(keys), {rows, {2, 1}}});
    };
    if (comm.rank() == 1) {
      expect_error<ValueError>(assign, {"key 11"});
    } else {
      expect_error<CommError>(assign, {"rank 1", "key 11"});
    }
    expect(table.size() == 0, "no rank made a row");
  });
}

}  // namespace
}  // namespace rankops::test::keyed_refusal_tests
