// The table pipeline at the sizes that reach its chunks, levels and strips.
#include <array>
#include <catch2/catch_template_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cmath>

#include "on_device.hpp"
#include "support/checks.hpp"

namespace rankops::test::tables {

/// Id k occurs about k times, and the last one is hot.
inline Index growing_runs(Index at, Index count, Index vocab) {
  return std::min(static_cast<Index>(std::sqrt(2 * (at * 7919 % count))), vocab - 1);
}

TEST_CASE("rows past 32 bits are sorted and summed") {
  constexpr Index far = Index{1} << 40U;
  const OnDevice<Index> ids({90}, [](Index at) { return (2 - at % 3) * far + 1; });
  const OnDevice<float> grad({90, 1}, [](Index at) { return at % 3 + 1; });
  const OnDevice<Index> rows(Shape{90});
  const OnDevice<float> sums({90, 1});
  Backend().run(
      [&](Cuda& gpu) { c_embedding_backward_sparse(gpu, {ids, grad, rows, sums, 3 * far}); });
  std::vector<Index> expected_rows{1, far + 1, 2 * far + 1};
  std::vector<float> expected_sums{90, 60, 30};
  expected_rows.resize(90, -1);
  expected_sums.resize(90, 99);
  CHECK(rows.values() == expected_rows);
  CHECK(sums.values() == expected_sums);
}

TEMPLATE_TEST_CASE("groups of every length are summed across chunks and levels", "", float, __half,
                   __nv_bfloat16) {
  using T = TestType;
  constexpr Index count = 6000, vocab = 100, width = 8;
  Backend backend;
  tuning_of(backend).chunk_entries = GENERATE(6, 32);
  const OnDevice<Index> ids({count}, [](Index at) { return growing_runs(at, count, vocab); });
  const OnDevice<T> grad({count, width}, [](Index at) { return trit(at) + 1; });
  const OnDevice<T> sums({vocab, width});
  backend.run([&](Cuda& gpu) { c_embedding_backward<T>(gpu, {ids, grad, sums}); });
  List<float> exact = List<float>::zeros(sums.size());
  for (Index at = 0; at < grad.size(); ++at) {
    exact[growing_runs(at / width, count, vocab) * width + at % width] += trit(at) + 1;
  }
  CHECK(sums.values() == OnDevice<T>(sums.shape(), [&](Index at) { return exact[at]; }).values());
}

TEST_CASE("a row-wise step sees the whole of a row that several strips and chunks share") {
  constexpr Index count = 150, vocab = 12;
  const Index width = GENERATE(12, 45, 128, 264);
  Backend backend;
  tuning_of(backend).chunk_entries = 8;
  const OnDevice<Index> ids({count}, [](Index at) { return growing_runs(at, count, vocab); });
  const OnDevice<float> grad({count, width}, trit), table({vocab, width}, zero);
  const OnDevice<float> state({vocab}, [](Index /*at*/) { return 3; });
  backend.run([&](Cuda& gpu) {
    c_embedding_update(gpu, {table, state, ids, grad}, RowwiseAdagrad{.learning_rate = 1});
  });
  Values weights = Values::zeros(table.size()), squares(vocab, 3);
  for (Index at = 0; at < grad.size(); ++at) {
    weights[growing_runs(at / width, count, vocab) * width + at % width] -= trit(at);
  }
  for (Index at = 0; at < table.size(); ++at) {
    squares[at / width] += weights[at] * weights[at] / static_cast<double>(width);
  }
  for (Index at = 0; at < table.size(); ++at) weights[at] /= std::sqrt(squares[at / width]);
  const auto table_values = table.values(), state_values = state.values();
  CHECK_NOTHROW(expect_values(Values(table_values.begin(), table_values.end()), weights, 1e-5));
  CHECK_NOTHROW(expect_values(Values(state_values.begin(), state_values.end()), squares, 1e-5));
}

TEST_CASE("bags of every length are pooled across blocks and levels") {
  constexpr Index bags = 30, vocab = 50, count = (bags + 1) * (bags + 1);
  const Index width = GENERATE(3, 8);
  Backend backend = Backend::lenient();
  tuning_of(backend).bag_block_bits = GENERATE(1, 3);
  // Bags grow, the last is very long, and some ids lie before the first and after the last.
  const auto offset = [](Index bag) { return bag < bags ? 5 + bag * bag / 2 : count - 7; };
  const auto id = [](Index at) { return at * at % (vocab + 1) - 1; };
  const OnDevice<Index> ids({count}, id), offsets({bags + 1}, offset);
  const OnDevice<double> table({vocab, width}, trit), weights({count}, trit), means({bags, width});
  backend.run([&](Cuda& gpu) {
    embedding_bag_forward<double>(gpu, {.table = table,
                                        .ids = ids,
                                        .offsets = offsets,
                                        .weights = weights,
                                        .output = means,
                                        .pooling = Pooling::mean,
                                        .padding_id = -1});
  });
  CHECK(means.values() == tabulated<double>(means.size(), [&](Index cell) {
          double sum = 0, members = 0;
          for (Index at = offset(cell / width); at < offset(cell / width + 1); ++at) {
            if (id(at) < 0) continue;
            sum += trit(at) * trit(id(at) * width + cell % width);
            ++members;
          }
          return sum / std::max(members, 1.0);
        }));
}

TEST_CASE("a bag of a million ids is not one chain of additions") {
  // In one chain, each 2⁻²⁴ after the first 1 would be rounded away.
  constexpr Index count = 1 << 20;
  const OnDevice<float> table({2, 1}, std::vector{0x1p-24F, 1.F}), sum({1, 1});
  const OnDevice<std::int32_t> ids({count}, [](Index at) { return at == 0 ? 1 : 0; });
  const OnDevice<Index> offsets({2}, std::vector<Index>{0, count});
  Backend().run([&](Cuda& gpu) { embedding_bag_forward(gpu, {table, ids, offsets, {}, sum}); });
  CHECK(std::abs(sum.values()[0] - (1 + 0x1p-4)) < 512 * 0x1p-24);
}

TEST_CASE("after any call's fault, no update changes anything until synchronize has thrown it") {
  Backend backend;
  Cuda& gpu = backend.gpu();
  const OnDevice<float> table({2, 1}, zero), grad({2, 1}, std::vector{1.F, 2.F}), rows({2, 1});
  const OnDevice<Index> good({2}, std::vector<Index>{0, 1}), bad({2}, std::vector<Index>{0, 2});
  const OnDevice<Index> offsets({3}, std::vector<Index>{0, 1, 2});
  const auto update_in_every_way = [&] {
    c_embedding_update(gpu, {table, {}, good, grad}, Sgd{1});
    embedding_bag_update(gpu, {table, {}, good, offsets, {}, grad}, Sgd{1});
    update_rows(gpu, {table, {}, good, grad}, Sgd{1});
    update_dense(gpu, {table, {}, grad}, Sgd{1});
  };
  update_in_every_way();
  if (GENERATE(false, true)) {
    c_embedding_forward(gpu, {table, bad, rows, 0, 2});
  } else {
    update_rows(gpu, {table, {}, bad, grad}, Sgd{100});
  }
  update_in_every_way();
  CHECK_THROWS_AS(gpu.synchronize(), IndexError);
  CHECK(table.values() == std::vector{-4.F, -8.F});
  update_in_every_way();
  gpu.synchronize();
  CHECK(table.values() == std::vector{-8.F, -16.F});
}

template <class T>
void check_lookup_of() {
  const auto numbered = [](Index at) { return T{{static_cast<std::uint8_t>(at), 1, 2}}; };
  const OnDevice<T> table({3, 4}, numbered);
  const OnDevice<T> output({2, 4}, numbered);
  const OnDevice<Index> ids({2}, std::vector<Index>{2, 1});
  Backend().run([&](Cuda& gpu) { c_embedding_forward<T>(gpu, {table, ids, output}); });
  CHECK(output.values() ==
        tabulated<T>(8, [&](Index at) { return numbered(at < 4 ? 8 + at : at); }));
}

TEST_CASE("elements whose size is no power of two are moved whole") {
  check_lookup_of<std::array<std::uint8_t, 3>>();
  check_lookup_of<std::array<std::uint32_t, 3>>();
}

}  // namespace rankops::test::tables
