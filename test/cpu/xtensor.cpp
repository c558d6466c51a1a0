#include "rankops/xtensor.hpp"

#include <xtensor/containers/xadapt.hpp>
#include <xtensor/containers/xfixed.hpp>
#include <xtensor/misc/xmanipulation.hpp>
#include <xtensor/views/xview.hpp>

#include "support/checks.hpp"

namespace rankops::test::xtensor_tests {
namespace {

using Array = xt::xarray<float>;
using Matrix =
    xt::xtensor<float, 2>;  // for single columns, whose braces an Array cannot tell apart
using Ids = xt::xarray<int>;

template <class X>
constexpr bool converts = std::is_convertible_v<X, View<const float>>;

[[maybe_unused]] Array any;
static_assert(converts<Array&> && converts<xt::xtensor_fixed<float, xt::xshape<2>>&>);
static_assert(!std::is_convertible_v<const Array&, View<float>> && !converts<xt::xarray<double>&>);
static_assert(!converts<decltype(any + any)> && !converts<decltype(xt::reshape_view(any, {1}))>);
static_assert(!converts<decltype(xt::broadcast(any, {1}))> &&
              !converts<decltype(xt::flatten(any))>);
static_assert(!converts<decltype(xt::view(any, xt::keep(0)))>);

TEST_CASE("xtensor views are read and written where they lie", "[xtensor]") {
  const Array table = {{0, 1, 2}, {3, 4, 5}};
  std::vector<int> ids = {2, 0};
  Array output = xt::zeros<float>({3, 4});
  Cpu cpu;
  c_embedding_forward(cpu, {.table = xt::transpose(xt::flip(table, 0)),
                            .ids = xt::adapt(ids),
                            .output = xt::view(output, xt::range(1, 3), xt::range(1, 4, 2))});
  CHECK(output == Array{{0, 0, 0, 0}, {0, 5, 0, 2}, {0, 3, 0, 0}});
  c_embedding_backward(
      cpu, {.ids = Ids{1}, .grad_output = Array{{1, 1, 1, 1}}, .grad_table = add_to(output)});
  CHECK(xt::view(output, 1) == Array{1, 6, 1, 3});
}

TEST_CASE("views with a single index are arguments like any other", "[xtensor]") {
  const xt::xarray<float> tables = {{{0, 0}, {0, 0}}, {{1, 2}, {3, 4}}};
  const xt::xtensor<int, 2> ids = {{0, 0}, {1, 0}};
  Array outputs = xt::zeros<float>({2, 2, 2});
  Cpu cpu;
  c_embedding_forward(cpu, {xt::view(tables, 1), xt::row(ids, 1), xt::view(outputs, 1)});
  CHECK(outputs == Array{{{0, 0}, {0, 0}}, {{3, 4}, {1, 2}}});
  c_embedding_backward(cpu, {xt::col(ids, 0), xt::view(tables, 1), xt::view(outputs, 0)});
  c_embedding_backward(cpu,
                       {xt::view(ids, 1, 0), xt::view(tables, 1, 0), add_to(xt::view(outputs, 1))});
  CHECK(outputs == Array{{{1, 2}, {3, 4}}, {{3, 4}, {2, 4}}});

  const auto table = xt::view(tables, 1);
  const auto reversed = xt::row(ids, 1);
  const Ids lods = {{0, 0, 0}, {0, 1, 2}};
  const Array stack = xt::view(tables, xt::all(), xt::newaxis());
  CHECK(c_embedding(table, reversed) == Array{{3, 4}, {1, 2}});
  CHECK(embedding_bag(table, reversed, xt::row(lods, 1), xt::view(tables, 1, 0)) ==
        Array{{3, 4}, {2, 4}});
  CHECK(unzip(xt::view(tables, 1, 1), xt::row(lods, 1), 1) == Matrix{{3}, {4}});
  CHECK(batch_fc(xt::view(stack, 1), xt::view(stack, 1)) == Array{{{7, 10}, {15, 22}}});
  const Ids offsets = {{{1, 1, 1}, {1, 1, 0}}};
  CHECK(rank_attention(table, xt::view(offsets, 0), table) == Array{{15, 22}, {7, 10}});
  REQUIRE_NOTHROW(run_ranks(1, [&](ThreadComm& comm) {
    expect(c_split(comm, table) == table && c_concat(comm, table) == table &&
               all_reduce_sum(comm, table) == table &&
               sharded_embedding(comm, table, reversed, 2) == Array{{3, 4}, {1, 2}},
           "the collectives take them");
  }));
}

TEST_CASE("the one-line forms take any expression", "[xtensor]") {
  const Array x = {{{1, 2}}};
  const Array w = {{{1, 0}, {1, 1}}};
  CHECK(batch_fc(2.F * x, w) == Array{{{6, 4}}});
  CHECK(batch_fc(x, w, xt::ones<double>({1, 2})) == Array{{{4, 3}}});
  CHECK(rank_attention(Matrix{{2}, {3}}, Ids{{1, 2, 1, 1, 0}, {2, 1, 0, 2, 1}},
                       Matrix{{1}, {10}, {100}, {1000}}) == Matrix{{32}, {3200}});
  CHECK(unzip(Array{{1, 2}}, Ids{0, 0, 2}) == Array{{0, 0}, {1, 2}});
  CHECK(unzip(Array{1, 2, 3}, Ids{0, 3}, 2, true) == Array{{1, 2}});
  expect_error<ShapeError>([] { unzip(Array{1, 2, 3}, Ids{0, 3}); }, {"len is required"});
  const Matrix table = {{1}, {10}, {100}};
  CHECK(c_embedding(table, Ids{0, 2} + 1, 1, 4) == Matrix{{1}, {100}});
  CHECK(embedding_bag(table, Ids{0, 2}, Ids{0, 2}, Pooling::mean) == Matrix{{50.5F}});
  CHECK(embedding_bag(table, Ids{0, 2}, Ids{0, 2}, Array{2, 3}) == Matrix{{302}});
  const xt::xarray<int> from_row_one = {{1, 2}};
  CHECK(embedding_bag(table, Ids{0, -1, 1}, Ids{0, 3}, Pooling::mean, 0, dynamic, BadIds::error,
                      from_row_one, -1) == Matrix{{55}});
  CHECK(embedding_bag(table, Ids{0, 7}, Ids{0, 2}, Array{2, 3}, Pooling::mean, 0, 3, BadIds::error,
                      {}, 7) == Matrix{{2}});
}

TEST_CASE("the one-line collectives handle uneven ranks and faults", "[xtensor][threads]") {
  REQUIRE_NOTHROW(run_ranks(2, [](ThreadComm& comm) {
    const bool first = comm.rank() == 0;
    const Array whole = {1, 2, 3, 4, 5};
    expect(c_split(comm, whole) == (first ? Array{1, 2, 3} : Array{4, 5}), "c_split is uneven");
    expect(c_concat(comm, c_split(comm, whole)) == whole, "c_concat undoes c_split");
    expect_error<Error>([&] { c_concat(comm, first ? Array(1.F) : whole); }, {"at least one axis"});
    expect_error<Error>(
        [&] { sharded_embedding(comm, first ? whole : Array(Matrix{{2}}), Ids{0}, 2); },
        {"2 axes"});
    expect(all_reduce_sum(comm, whole + 1.F) == Array{4, 6, 8, 10, 12}, "all_reduce_sum adds");
    expect(sharded_embedding(comm, first ? Matrix{{1}} : Matrix{{2}}, Ids{1, 0}, 2) ==
               Matrix{{2}, {1}},
           "all rows arrive");
  }));
}

}  // namespace
}  // namespace rankops::test::xtensor_tests
